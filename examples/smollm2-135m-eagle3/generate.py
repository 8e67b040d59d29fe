"""Generate chats with the target and save its hidden states. A rerun skips finished shards."""

import argparse
import random
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from common import (
    AUX_LAYERS,
    HEAD_DIM,
    HEADS,
    HIDDEN,
    KV_HEADS,
    TARGET,
    WORK_DIR,
    load_target_weights,
    rms_norm,
    rope,
    save_atomically,
)
from prompts import draw_prompt
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase

# (chats, tokens a chat), cycled over the shards. Each needs about 2 GB of KV cache.
SHARD_SHAPES = [(224, 192), (224, 192), (112, 400), (224, 192)]
MIN_BATCH = 24  # Smaller batches are bound by memory bandwidth: cut their chats short.
MAX_QUESTION_TOKENS = 48
TOP_K = 40


class PackedLinear:
    """A float32 matmul on oneDNN's packed layout, the fastest at a few hundred rows."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, 192)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, None, "none", [], "")


class Target:
    """The target as a lockstep decoder: every row of a batch is at the same position."""

    def __init__(self) -> None:
        weights = load_target_weights()

        def fuse(layer: int, names: list[str], norm: str | None = None) -> PackedLinear:
            prefix = f"model.layers.{layer}"
            weight = torch.cat([weights[f"{prefix}.{n}_proj.weight"] for n in names]).float()
            return PackedLinear(weight * weights[f"{prefix}.{norm}.weight"] if norm else weight)

        self.layers = [
            (
                fuse(i, ["self_attn.q", "self_attn.k", "self_attn.v"], "input_layernorm"),
                fuse(i, ["self_attn.o"]),
                fuse(i, ["mlp.gate", "mlp.up"], "post_attention_layernorm"),
                fuse(i, ["mlp.down"]),
            )
            for i in range(AutoConfig.from_pretrained(TARGET).num_hidden_layers)
        ]
        self.embedding = weights["model.embed_tokens.weight"].float()
        self.lm_head = PackedLinear(self.embedding * weights["model.norm.weight"])

    def step(self, tokens: Tensor, position: int, cache: Tensor) -> Tensor:
        """Return [rows, aux layers + 1, HIDDEN]: the aux states, then the normalised last one."""
        rows, states = len(tokens), []
        x = self.embedding[tokens]
        for index, (qkv, out, gate_up, down) in enumerate(self.layers):
            if index in AUX_LAYERS:
                states.append(x)
            heads = qkv(rms_norm(x)).view(rows, -1, HEAD_DIM)
            rotated = rope(heads[:, :-KV_HEADS], torch.tensor(position))
            keys, values = cache[:rows, index, :, :, : position + 1].unbind(1)
            keys[:, :, -1], values[:, :, -1] = rotated[:, HEADS:], heads[:, -KV_HEADS:]
            queries = rotated[:, :HEADS].reshape(rows, KV_HEADS, -1, HEAD_DIM)
            x = x + out(F.scaled_dot_product_attention(queries, keys, values).reshape(rows, -1))
            gate, up = gate_up(rms_norm(x)).chunk(2, -1)
            x = x + down(F.silu(gate) * up)
        return torch.stack([*states, rms_norm(x)], 1)


class Chat:
    """One conversation. `tokens` runs ahead of the decoder wherever the text is given."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, prefix: str, rng: random.Random, length: int
    ) -> None:
        prompt = draw_prompt(rng)
        self.tokenizer = tokenizer
        self.tokens: list[int] = tokenizer.encode(prefix + prompt.text)
        self.question_limit = len(self.tokens) + MAX_QUESTION_TOKENS
        self.answer_start: int | None = None
        self.answer_temperature = rng.choice([0.0, 0.0, 0.6])
        self.states = torch.empty(length, len(AUX_LAYERS) + 1, HIDDEN, dtype=torch.bfloat16)
        self.num_states = 0
        self.done = False
        if not prompt.is_opening:
            self._start_answer()

    @property
    def temperature(self) -> float:
        return 0.9 if self.answer_start is None else self.answer_temperature

    def _start_answer(self) -> None:
        self.tokens += self.tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n")
        self.answer_start = len(self.tokens)

    def append(self, token: int) -> None:
        ended = token == self.tokenizer.eos_token_id
        if self.answer_start is not None:
            self.tokens.append(token)
            # A chat that has fallen into a loop has nothing more to teach.
            self.done = ended or as_string(self.tokens[-24:]) in as_string(self.tokens[:-1])
            return
        if not ended:
            self.tokens.append(token)
        text = self.tokenizer.decode([token])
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


def generate_shard(target: Target, tokenizer: PreTrainedTokenizerBase, seed: int) -> list[dict]:
    rng = random.Random(seed)
    torch.manual_seed(seed)
    size, length = SHARD_SHAPES[seed % len(SHARD_SHAPES)]
    message = [{"role": "user", "content": "\0"}]
    prefix = tokenizer.apply_chat_template(message, tokenize=False).split("\0")[0]
    chats = [Chat(tokenizer, prefix, rng, length) for _ in range(size)]
    cache = torch.empty(size, len(target.layers), 2, KV_HEADS, length, HEAD_DIM)

    shared = tokenizer.encode(prefix)
    for position, token in enumerate(shared):
        states = target.step(torch.tensor([token]), position, cache)
        for chat in chats:
            chat.states[position] = states[0]
    cache[1:, ..., : len(shared), :] = cache[:1, ..., : len(shared), :]

    live = list(chats)
    for position in range(len(shared), length):
        states = target.step(torch.tensor([c.tokens[position] for c in live]), position, cache)
        for chat, state in zip(live, states, strict=True):
            chat.states[position], chat.num_states = state, position + 1
        if rows := [i for i, chat in enumerate(live) if len(chat.tokens) == position + 1]:
            temperatures = torch.tensor([live[i].temperature for i in rows])
            tokens = sample(target.lm_head(states[rows, -1]), temperatures)
            for row, token in zip(rows, tokens.tolist(), strict=True):
                live[row].append(token)
        for row in reversed(range(len(live))):
            if live[row].done:
                cache[row, ..., : position + 1, :] = cache[len(live) - 1, ..., : position + 1, :]
                live[row] = live[-1]
                live.pop()
        if len(live) < MIN_BATCH:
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", type=Path, default=WORK_DIR)
    parser.add_argument("--shards", type=int, default=14)
    args = parser.parse_args()
    target, tokenizer = Target(), AutoTokenizer.from_pretrained(TARGET)
    for index in range(args.shards):
        path = args.work_dir / f"shard-{index:03}.pt"
        if path.exists():
            continue
        start = time.monotonic()
        chats = generate_shard(target, tokenizer, index)
        save_atomically(chats, path)
        tokens = sum(len(chat["tokens"]) - chat["answer_start"] for chat in chats)
        seconds = time.monotonic() - start
        print(f"{path}: {len(chats)} chats, {tokens} answer tokens, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
