"""What a proposer is given and what it returns. T counts tokens and B segments."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import tensor_model_parallel_all_gather as all_gather

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.ops.lookup import RIVALS
from vllm_npu_spec.spec_decode.lookup import Contests
from vllm_npu_spec.state.batch import Batch
from vllm_npu_spec.state.rows import Request, Rows

CANDIDATES = 128  # the tokens that a sampled draft is drawn from


class Verified(NamedTuple):
    """The target's pass, after acceptance. The rows already hold each request's new token."""

    start: Tensor  # [B]: the position of the request's first token in this step
    last: Tensor  # [B]: the offset, from there, of its last token that stands
    computed: Tensor  # [B]: the position of the new token, just after that
    emitting: Tensor  # [B]: the request's row, or the padding row in the middle of a prompt
    hidden: Tensor  # [T, hidden]: the target's final states
    aux: list[Tensor]  # [T, hidden] each: the inner states that an Eagle3 or block head reads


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
    contests: Contests | None  # with the request's own text, if lookup is on

    @property
    def candidates(self) -> int:
        """How many of the drafter's best tokens `pick_among` needs."""
        return CANDIDATES if self.draw else RIVALS if self.contests else 1

    def pick(
        self,
        model: VllmModule,
        processor: VllmModule,
        lm_head: VllmModule,
        hidden: Tensor,
        positions: Tensor,
    ) -> Tensor:
        """A draft for each row of `hidden`, where each segment has one row or several in a run."""
        logits = processor(lm_head, hidden, skip_gather=True)
        return self.pick_from_logits(model, lm_head, logits, positions)

    def pick_from_logits(
        self, model: VllmModule, lm_head: VllmModule, logits: Tensor, positions: Tensor
    ) -> Tensor:
        """From this rank's part of the drafter's own vocabulary. Ranks exchange only their best."""
        ranked, ids = best_tokens(logits, lm_head, self.candidates)
        if (offsets := getattr(model, "draft_id_to_target_id", None)) is not None:
            ids = ids + offsets[ids]
        return self.pick_among(ranked, ids, positions)

    def pick_among(self, ranked: Tensor, ids: Tensor, positions: Tensor) -> Tensor:
        """From falling logits and their tokens. A request's drafts must come here in order.

        Lookup may return any token of the target's, and the drafter must go on from that.
        """
        own = self.draw(ranked, ids, positions) if self.draw else ids[:, 0]
        return self.contests.settle(own, ranked, ids) if self.contests else own


def best_tokens(logits: Tensor, lm_head: VllmModule, count: int) -> tuple[Tensor, Tensor]:
    """Falling logits and their ids. vLLM's own would compile a FlashInfer kernel on CUDA."""
    shard, vocab = lm_head.shard_indices, lm_head.org_vocab_size
    if shard.num_org_vocab_padding:
        logits[:, -shard.num_org_vocab_padding :].fill_(-torch.inf)
    count = min(count, logits.shape[1], vocab)

    def top(values: Tensor) -> tuple[Tensor, Tensor]:
        if count > 1:
            return values.topk(count)
        highest, places = values.max(1)
        return highest[:, None], places[:, None]

    ranked, ids = top(logits)
    if lm_head.tp_size > 1:  # Float32 holds a token id exactly, so one collective carries both.
        own = torch.stack([ranked.float(), (ids + shard.org_vocab_start_index).float()])
        gathered, ids = all_gather(own, -1)
        ranked, places = top(gathered)
        ids = ids.gather(1, places).long()
    return ranked, ids.clamp(max=vocab - 1)  # NaN logits can pick the padding.


class Proposer(ABC):
    """A drafter: its limits, its checks and its passes."""

    has_model = True
    if_weights_missing = "{model} lacks weights: {names}. Download it again."
    # How many more tokens a request has in the drafter's longest pass than the target's k + 1.
    # Devices limit the query rows of a decode, so this lowers the largest k.
    extra_rows = 0
    model: VllmModule | None = None
    stores: tuple[VllmModule, ...] = ()  # modules beside its model that keep state in the cache

    @classmethod
    def max_drafts(cls, decode_rows: int) -> int:
        """On a device whose decodes may have so many query rows."""
        return decode_rows - 1 - cls.extra_rows

    @classmethod  # noqa: B027
    def check(cls, config: VllmConfig) -> None:
        """Raise ValueError for a drafter that cannot serve this target, before any weights load.

        It may first correct the drafter's own config, and may run more than once.
        """

    @abstractmethod
    def __init__(self, config: VllmConfig, target: VllmModule, rows: Rows) -> None:
        """Load the drafter."""

    def admit(self, request: Request) -> None:  # noqa: B027
        """On the host, when a request takes a row."""

    @abstractmethod
    def propose(
        self, batch: Batch, verified: Verified, drafting: Drafting, graph_params: RoleParams
    ) -> Drafts:
        """Runs inside the graph: no host reads.

        Asked for no drafts, a proposer that has a KV cache must still bring it up to date.
        """
