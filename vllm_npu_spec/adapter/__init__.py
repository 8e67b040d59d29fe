"""All that one version of vLLM shapes: its config, schedule, outputs, connectors and server."""
