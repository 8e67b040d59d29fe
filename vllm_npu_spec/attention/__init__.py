"""Attention for vLLM models: the backends, their metadata and context parallelism."""
