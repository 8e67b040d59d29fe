"""What a proposer is given and what it returns. T counts tokens and B requests."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.devices.graph import RoleParams
from vllm_npu_spec.state.batch import Batch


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


class Proposer(ABC):
    model: VllmModule | None = None

    @abstractmethod
    def propose(self, batch: Batch, verified: Verified, params: RoleParams) -> Drafts:
        """Make `batch.k` drafts for each request. Runs inside the graph: no host reads.

        With k = 0, a proposer that has a KV cache must still bring it up to date.
        """


def best_token(
    model: VllmModule, processor: VllmModule, lm_head: VllmModule, hidden: Tensor
) -> Tensor:
    """The argmax in the draft's own vocabulary. Ranks exchange one logit each, not all."""
    token = processor.get_top_tokens(lm_head, hidden)
    offsets = getattr(model, "draft_id_to_target_id", None)
    return token if offsets is None else token + offsets[token]
