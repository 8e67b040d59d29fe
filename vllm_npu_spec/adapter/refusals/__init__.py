"""What the plugin lacks is refused by name, before any side effect."""
