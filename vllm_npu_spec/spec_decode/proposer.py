"""What a proposer is given and what it returns. T counts tokens and B slots."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import tensor_model_parallel_all_gather as all_gather

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.devices.graph import RoleParams
from vllm_npu_spec.state.batch import Batch
from vllm_npu_spec.state.rows import Rows

CANDIDATES = 32  # the tokens that a sampled draft is drawn from


class Verified(NamedTuple):
    """The target's pass, after acceptance. The rows already hold each request's new token."""

    start: Tensor  # [B]: the position of the request's first token in this step
    last: Tensor  # [B]: the offset, from there, of its last token that stands
    hidden: Tensor  # [T, hidden]: the target's final states
    aux: list[Tensor]  # [T, hidden] each: the inner states that an Eagle3 head reads

    @property
    def computed(self) -> Tensor:
        """[B]: the position of the new token."""
        return self.start + self.last + 1


class Drafts(NamedTuple):
    tokens: Tensor  # [B, k]
    num_real: Tensor  # [B] int64

    @classmethod
    def full(cls, tokens: list[Tensor], like: Tensor) -> "Drafts":
        """From one tensor [B] for each pass; there may be none."""
        stacked = torch.stack(tokens, 1) if tokens else like.new_zeros((len(like), 0))
        return cls(stacked, torch.full_like(like, len(tokens)))


class Drafting(NamedTuple):
    """What a step asks of its proposer."""

    num_drafts: int  # for each request: the batch's k, or 0 if nobody will read them
    # (falling logits, their tokens, the draft's position) -> drafts. None takes the best token.
    draw: Callable[[Tensor, Tensor, Tensor], Tensor] | None

    def pick(
        self,
        model: VllmModule,
        processor: VllmModule,
        lm_head: VllmModule,
        hidden: Tensor,
        positions: Tensor,
    ) -> Tensor:
        """[B]: a draft, found in the drafter's own vocabulary. Ranks exchange only their best."""
        offsets = getattr(model, "draft_id_to_target_id", None)

        def in_target(ids: Tensor) -> Tensor:
            return ids if offsets is None else ids + offsets[ids]

        if self.draw is None:
            return in_target(processor.get_top_tokens(lm_head, hidden))
        ranked, ids = _candidates(processor, lm_head, hidden)
        return self.draw(ranked, in_target(ids), positions)


def _candidates(
    processor: VllmModule, lm_head: VllmModule, hidden: Tensor
) -> tuple[Tensor, Tensor]:
    """vLLM's `get_top_k_tokens` would compile a FlashInfer kernel on CUDA."""
    logits, shard = processor(lm_head, hidden, skip_gather=True), lm_head.shard_indices
    if shard.num_org_vocab_padding:
        logits[:, -shard.num_org_vocab_padding :].fill_(-torch.inf)
    count = min(CANDIDATES, logits.shape[1], processor.org_vocab_size)
    ranked, ids = logits.topk(count)
    if lm_head.tp_size > 1:  # Float32 holds a token id exactly, so one collective carries both.
        own = torch.stack([ranked.float(), (ids + shard.org_vocab_start_index).float()])
        gathered, ids = all_gather(own, -1)
        ranked, places = gathered.topk(count)
        ids = ids.gather(1, places).long()
    return ranked, ids.clamp(max=processor.org_vocab_size - 1)  # NaN logits can pick the padding.


class Proposer(ABC):
    """A drafter: its limits, its checks and its passes."""

    has_model = True
    extra_rows = 0  # by which its longest query exceeds the target's k + 1
    model: VllmModule | None = None

    @classmethod
    def max_drafts(cls, decode_rows: int) -> int:
        """On a device whose decodes may have so many query rows."""
        return decode_rows - 1 - cls.extra_rows

    @classmethod  # noqa: B027
    def check(cls, config: VllmConfig) -> None:
        """Raise ValueError for a drafter that cannot serve this target, before any weights load."""

    @abstractmethod
    def __init__(self, config: VllmConfig, target: VllmModule, rows: Rows) -> None:
        """Load the drafter."""

    @abstractmethod
    def propose(
        self, batch: Batch, verified: Verified, drafting: Drafting, params: RoleParams
    ) -> Drafts:
        """Runs inside the graph: no host reads.

        Asked for no drafts, a proposer that has a KV cache must still bring it up to date.
        """
