"""Checks of the CUDA kernels. `tests/ut/devices/test_cuda_kernels.py` runs each in its own process."""
