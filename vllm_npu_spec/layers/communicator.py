"""Collectives. vLLM's base class has all but those that carry tokens to other ranks' experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import get_backend
from vllm.distributed import get_dp_group, get_ep_group, get_tp_group
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.forward_context import get_forward_context


class Communicator(DeviceCommunicatorBase):
    """All-gather and reduce-scatter have static shapes, so a graph can hold them."""

    def dispatch_router_logits(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        is_sequence_parallel: bool = False,
        extra_tensors: Any = None,
    ) -> tuple[Tensor, Tensor]:
        most = get_forward_context().attn_metadata.span.layout.dp_tokens
        if is_sequence_parallel:
            most = -(-most // get_tp_group().world_size)
        self._own_tokens = len(hidden_states)
        group = get_ep_group() if is_sequence_parallel else get_dp_group()

        def gather(x: Tensor) -> Tensor:
            padded = F.pad(x, (0, 0, 0, most - len(x))) if most > len(x) else x.contiguous()
            return group.all_gather(padded, 0)

        return gather(hidden_states), gather(router_logits)

    def combine(self, hidden_states: Tensor, is_sequence_parallel: bool = False) -> Tensor:
        group = get_ep_group() if is_sequence_parallel else get_dp_group()
        return group.reduce_scatter(hidden_states, 0)[: self._own_tokens]

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        if get_backend(self.device_group) != "gloo":
            return super().reduce_scatter(input_, dim)
        # gloo does the same, but through a private buffer that a replay would not renew.
        total = self.all_reduce(input_.clone(memory_format=torch.contiguous_format))
        return total.chunk(self.world_size, dim)[self.rank_in_group].contiguous()
