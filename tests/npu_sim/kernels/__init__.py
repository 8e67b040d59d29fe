"""CPU kernels behind the wheel's schemas. Importing this package registers them.

They follow the operators' documentation for Atlas A2 and A3, with one exemption: float32 passes
wherever half precision does, for exact comparisons. Half precision computes in float32 and rounds.
The dry run calls them on meta tensors, so each checks shapes and dtypes before it reads a value.
"""

from tests.npu_sim.kernels import attention, delta, dense, latent, moe, quant, sparse  # noqa: F401
