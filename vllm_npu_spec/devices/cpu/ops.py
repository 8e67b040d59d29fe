"""Turn a Python function into one operator, which a capture records without looking inside."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("npu_spec", "FRAGMENT")


def as_op(kernel: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[..., Any]:
    """Like a kernel on a card, `kernel` may read its tensors and branch on them."""
    name = kernel.__name__
    _library.define(name + torch.library.infer_schema(kernel, mutates_args=mutates))
    _library.impl(name, kernel, "CPU")
    return getattr(torch.ops.npu_spec, name).default
