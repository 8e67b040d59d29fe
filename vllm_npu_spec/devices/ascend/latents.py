"""MLA's rope and cache write on the fused operators, which put a vector's even elements first."""

import torch_npu
from torch import Tensor

from vllm_npu_spec.ops.kernels import Kernels, Latents
from vllm_npu_spec.ops.span import KVCache


class FusedLatents(Latents):
    def __init__(
        self, kernels: Kernels, positions: Tensor, slot_mapping: Tensor, table: Tensor
    ) -> None:
        super().__init__(kernels, positions, slot_mapping.long(), table)
        halves = table.index_select(0, positions).chunk(2, -1)
        self._angles = [half.repeat(1, 2) for half in halves]  # cos and sin, [T, rotary] each

    def _rotate(self, x: Tensor) -> Tensor:
        cos, sin = (part[:, None, None] for part in self._angles)
        return torch_npu.npu_interleave_rope(x.contiguous()[:, :, None], cos, sin)[:, :, 0]

    def rotate(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        return self._rotate(query), self._rotate(key)

    def store(
        self, query: Tensor, compressed: Tensor, weight: Tensor, eps: float, cache: KVCache
    ) -> Tensor:
        # The cache must stay finite, as `write_kv` explains. The tokens go in as one sequence,
        # since the operator wants a block for each sequence.
        finite = compressed.nan_to_num(0, 0, 0).contiguous()
        kv, cos, sin = (x[None, None] for x in (finite, *self._angles))
        torch_npu.npu_kv_rmsnorm_rope_cache(
            kv,
            weight,
            cos,
            sin,
            self.slot_mapping,
            cache.value,
            cache.key,
            epsilon=eps,
            cache_mode="PA",
        )
        return self._rotate(query)
