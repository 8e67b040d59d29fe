"""Weights that the plugin derives from others while loading."""

from torch import Tensor, nn

from vllm_npu_spec.ops.kernels import Linear


def derive(layer: nn.Module, name: str, values: Tensor) -> None:
    """Trainers have vLLM derive them again, when the graphs already hold the address."""
    if hasattr(layer, name):
        layer.get_parameter(name).data.copy_(values)
    else:
        layer.register_parameter(name, nn.Parameter(values, requires_grad=False))


class Projection(nn.Module):
    packed: Linear

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.packed(x, self.bias)
