"""Fused infer attention v2 for GQA and MLA, paged or not. Every layout is turned into TND."""

import os
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from vllm_npu_spec.tools.sim import faults
from vllm_npu_spec.tools.sim.errors import require
from vllm_npu_spec.tools.sim.kernels.registry import kernel, require_contiguous, require_floats

_NAME = "npu_fused_infer_attention_score_v2"
_LAYOUTS = "TND", "TND_NTD", "NTD_TND", "BSND", "BNSD"
_MASK = 2048
_ROWS_AT_ONCE = 256
MaybeTensor = Tensor | Any  # or None, which `require` rules out where it matters
_sound_masks: dict[int, StorageWeakRef] = {}


def _steps(cumulative: list[int]) -> list[int]:
    return [end - start for start, end in pairwise([0, *cumulative])]


@dataclass
class Attention:
    """One call, checked against the documented limits."""

    query: Tensor  # [T, N, D]
    key: Tensor  # [S, Nkv, D]; paged, [blocks, block, Nkv * D] or [blocks, Nkv, block, D]
    value: Tensor
    query_rope: MaybeTensor
    key_rope: MaybeTensor
    atten_mask: MaybeTensor
    actual_seq_qlen: list[int]  # cumulative
    actual_seq_kvlen: list[int]  # per request when paged, else cumulative
    block_table: MaybeTensor
    num_query_heads: int
    num_key_value_heads: int
    softmax_scale: float
    pre_tokens: int
    next_tokens: int
    input_layout: str
    sparse_mode: int
    block_size: int
    return_softmax_lse: bool
    learnable_sink: MaybeTensor  # [N]: a score that takes weight, and has no value

    def __post_init__(self) -> None:
        require(self.input_layout in _LAYOUTS, f"npu-sim models only the layouts {_LAYOUTS}")
        self.paged, self.batched = self.block_table is not None, self.input_layout[0] == "B"
        self.kv_heads = self.num_key_value_heads or self.num_query_heads
        require_contiguous(query=self.query, key=self.key, value=self.value)
        if self.batched or self.input_layout == "NTD_TND":
            self._to_tnd()
        self._check_tensors()
        self._check_head_sizes()
        self._check_lengths()
        self._check_mask()
        if self.paged:
            self._check_pages()

    def _to_tnd(self) -> None:
        require(self.query_rope is None, "npu-sim models MLA only in TND")
        require(self.query.dim() == 3 + self.batched, f"query must be {self.input_layout}")
        heads_first = self.input_layout != "BSND"

        def by_token(x: Tensor) -> Tensor:
            return (x.transpose(-2, -3) if heads_first else x).flatten(0, -3).contiguous()

        batch, self.query = len(self.query), by_token(self.query)
        if not self.paged:
            self.key, self.value = by_token(self.key), by_token(self.value)
        if self.batched:
            whole = not self.actual_seq_qlen and (self.paged or not self.actual_seq_kvlen)
            require(whole, "outside TND, npu-sim models only whole queries, and unpaged whole keys")
            self.actual_seq_qlen = [len(self.query) // batch * (i + 1) for i in range(batch)]
            if not self.paged:
                self.actual_seq_kvlen = [len(self.key) // batch * (i + 1) for i in range(batch)]

    def _by_token(self, tensor: Tensor, name: str) -> Tensor:
        """[S, Nkv, D], or [blocks, block, Nkv, D] when paged."""
        shape = list(tensor.shape)
        if not self.paged:
            fits = len(shape) == 3 and shape[1] == self.kv_heads
            require(fits, f"{name} must be [S, Nkv, D], not {shape}")
            return tensor
        if len(shape) == 3 and shape[1] == self.block_size and shape[2] % self.kv_heads == 0:
            require(shape[2] <= 65535, "Nkv * D must not exceed 65535")
            return tensor.unflatten(2, (self.kv_heads, -1))
        require(
            len(shape) == 4 and shape[1:3] == [self.kv_heads, self.block_size],
            f"{name} must be [blocks, block_size, Nkv * D] or [blocks, Nkv, block_size, D] "
            f"with block_size {self.block_size} and Nkv {self.kv_heads}, not {shape}",
        )
        return tensor.transpose(1, 2)

    def _check_tensors(self) -> None:
        names = ("query", "key", "value", "query_rope", "key_rope")
        tensors = {name: t for name in names if (t := getattr(self, name)) is not None}
        require_floats(*tensors.values())
        require_contiguous(**tensors, block_table=self.block_table, atten_mask=self.atten_mask)
        exempt = not self.query.is_meta  # A dry run compares no values.
        require(exempt or self.query.itemsize == 2, "takes float16 or bfloat16, not float32")
        heads = self.num_query_heads
        fits = self.query.dim() == 3 and self.query.shape[1] == heads
        require(fits, f"query must be [T, {heads}, D], not {list(self.query.shape)}")
        require(0 < heads <= 256, "takes at most 256 heads")
        require(heads % self.kv_heads == 0, "the KV heads must divide the query heads")
        self.keys, self.values = (
            self._by_token(self.key, "key"),
            self._by_token(self.value, "value"),
        )
        require(self.keys.shape[:-1] == self.values.shape[:-1], "key and value differ in shape")
        require(self.keys.shape[-1] == self.query.shape[-1], "query and key differ in head size")
        self.rope = self.query_rope is not None
        require(self.rope == (self.key_rope is not None), "query_rope and key_rope go together")
        if self.rope:
            self.key_ropes = self._by_token(self.key_rope, "key_rope")
            fits = self.query_rope.shape == (*self.query.shape[:-1], 64)
            fits &= self.key_ropes.shape == (*self.keys.shape[:-1], 64)
            require(fits, "a rope input needs the shape of its query or key, with D = 64")

    def _check_head_sizes(self) -> None:
        heads, sizes = self.num_query_heads, (self.query.shape[-1], self.values.shape[-1])
        self.latent = self.rope and sizes == (512, 512)
        if self.latent:
            require(self.kv_heads == 1, "MLA decode takes one KV head")
            require(heads in (1, 2, 4, 8, 16, 32, 64, 128), "MLA decode takes 1, 2, 4 .. 128 heads")
            return
        require(self.input_layout != "TND_NTD", "TND_NTD is for MLA decode only")
        require(heads // self.kv_heads <= 64, "the group ratio must not exceed 64")
        if self.rope:
            allowed = sizes == (128, 128)
        elif self.batched:
            allowed = sizes[0] == sizes[1] <= 512 and sizes[0] % 16 == 0
        else:
            grouped = heads != self.kv_heads and sizes[0] == sizes[1] <= 256
            grouped &= sizes[0] % 16 == 0 and sizes[0] != 192
            allowed = grouped or sizes in ((64, 64), (128, 128), (192, 128))
        require(allowed, f"head size {sizes[0]} with value size {sizes[1]} is not supported")
        require(not self.paged or sizes[0] == sizes[1], "paged key and value need one shape")

    def _check_lengths(self) -> None:
        ends, kv = self.actual_seq_qlen, self.actual_seq_kvlen
        require(ends and kv, "TND needs actual_seq_qlen and actual_seq_kvlen")
        require(len(ends) == len(kv), "the two length lists differ in length")
        require(len(ends) <= 4096, "takes at most 4096 requests")
        self.q_lens, self.kv_lens = _steps(ends), kv if self.paged else _steps(kv)
        require(min(self.q_lens) >= 0, "query lengths must be cumulative")
        require(ends[-1] == len(self.query) > 0, "query lengths must end at T, above 0")
        require(min(self.kv_lens) >= 0, "a KV length is negative (unpaged, they are cumulative)")
        require(self.paged or kv[-1] == len(self.key), "unpaged KV lengths must end at S")
        require(max(self.q_lens) > 1 or max(self.kv_lens) <= 262144, "KV length is over 262144")
        require(not self.latent or max(self.q_lens) <= 16, "MLA decode takes at most 16 rows each")

    def _check_mask(self) -> None:
        mode, mask = self.sparse_mode, self.atten_mask
        require(mode in (0, 3, 4), "npu-sim models only sparse_mode 0, 3 and 4")
        if mode == 0 and self.batched and mask is not None:
            keys = self.block_table.shape[1] * self.block_size if self.paged else self.kv_lens[0]
            leading = len(self.q_lens), 1, self.q_lens[0]
            fits = mask.dim() == 4 and mask.shape[:3] == leading and mask.shape[3] >= keys
            require(
                fits and mask.itemsize == 1, f"the mask must be bool or int8 {[*leading, keys]}"
            )
            return
        if mode == 0:
            require(mask is None, "TND with sparse_mode 0 must have no mask")
            return
        require(mask is not None and mask.shape == (_MASK, _MASK), "needs the 2048 x 2048 mask")
        require(
            mask.dtype in (torch.int8, torch.uint8, torch.bool), "the mask must be int8 or bool"
        )
        if mask.is_meta:
            return
        # All of a mask is read once, and only its corner after that.
        storage = mask.untyped_storage()
        size = 32 if storage._cdata in _sound_masks else _MASK
        causal = torch.equal(mask[:size, :size], mask.new_ones(size, size).triu_(1))
        require(causal, "the mask must have ones strictly above the diagonal, and only there")
        if size == _MASK:
            _sound_masks[storage._cdata] = StorageWeakRef(storage)

    def _check_pages(self) -> None:
        table, block, most = self.block_table, self.block_size, 1024 if self.rope else 128
        require(block % 16 == 0 < block <= most, f"block_size must be a multiple of 16 to {most}")
        require(table.dtype == torch.int32 and table.dim() == 2, "block_table must be int32 [B, M]")
        require(len(table) == len(self.kv_lens), "the lists need one entry per block_table row")
        plain_mha = self.kv_heads == self.num_query_heads and not self.rope
        require(
            not plain_mha or self.key.dim() == 3, "MHA needs caches [blocks, block_size, N * D]"
        )
        self.blocks = [-(-length // block) for length in self.kv_lens]
        require(max(self.blocks) <= table.shape[1], "block_table is too narrow for the KV lengths")
        require(
            sum(self.blocks) <= len(self.key) or os.environ.get("NPU_SIM_SHARED_BLOCKS") == "1",
            f"the requests add up to {sum(self.blocks)} blocks, and the cache has {len(self.key)}",
        )

    def workspace_size(self) -> int:
        """In elements. The formula is the rig's own: it only has to grow with the shapes."""
        return 1024 + self.query.numel() + 64 * self.kv_heads * len(self.q_lens)

    def _request_kv(self, request: int) -> list[Tensor]:
        """Keys and values, float32 [Nkv, S, D]."""
        length = self.kv_lens[request]
        sources = [self.keys, self.values, *([self.key_ropes] if self.rope else [])]
        if self.paged:
            ids = self.block_table[request, : self.blocks[request]]
            inside = all(0 <= block < len(self.key) for block in ids.tolist())
            require(inside, f"request {request} reads a block id outside the cache")
            parts = [t[:, :length].index_select(0, ids).flatten(0, 1)[:length] for t in sources]
        else:
            end = self.actual_seq_kvlen[request]
            parts = [t[end - length : end] for t in sources]
        if self.rope:
            parts = [torch.cat([parts[0], parts[2]], -1), parts[1]]
        return [part.float().transpose(0, 1) for part in parts]

    def _hidden(self, diagonal: int, rows: int, length: int) -> Tensor:
        """[rows, S], where the first row's own key is number `diagonal`."""
        ahead = torch.arange(length) - torch.arange(diagonal, diagonal + rows)[:, None]
        if self.sparse_mode == 3:
            return ahead > 0
        return (ahead > self.next_tokens) | (ahead < -self.pre_tokens)

    def compute(self) -> tuple[Tensor, Tensor]:
        """A row whose keys are all hidden is NaN. So is one with a NaN in a hidden key or value:
        CANN adds its mask to the scores.
        """
        if self.query.is_meta:
            lse = self.query.new_empty(self.query.shape[:2], dtype=torch.float32)
            return self._results(self.query.new_empty(*lse.shape, self.values.shape[-1]), lse)
        query = torch.cat([self.query, self.query_rope], -1) if self.rope else self.query
        query = (query.float() * self.softmax_scale).unflatten(1, (self.kv_heads, -1))
        out = query.new_zeros(*query.shape[:3], self.values.shape[-1])
        lse = query.new_full(query.shape[:3], torch.inf)
        for request, end in enumerate(self.actual_seq_qlen):
            count, length = self.q_lens[request], self.kv_lens[request]
            if not (count and length):
                continue
            keys, values = self._request_kv(request)
            for start in range(end - count, end, _ROWS_AT_ONCE):
                rows = slice(start, min(start + _ROWS_AT_ONCE, end))
                q = query[rows].transpose(0, 1)  # [Nkv, rows, group, D]
                scores = torch.bmm(q.flatten(1, 2), keys.mT).unflatten(1, q.shape[1:3])
                if self.sparse_mode:
                    hidden = self._hidden(length - (end - start), q.shape[1], length)
                    scores += torch.where(hidden[:, None], -torch.inf, 0)
                elif self.atten_mask is not None:
                    hidden = self.atten_mask[request, 0, start - end + count :][
                        : q.shape[1], :length
                    ]
                    if faults.planted(_NAME) == "short_mask":
                        hidden = hidden * (torch.arange(length) < 512)
                    scores += torch.where(hidden[:, None].bool(), -torch.inf, 0)
                if self.learnable_sink is not None:
                    sinks = self.learnable_sink.view(self.kv_heads, 1, -1, 1)
                    scores = torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], -1)
                mixed = torch.bmm(scores.softmax(-1)[..., :length].flatten(1, 2), values)
                out[rows] = mixed.unflatten(1, q.shape[1:3]).transpose(0, 1)
                if self.return_softmax_lse:
                    lse[rows] = scores.logsumexp(-1).transpose(0, 1)
        return self._results(out.flatten(1, 2).to(self.query.dtype), lse.flatten(1))

    def _results(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """From [T, N, D] and [T, N]."""
        if self.input_layout == "TND_NTD":
            out = out.transpose(0, 1).contiguous()
        elif self.batched:
            out, lse = (x.unflatten(0, (len(self.q_lens), -1)) for x in (out, lse))
            out = out.transpose(1, 2).contiguous() if self.input_layout == "BNSD" else out
            lse = lse.mT.contiguous()
        return out, lse[..., None] if self.return_softmax_lse else lse.new_zeros(1)


@kernel(_NAME, parameters_of=Attention)
def attend(**arguments: Any) -> tuple[Tensor, Tensor]:
    return Attention(**arguments).compute()


@kernel(f"_{_NAME}_get_max_workspace", parameters_of=Attention)
def max_workspace(**arguments: Any) -> Tensor:
    call = Attention(**arguments)
    return call.query.new_empty(call.workspace_size())


@kernel(f"{_NAME}.out", parameters_of=Attention)
def attend_into(
    workspace: Tensor | None, out: list[Tensor], **arguments: Any
) -> tuple[Tensor, ...]:
    call = Attention(**arguments)
    if workspace is not None:
        require(workspace.storage_offset() == 0, "the workspace must start its storage")
        needed = call.workspace_size() * call.query.itemsize
        require(workspace.nbytes >= needed, f"the workspace is too small: needs {needed} bytes")
    require(len(out) == 2, "out must be [attention, lse]")
    results = call.compute()[: 2 if call.return_softmax_lse else 1]
    for target, result in zip(out, results, strict=False):
        fits = (target.shape, target.dtype) == (result.shape, result.dtype)
        require(fits, f"out needs {result.dtype} {list(result.shape)}, not {list(target.shape)}")
        require_contiguous(out=target)
        target.copy_(result)
    return tuple(out)
