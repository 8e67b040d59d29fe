"""DFlash2 heads: DFlash with a convolution around each sublayer, and a selector of candidates.

T counts tokens, B blocks and n a position's candidates.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.models.qwen3_dflash2 import DFlash2Qwen3Model
from vllm.v1.worker.gpu.spec_decode.dflash2.config import DFlash2SpeculatorConfig

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.models.family import Family
from vllm_npu_spec.models.heads.block import DFlashHead
from vllm_npu_spec.models.heads.configs import DFLASH2_SIZES

ARCHITECTURE = "DFlash2DraftModel"


def check_dflash2(head: ModelConfig) -> None:
    """Of any block head, since one with DFlash2's keys may go by another architecture."""
    config = head.hf_config
    sizes = {name: getattr(config, name, None) for name in DFLASH2_SIZES}
    if head.architecture != ARCHITECTURE:
        if names := [name for name, size in sizes.items() if size]:
            raise ValueError(
                f"{head.model} has DFlash2's {names[0]}, but is read as {head.architecture}. "
                f'Use the method "dflash", with "architectures": ["{ARCHITECTURE}"] in its '
                "config.json."
            )
        return

    def invalid(name: str, rule: str) -> ValueError:
        return ValueError(
            f"The config.json of {head.model} has no valid {name}: it must {rule}. Give the value "
            "that the head was trained with."
        )

    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise invalid(name, "be a positive integer")
    if config.hidden_size % config.conv_group_size:
        raise invalid("conv_group_size", f"divide the hidden size of {config.hidden_size}")
    if config.selector_top_k > config.vocab_size:
        raise invalid("selector_top_k", f"be at most the vocabulary's {config.vocab_size}")
    if (words := getattr(config, "draft_vocab_size", None)) not in (None, config.vocab_size):
        raise ValueError(
            f"vllm-npu-spec has no DFlash2 head with draft_vocab_size={words}, so it cannot serve "
            f"{head.model}. Use a head with its target's whole vocabulary."
        )


class BlockConvolution(nn.Module):
    """Mixes each row of a block with the rows before it, on the way into a sublayer and out.

    A tap's weight is a constant for each channel, plus a term for each group of channels that is
    projected from the sublayer's input. This stands in for vLLM's module, which is built for one
    size of block and uses Triton on CUDA.
    """

    def __init__(self, original: VllmModule) -> None:
        super().__init__()
        self.base_kernel = original.base_kernel  # [in or out, taps, hidden]
        self.kernel_projection = original.kernel_projection

    def prepare(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The sublayer's input [T, hidden], and what `finish` needs."""
        size = get_forward_context().attn_metadata.span.layout.host_lens[0]
        taps = self.base_kernel.shape[1]
        by_group = self.kernel_projection(x).view(len(x) // size, size, 2, taps, -1, 1)
        weights = by_group + self.base_kernel.view(2, taps, by_group.shape[-2], -1)
        inward, outward = weights.unbind(2)
        return self.finish(x, inward), outward

    def finish(self, x: Tensor, weights: Tensor) -> Tensor:
        """`weights` are [B, rows of a block, taps, groups, channels of a group]."""
        own, *earlier = weights.unbind(2)
        rows = x.view(own.shape)
        mixed = rows * own
        for tap in earlier:
            rows = F.pad(rows[:, :-1], (0, 0, 0, 0, 1, 0))
            mixed = mixed.addcmul(rows, tap)
        return mixed.view(x.shape)


class Candidates(NamedTuple):
    """One draft position's best tokens, before the token that precedes it is known."""

    ids: Tensor  # [B, n] int64
    logits: Tensor  # [B, n] float32
    codes: Tensor  # [B, n, rank] float32: each as a successor, gated by the position's state


class DFlash2Head(DFlashHead):
    speculator_config_class = DFlash2SpeculatorConfig
    model_cls = DFlash2Qwen3Model

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for layer in self.model.layers:
            layer.attention_conv = BlockConvolution(layer.attention_conv)
            layer.mlp_conv = BlockConvolution(layer.mlp_conv)
        self.num_candidates: int = self.config.selector_top_k

        # The authors scale the logits and then cap them. vLLM's processor caps first.
        scale = getattr(self.config, "output_multiplier", None) or 1.0
        cap = getattr(self.config, "final_logit_softcapping", None) or 0.0
        self.logits_processor = LogitsProcessor(
            self.config.vocab_size, scale=scale, soft_cap=cap / scale if cap > 0 else None
        )

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """The authors' class has its codebooks as embedding layers, and saves them so."""
        super().load_weights(
            (name.replace("_codebook.weight", "_codebook"), tensor) for name, tensor in weights
        )

    def candidates(self, hidden: Tensor, logits: Tensor, ids: Tensor, k: int) -> list[Candidates]:
        """For each of k positions, from `hidden` [B * k, width] and its best tokens [B * k, n]."""
        selector = self.model.candidate_selector
        gates = selector.hidden_projection(hidden).float()
        codes = F.embedding(ids, selector.successor_codebook).float() * gates[:, None]
        columns = (x.unflatten(0, (-1, k)).unbind(1) for x in (ids, logits.float(), codes))
        return [Candidates(*column) for column in zip(*columns, strict=True)]

    def rank(self, candidates: Candidates, previous: Tensor) -> tuple[Tensor, Tensor]:
        """Falling scores [B, n] and their ids, after any tokens `previous` [B]."""
        code = F.embedding(previous, self.model.candidate_selector.predecessor_codebook).float()
        scores = candidates.logits + (candidates.codes * code[:, None]).sum(-1)
        ranked, places = scores.topk(scores.shape[1])
        return ranked, candidates.ids.gather(1, places)


FAMILY = Family(heads={"dflash": {ARCHITECTURE: DFlash2Head}})
