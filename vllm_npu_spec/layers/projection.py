"""A linear layer whose weight the plugin derives from others while loading."""

from torch import Tensor, nn

from vllm_npu_spec.ops.kernels import Linear


class Projection(nn.Module):
    packed: Linear

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.packed(x, self.bias)
