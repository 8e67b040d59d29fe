"""Tiny checkpoints that the real tools wrote, and the scripts that ran the tools."""
