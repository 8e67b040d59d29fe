"""Paged attention: vLLM's Triton kernel where it can serve, and `flash.py` elsewhere.

vLLM's splits the keys for up to 8 queries a request. It has no log-sum-exp and no MLA, and it
multiplies float32 as TF32.
"""

import torch
import triton
from torch import Tensor
from vllm.v1.attention.ops.triton_unified_attention import MAX_3D_QUERY_LEN, unified_attention

from vllm_npu_spec.devices.cuda import flash
from vllm_npu_spec.devices.cuda.tiles import MIN_DOT, dense_last
from vllm_npu_spec.ops.paged import PagedAttention
from vllm_npu_spec.ops.span import KVCache, Span

VLLM_SPLITS = 16  # each count is one more kernel to compile, so there is one


class CudaAttention(PagedAttention):
    def __init__(self, span: Span, processors: int) -> None:
        super().__init__(span)
        self._processors, self._longest = processors, max(span.layout.host_lens)
        self._kv_lens = span.seq_lens.contiguous()

    def __call__(
        self,
        query: Tensor,
        cache: KVCache,
        scale: float,
        *,
        query_rope: Tensor | None = None,
        window: int | None = None,
        with_lse: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        span = self.span
        plain = span.causal and query_rope is None and not with_lse
        if plain and query.itemsize == 2 and MIN_DOT <= query.shape[-1] == cache.value.shape[-1]:
            return self._with_vllm(dense_last(query), cache, scale, window), None
        return flash.attention(
            query, *cache, span.layout, self._kv_lens, scale,
            processors=self._processors, causal=span.causal, table=span.block_table,
            query_rope=query_rope, window=window, scratch=self._scratch,
        )  # fmt: skip

    def _scratch(self, name: str, shape: tuple[int, ...]) -> Tensor:
        params, device = self.span.graph_params, self._kv_lens.device
        if params is None:
            return torch.empty(shape, dtype=torch.float32, device=device)
        tensor = params.workspace.take(name, shape, torch.float32, device)
        if not params.warm_up:  # The graph holds only its address, and a workspace may grow.
            params.tasks.append(tensor)
        return tensor

    def _with_vllm(self, query: Tensor, cache: KVCache, scale: float, window: int | None) -> Tensor:
        span, (tokens, heads, width) = self.span, query.shape
        programs = len(self._kv_lens) * cache.key.shape[2]
        out, split = query.new_empty(query.shape), {}
        if self._longest <= MAX_3D_QUERY_LEN and programs < 2 * self._processors:
            shape = tokens, heads, VLLM_SPLITS
            split = dict(
                seq_threshold_3D=tokens,
                num_par_softmax_segments=VLLM_SPLITS,
                softmax_segm_output=self._scratch("parts", (*shape, triton.next_power_of_2(width))),
                softmax_segm_max=self._scratch("part_peak", shape),
                softmax_segm_expsum=self._scratch("part_mass", shape),
            )
            out.zero_()  # The split path leaves out a request without keys.
        unified_attention(
            query,
            *cache,
            out,
            cu_seqlens_q=span.layout.query_start_loc,
            max_seqlen_q=self._longest,
            seqused_k=self._kv_lens,
            max_seqlen_k=span.block_table.shape[1] * cache.key.shape[1],
            softmax_scale=scale,
            causal=True,
            window_size=(window - 1, 0) if window else (-1, -1),
            block_table=span.block_table,
            softcap=0,
            q_descale=None,
            k_descale=None,
            v_descale=None,
            **split,
        )
        return out
