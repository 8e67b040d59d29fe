"""A vision tower's attention: among the patches of each picture, with no cache and no mask."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention

from vllm_npu_spec.devices import get_device


@MMEncoderAttention.register_oot
class EncoderAttention(MMEncoderAttention):
    @classmethod
    def maybe_compute_seq_lens(cls, *args: Any, **kwargs: Any) -> None:
        """Only FlashInfer wants them."""

    @classmethod
    def maybe_recompute_cu_seqlens(
        cls, backend: Any, ends: np.ndarray, *args: Any, **kw: Any
    ) -> Tensor:
        """They stay on the host, where the kernels take them."""
        return torch.from_numpy(ends)

    def forward_oot(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor | None = None,
        max_seqlen: Any = None,
        sequence_lengths: Any = None,
    ) -> Tensor:
        """Each is [batch, tokens, ...]. `cu_seqlens` divides the tokens among pictures."""
        batch, tokens = query.shape[:2]
        if key.shape[1] != tokens or self.num_kv_heads != self.num_heads:
            return self.forward_native(query, key, value, cu_seqlens)
        lens = [tokens] if cu_seqlens is None else np.diff(cu_seqlens.tolist()).tolist()
        q, k, v = (x.reshape(-1, self.num_heads, self.head_size) for x in (query, key, value))
        out = get_device().kernels.encoder_attention(
            q, k, v, [n for n in lens if n] * batch, self.scale
        )
        return out.reshape(query.shape)
