"""LoRA adapters on the target. The drafter stays as it is, which costs only acceptance."""
