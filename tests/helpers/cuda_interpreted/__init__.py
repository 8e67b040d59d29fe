"""The CUDA kernels without a GPU. `test_cuda_kernels.py` runs each file in a process."""
