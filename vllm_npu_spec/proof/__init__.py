"""The card proves each way of doing a piece of work, and the engine takes the fastest."""
