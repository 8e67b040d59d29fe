"""What the engine keeps between steps, and the batch that one step works on."""
