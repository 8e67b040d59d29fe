"""The CPU fallback: a real record and replay, so that graph bugs fail on a laptop."""
