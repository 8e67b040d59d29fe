"""Checks of the CUDA kernels. `tests/ut/test_cuda_kernels.py` runs each in its own process."""
