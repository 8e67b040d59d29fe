"""What the plugin adds to `vllm serve`'s own process: metrics, and how it starts and stops."""
