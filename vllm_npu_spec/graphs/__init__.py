"""Which graphs exist, and which one a step replays."""
