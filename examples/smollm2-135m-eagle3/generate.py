"""Generate chats with the target and save its hidden states. A rerun skips finished shards."""

import random
import time
from itertools import takewhile

import torch
from common import LONGEST_CHAT, Recipe, make_parser, save_atomically
from prompts import draw_prompt
from target import Target
from torch import Tensor

# (share of --chats, tokens a chat), cycled over the shards, so that all need about as much cache.
SHARD_SHAPES = [(1.0, 192), (1.0, 192), (0.5, LONGEST_CHAT), (1.0, 192)]
MAX_QUESTION_TOKENS = 48
TOP_K = 40


class Chat:
    """One conversation. `tokens` runs ahead of the decoder wherever the text is given."""

    def __init__(self, target: Target, rng: random.Random, length: int) -> None:
        prompt, recipe = draw_prompt(rng), target.recipe
        self.target = target
        self.tokens = target.encode(target.before_question + prompt.text)
        self.question_limit = len(self.tokens) + MAX_QUESTION_TOKENS
        self.answer_start: int | None = None
        self.answer_temperature = rng.choice([0.0, 0.0, 0.6])
        self.states = torch.empty(
            length, len(recipe.aux_layers) + 1, recipe.hidden, dtype=torch.bfloat16
        )
        self.num_states = 0
        self.done = False
        if not prompt.is_opening:
            self._start_answer()

    @property
    def temperature(self) -> float:
        return 0.9 if self.answer_start is None else self.answer_temperature

    def _start_answer(self) -> None:
        self.tokens += self.target.encode(self.target.before_answer)
        self.answer_start = len(self.tokens)

    def append(self, token: int) -> None:
        ended = token in self.target.end_tokens
        if self.answer_start is not None:
            self.tokens.append(token)
            # A chat that has fallen into a loop has nothing more to teach.
            self.done = ended or as_string(self.tokens[-24:]) in as_string(self.tokens[:-1])
            return
        if not ended:
            self.tokens.append(token)
        text = self.target.tokenizer.decode([token])
        room = self.question_limit - len(self.tokens)
        if ended or "?" in text or room <= 0 or ("." in text and room < MAX_QUESTION_TOKENS - 12):
            self._start_answer()


def as_string(tokens: list[int]) -> str:
    return "".join(map(chr, tokens))


def sample(logits: Tensor, temperatures: Tensor) -> Tensor:
    scores, tokens = logits.topk(TOP_K)
    gumbel = -torch.empty_like(scores).exponential_().log()
    choice = (scores + temperatures[:, None] * gumbel).argmax(-1, keepdim=True)
    return tokens.gather(1, choice)[:, 0]


def generate_shard(target: Target, most_chats: int, seed: int) -> list[dict]:
    rng = random.Random(seed)
    torch.manual_seed(seed)
    share, length = SHARD_SHAPES[seed % len(SHARD_SHAPES)]
    chats = [Chat(target, rng, length) for _ in range(max(1, int(share * most_chats)))]
    cache = target.new_cache(len(chats), length)

    columns = zip(*(chat.tokens[:-1] for chat in chats), strict=False)
    shared = [column[0] for column in takewhile(lambda c: len(set(c)) == 1, columns)]
    if shared:
        states, _ = target.step(torch.tensor([shared]), cache)
        for chat in chats:
            chat.states[: len(shared)] = states[0]
        cache.reorder_cache(torch.zeros(len(chats), dtype=torch.long))

    live = list(chats)
    for position in range(len(shared), length):
        states, logits = target.step(torch.tensor([[c.tokens[position]] for c in live]), cache)
        for chat, state in zip(live, states[:, 0], strict=True):
            chat.states[position], chat.num_states = state, position + 1
        if rows := [i for i, chat in enumerate(live) if len(chat.tokens) == position + 1]:
            tokens = sample(logits[rows], torch.tensor([live[i].temperature for i in rows]))
            for row, token in zip(rows, tokens.tolist(), strict=True):
                live[row].append(token)
        kept = list(range(len(live)))
        for row in reversed(range(len(live))):
            if live[row].done:  # The last row takes its place, so that few rows of the cache move.
                kept[row] = kept[-1]
                kept.pop()
        if len(kept) < len(live):
            live = [live[row] for row in kept]
            cache.reorder_cache(torch.tensor(kept, dtype=torch.long))
        # A much smaller batch is bound by memory bandwidth: cut its chats short.
        if len(live) < max(1, most_chats // 9):
            break
    return [
        {
            "tokens": torch.tensor(chat.tokens[: chat.num_states]),
            "states": chat.states[: chat.num_states].clone(),
            "answer_start": chat.answer_start,
        }
        for chat in chats
        if chat.answer_start is not None and chat.num_states > chat.answer_start + 4
    ]


@torch.inference_mode()
def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--shards", type=int, default=14)
    parser.add_argument("--chats", type=int, default=224, help="in a shard; memory grows with it")
    args = parser.parse_args()
    recipe = Recipe(args)
    target = Target(recipe)
    for index in range(args.shards):
        path = recipe.work_dir / f"shard-{index:03}.pt"
        if path.exists():
            continue
        start = time.monotonic()
        chats = generate_shard(target, args.chats, index)
        save_atomically(chats, path)
        tokens = sum(len(chat["tokens"]) - chat["answer_start"] for chat in chats)
        seconds = time.monotonic() - start
        print(f"{path}: {len(chats)} chats, {tokens} answer tokens, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
