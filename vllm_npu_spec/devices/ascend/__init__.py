"""The Ascend device. Only this package imports torch_npu."""
