"""CPU kernels behind the wheel's schemas. Importing this package registers them.

They follow the operators' documentation for Atlas A2 and A3, with one exemption: float32 passes
wherever half precision does, for exact comparisons. Half precision computes in float32 and rounds.
The dry run calls them on meta tensors, so each checks shapes and dtypes before it reads a value.
"""

from vllm_npu_spec.tools.sim.kernels import (
    attention,  # noqa: F401
    delta,  # noqa: F401
    dense,  # noqa: F401
    dispatch,  # noqa: F401
    latent,  # noqa: F401
    moe,  # noqa: F401
    quant,  # noqa: F401
    sparse,  # noqa: F401
)
