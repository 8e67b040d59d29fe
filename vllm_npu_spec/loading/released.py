"""What stands in for a weight that lives on in a device's own form."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from vllm_npu_spec.aliases import VllmModule

USE_LOAD_WEIGHTS = (
    "vllm-npu-spec keeps this weight in the device's own form, which cannot be written directly. "
    "Call the model's load_weights([(name, tensor)]) with the checkpoint's name."
)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(USE_LOAD_WEIGHTS)


class Released(nn.Parameter):
    """Empty, so a write would succeed and change nothing. vLLM's routers still read its dtype."""

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.numel():
            _refuse()


for _name in ("copy", "zero", "fill", "add", "sub", "mul", "div", "lerp", "normal", "uniform"):
    setattr(Released, f"{_name}_", _refuse)
for _name in ("setitem", "iadd", "isub", "imul", "itruediv"):
    setattr(Released, f"__{_name}__", _refuse)


def release(layer: VllmModule) -> None:
    layer.weight = Released(torch.empty(0, dtype=layer.weight.dtype), requires_grad=False)
