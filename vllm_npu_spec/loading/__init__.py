"""From a checkpoint's tensors to the weights that the kernels read."""
