"""Keep the tensor-parallel ranks of one engine in agreement, over the host's network."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from vllm.distributed import get_tp_group

Result = TypeVar("Result")


def from_all_ranks(value: Any) -> list[Any]:
    group = get_tp_group()
    if group.world_size == 1:
        return [value]
    values = [None] * group.world_size
    torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values


def on_all_ranks(work: Callable[[], Result]) -> Result:
    """If it fails on any rank, each raises a ValueError."""
    fault = None
    try:
        result = work()
    except Exception as error:
        fault = error
    if messages := [each for each in from_all_ranks(fault and _in_words(fault)) if each]:
        raise ValueError(messages[0]) from fault
    return result


def _in_words(error: Exception) -> str:
    return str(error) if isinstance(error, ValueError | OSError) and str(error) else repr(error)
