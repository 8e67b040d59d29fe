"""vLLM's KV connectors, which carry a prompt's cache from a prefiller to a decoder."""
