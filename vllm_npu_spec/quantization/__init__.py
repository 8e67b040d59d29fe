"""W8A8 checkpoints, from ModelSlim and from compressed-tensors."""
