"""Model families: one file and one entry for each."""
