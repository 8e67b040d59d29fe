"""W8A8 and W4A8 checkpoints, from ModelSlim and from compressed-tensors."""
