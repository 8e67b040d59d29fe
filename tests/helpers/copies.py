"""Which drafts lookup put in place of the drafter's own, and which it should have."""

import math

import torch

from tests.helpers.models.targets import VOCAB
from vllm_npu_spec.ops.lookup import RIVALS, SCORE
from vllm_npu_spec.spec_decode.lookup import NGRAMS
from vllm_npu_spec.spec_decode.matches import DEPTH


class Drafts(list):
    def __init__(self, tokens, copied=None):
        super().__init__(tokens)
        self.copied = copied or {}  # by place: the token that the drafter had picked there

    def before_lookup(self):
        return [self.copied.get(place, token) for place, token in enumerate(self)]


def copied_places(records):
    """From a row of `Trust.records`."""
    contests = enumerate(records[:, SCORE:].tolist())
    return {place: int(own) for place, (score, own, copy) in contests if score > 0 and own != copy}


def assert_copies_are_real(text, drafts, copied):
    """Up to the last copy, the drafts repeat what followed the text's last token before."""
    if copied:
        whole, run = [*text, *drafts], [text[-1], *drafts[: max(copied) + 1]]
        assert any(whole[at : at + len(run)] == run for at in range(len(text) - 1))


def longest_match(text, sizes, distance):
    """(length, distance back), among the last match and each n-gram's latest place. No hashes."""

    def length_at(back):
        run = 0
        while (
            back and run < min(DEPTH, len(text) - back) and text[-1 - run] == text[-1 - run - back]
        ):
            run += 1
        return run

    latest = [
        next((back for back in range(1, len(text)) if length_at(back) >= n), 0) for n in sizes
    ]
    best = max([distance, *latest[::-1]], key=length_at)
    return (length_at(best), best) if length_at(best) >= sizes[0] else (0, 0)


class LookupReference:
    """The contests and their learning, one token at a time."""

    def __init__(self):
        self.weights, self.seen = torch.zeros(2, 8), [0, 0]
        self.distances, self.open = {}, {}

    def learn(self, texts):
        """From each request's text after a step."""
        gradients = [], []
        for name, text in texts.items():
            for position, kind, features, score, own, copy in self.open.pop(name, ()):
                if position < len(text) and text[position] in (own, copy):
                    gradients[kind].append(
                        features * (float(text[position] == copy) - score.sigmoid())
                    )
        for kind, parts in enumerate(gradients):
            self.seen[kind] += len(parts)
            self.weights[kind] += sum(parts) / (2 + 2 * len(parts) + self.seen[kind] / 25)

    def drafts(self, name, text, prompt_len, kind, picks, logits):
        """`picks` are the drafter's own tokens, and `logits` its logits for them."""
        length, back = longest_match(text, NGRAMS, self.distances.get(name, 0))
        self.distances[name], self.open[name], drafts = back, [], []
        for place, (own, row) in enumerate(zip(picks, logits, strict=True)):
            source = len(text) - back + place % max(back, 1)
            if length and own != (copy := text[source]):
                best = row.topk(RIVALS)
                belief = dict(zip(best.indices.tolist(), best.values.softmax(0), strict=True))
                in_own, in_copy, run = belief.get(own, 0), belief.get(copy, 0), length + place
                of_match = [2 / run, math.log(run), source < prompt_len, source >= prompt_len]
                of_match.append(4 * math.sqrt(copy / VOCAB))
                features = torch.tensor([*of_match, 2 * in_own, 2 - 2 * in_own, 4 * in_copy])
                score = features @ self.weights[kind]
                self.open[name].append((len(text) + place, kind, features, score, own, copy))
                own, length = (copy, length) if score > 0 else (own, 0)
            drafts.append(own)
        return drafts
