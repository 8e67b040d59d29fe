"""The operators' interface, and a reference for each in plain torch."""
