"""What the plugin makes of vLLM's configuration, and what it refuses."""
