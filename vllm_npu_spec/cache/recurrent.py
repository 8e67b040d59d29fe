"""What the gated delta nets of a hybrid model keep for each request, and its rollback.

T counts tokens, B segments, L layers, and C the channels of a layer's convolution.
"""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateDtypeCalculator

from vllm_npu_spec.cache.declarations import PerRow, Stateful
from vllm_npu_spec.cache.metadata import Metadata
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.log import logger
from vllm_npu_spec.ops.delta import DeltaInputs, DeltaRule


def kept_per_row(config: VllmConfig) -> dict[str, PerRow]:
    """On one rank."""
    text, cache = config.model_config.hf_text_config, config.cache_config
    dtype, k = config.model_config.dtype, config.num_speculative_tokens
    ranks, layers = config.parallel_config.tensor_parallel_size, text.layer_types
    key_heads, heads = text.linear_num_key_heads // ranks, text.linear_num_value_heads // ranks
    key_size, value_size = text.linear_key_head_dim, text.linear_value_head_dim
    channels, depth = (
        2 * key_heads * key_size + heads * value_size,
        layers.count("linear_attention"),
    )
    # Float32 unless the checkpoint or a flag asks otherwise: each step adds its rounding to it.
    _, state_dtype = MambaStateDtypeCalculator.gated_delta_net_state_dtype(
        torch.float32, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype
    )
    return {
        # A state for each layer. `DeltaRule` also uses the padding row's as scratch, one for each
        # of a decode's k + 1 tokens, so a model with fewer layers than that gets more.
        "states": PerRow((max(depth, k + 1), heads, value_size, key_size), state_dtype),
        # The convolution's last inputs, then those of the drafts.
        "history": PerRow((depth, text.linear_conv_kernel_dim - 1 + k, channels), dtype),
        # Where in `history` the inputs that stand begin.
        "offset": PerRow((), torch.int64),
    }


def bytes_per_row(kept: dict[str, PerRow]) -> int:
    return sum(prod(shape) * dtype.itemsize for shape, dtype in kept.values())


@dataclass(frozen=True)
class _Plan:
    """A pass's indices into the first layer's state. Other layers offset the tensors instead."""

    rule: DeltaRule
    before: Tensor  # [B * (taps - 1)]: the inputs in `history` that precede each segment
    # These two index those inputs, followed by the pass's own.
    taps: Tensor  # [taps * T]: what each token's convolution reads
    kept: Tensor  # [B * history]: what goes into `history`
    kept_at: Tensor  # [B * history]: and where


class DeltaState(nn.Module, Stateful):
    """All layers share each tensor, so one launch clears a row and one plan serves a pass."""

    layer_name = "delta_state"
    spans_segments = False  # A segment would need the state that the segment before it leaves.

    def __init__(self, config: VllmConfig) -> None:
        super().__init__()
        self.per_row = kept = kept_per_row(config)
        self.num_taps = config.model_config.hf_text_config.linear_conv_kernel_dim
        size, requests = bytes_per_row(kept), config.scheduler_config.max_num_seqs
        logger.info(
            "Recurrent state takes %.2f GiB: %.1f MiB for each of %d requests (--max-num-seqs).",
            *(size * (requests + 1) / 2**30, size / 2**20, requests),
        )

    def snapshot_parts(self) -> list[Tensor]:
        """By key head. The channels are those of the queries, the keys and the values."""
        history, states = self.state["history"][:, :, : self.num_taps - 1], self.state["states"]
        keys, value_width = states.shape[-1], states.shape[2] * states.shape[3]
        key_width = (history.shape[-1] - value_width) // 2
        channels, heads = history.split([key_width, key_width, value_width], -1), key_width // keys
        return [
            states[:, : history.shape[1]].flatten(2).unflatten(2, (heads, -1)).transpose(1, 2),
            *(part.unflatten(3, (heads, -1)).movedim(3, 1) for part in channels),
        ]

    def convolve(self, meta: Metadata, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        """The causal convolution of `x` [T, C], each channel with its own `weight` [taps, C]."""
        plan, history = self._plan(meta), self.state["history"]
        history = history.flatten(0, 2)[layer * history.shape[2] :]
        inputs = torch.cat([history.index_select(0, plan.before), x])
        history.index_copy_(0, plan.kept_at, inputs.index_select(0, plan.kept))
        return inputs.index_select(0, plan.taps).view(-1, *x.shape).mul_(weight[:, None]).sum(0)

    def attend(self, meta: Metadata, layer: int, inputs: DeltaInputs) -> Tensor:
        return self._plan(meta).rule(self.state["states"].flatten(0, 1)[layer:], inputs)

    def commit(self, meta: Metadata, last: Tensor) -> None:
        self._plan(meta).rule.commit(last)
        self.state["offset"].index_copy_(0, meta.batch.idx_mapping, last - meta.batch.first_sampled)

    def _plan(self, meta: Metadata) -> _Plan:
        return meta.shared(self.layer_name, lambda: self._make_plan(meta))

    def _make_plan(self, meta: Metadata) -> _Plan:
        layout, rows, reach = meta.span.layout, meta.batch.idx_mapping, self.num_taps - 1
        count, depth = self.state["states"].shape[:2]
        layers, length = self.state["history"].shape[1:3]
        steps = torch.arange(max(length, self.num_taps), device=rows.device)
        segments = torch.arange(len(rows), device=rows.device)

        def source(segment: Tensor, offset: Tensor) -> Tensor:
            """The index of a segment's input at `offset`, which is negative for its history."""
            own = len(rows) * reach + layout.query_start_loc.index_select(0, segment) + offset
            return torch.where(offset < 0, (segment + 1) * reach + offset, own)

        first = (rows * (layers * length))[:, None]
        # The token at `lead` stands whatever is accepted, and only drafts come after it.
        kept = (meta.batch.first_sampled + 1 - reach) + steps[:length, None]
        return _Plan(
            get_device().kernels.plan_delta(
                layout, meta.batch.num_decodes, rows * depth, (count - 1) * depth
            ),
            before=(first + self.state["offset"][rows][:, None] + steps[:reach]).flatten(),
            taps=source(layout.segment, layout.offset - reach + steps[: reach + 1, None]).flatten(),
            kept=source(segments, torch.minimum(kept, layout.lens - 1)).T.flatten(),
            kept_at=(first + steps[:length]).flatten(),
        )
