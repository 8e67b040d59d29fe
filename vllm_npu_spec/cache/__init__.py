"""What layers keep between steps, its memory, and how a pass finds it."""
