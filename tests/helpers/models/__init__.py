"""Tiny generated checkpoints, and cache-free references to compare the engine with."""
