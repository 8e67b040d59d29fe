"""The sampler's passes over the logits [N, V], in plain torch. All of it can be captured.

A draw has two levels. Gumbel noise picks a bucket of the vocabulary by its total probability, and
then a token inside it. That is exact, and takes noise for V / 128 + 128 values, not for V.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_npu_spec.ops import noise

BUCKET = 128  # Real vocabularies are multiples of it. The noise of bucket b has index BUCKET + b.


class DrawParams(NamedTuple):
    """Of each draw: [N] float32."""

    temperature: Tensor  # 0 is greedy
    min_p: Tensor
    top_k: Tensor  # at most V
    top_p: Tensor

    @property
    def divisor(self) -> Tensor:
        """[N, 1]: the temperature, or 1 for a greedy draw."""
        return self.temperature.masked_fill(self.temperature == 0, 1)[:, None]


def cutoffs_of_ranked(ranked: Tensor, settings: DrawParams) -> Tensor:
    """[N]: the lowest logit that stays, from the highest logits [N, W] in falling order."""
    width, divisor = ranked.shape[1], settings.divisor
    min_p, top_k, top_p = (column[:, None] for column in settings[1:])
    kth = ranked.gather(1, top_k.clamp(max=width).long() - 1).masked_fill(top_k > width, -torch.inf)
    cutoff = torch.maximum(ranked[:, :1] + divisor * min_p.log(), kth)
    mass = (ranked / divisor).softmax(-1).masked_fill_(ranked < cutoff, 0).cumsum(-1)
    last = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True).clamp(max=width - 1)
    return torch.where(top_p < 1, torch.maximum(cutoff, ranked.gather(1, last)), cutoff)[:, 0]


def cutoffs(logits: Tensor, settings: DrawParams, shortlist: int | None) -> Tensor:
    if shortlist is None or shortlist >= logits.shape[1]:
        return cutoffs_of_ranked(logits.sort(descending=True).values, settings)
    return cutoffs_of_ranked(logits.topk(shortlist).values, settings)


def scale_and_cut(logits: Tensor, settings: DrawParams, cutoff: Tensor | None) -> Tensor:
    """Float32: the logits that a token is drawn from."""
    scaled = logits / settings.divisor
    return scaled if cutoff is None else scaled.masked_fill_(logits < cutoff[:, None], -torch.inf)


def draw(logits: Tensor, settings: DrawParams, cutoff: Tensor | None, keys: Tensor) -> Tensor:
    (count, vocab), greedy = logits.shape, settings.temperature[:, None] == 0
    scaled = scale_and_cut(logits, settings, cutoff)
    if vocab % BUCKET:
        scaled = F.pad(scaled, (0, -vocab % BUCKET), value=-torch.inf)
    buckets = scaled.view(count, -1, BUCKET)
    gumbel = noise.gumbel(keys, torch.arange(BUCKET + buckets.shape[1], device=keys.device))

    mass = scaled.softmax(-1).view(buckets.shape).sum(-1)
    bucket = torch.where(greedy, buckets.amax(-1), mass.log() + gumbel[:, BUCKET:]).argmax(-1)
    first_blocks = torch.arange(count, device=keys.device) * buckets.shape[1]
    inside = buckets.flatten(0, 1).index_select(0, first_blocks + bucket)
    offset = (inside + gumbel[:, :BUCKET].masked_fill(greedy, 0)).argmax(-1)
    return (bucket * BUCKET + offset).clamp(max=vocab - 1)  # NaN logits can pick the padding.


def draw_among(
    ranked: Tensor, ids: Tensor, settings: DrawParams, cuts: bool, keys: Tensor
) -> Tensor:
    """What `draw` gives if only the tokens `ids` [N, W] exist, with the falling logits `ranked`."""
    scaled = scale_and_cut(ranked, settings, cutoffs_of_ranked(ranked, settings) if cuts else None)
    buckets = ids // BUCKET
    inside, outside = noise.gumbel(keys, torch.cat([ids % BUCKET, buckets + BUCKET], 1)).chunk(2, 1)
    mass = ((buckets[:, :, None] == buckets[:, None]) * scaled.softmax(-1)[:, None]).sum(-1)
    bucket = buckets.gather(1, (mass.log() + outside).argmax(-1, keepdim=True))
    place = (scaled + inside).masked_fill(buckets != bucket, -torch.inf).argmax(-1)
    return ids.gather(1, (place * (settings.temperature > 0))[:, None])[:, 0]


def summarise(logits: Tensor, tokens: Tensor, best: int) -> tuple[Tensor, Tensor, Tensor]:
    ranks = (logits >= logits.gather(1, tokens[:, None])).sum(-1, dtype=torch.int32)
    return logits.float().logsumexp(-1), logits.topk(best).indices, ranks
