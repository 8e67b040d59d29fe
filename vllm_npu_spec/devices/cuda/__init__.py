"""The CUDA device: CUDA graphs and Triton kernels. It needs none of vLLM's compiled ops."""
