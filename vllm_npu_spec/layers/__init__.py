"""vLLM's layers and models, as this platform runs them."""
