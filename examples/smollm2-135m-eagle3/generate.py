"""Generate chats with the target and save its hidden states. A rerun skips finished shards."""

import random
import time
from itertools import takewhile

import torch
import torch.nn.functional as F
from common import Recipe, end_tokens, make_parser, rotate, save_atomically
from prompts import draw_prompt
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

# (share of --chats, tokens a chat), cycled over the shards, so that all need about as much cache.
SHARD_SHAPES = [(1.0, 192), (1.0, 192), (0.5, 400), (1.0, 192)]
MAX_QUESTION_TOKENS = 48
TOP_K = 40


class PackedLinear:
    """A float32 matmul on oneDNN's packed layout, the fastest at a few hundred rows."""

    def __init__(self, *parts: nn.Module, norm: nn.Module | None = None) -> None:
        """`parts` are linear layers, stacked. They take over the weight of the `norm` before."""
        weight = torch.cat([part.weight for part in parts]).float()
        weight = weight if norm is None else weight * norm.weight
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, 192)
        self.bias = None if parts[0].bias is None else torch.cat([p.bias for p in parts]).float()

    def __call__(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


class Target:
    """The target as a lockstep decoder: every row of a batch is at the same position."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.tokenizer = recipe, AutoTokenizer.from_pretrained(recipe.target)
        if not self.tokenizer.chat_template:
            raise SystemExit(f"{recipe.target} has no chat template. Give --target a chat model.")
        message = [{"role": "user", "content": "\0"}]
        chat = self.tokenizer.apply_chat_template(
            message, add_generation_prompt=True, tokenize=False
        )
        self.before_question, self.before_answer = chat.split("\0")

        model = AutoModelForCausalLM.from_pretrained(recipe.target)
        self.end_tokens = end_tokens(model, self.tokenizer)
        self.layers = [self._pack(layer) for layer in model.model.layers]
        self.rotary = model.model.rotary_emb
        self.embedding = model.model.embed_tokens.weight.float()
        self.lm_head = PackedLinear(model.lm_head, norm=model.model.norm)

    def _pack(self, layer: nn.Module) -> tuple:
        attention, mlp = layer.self_attn, layer.mlp
        qkv = attention.q_proj, attention.k_proj, attention.v_proj
        head_norms = None  # Qwen3 normalises each query and key.
        if hasattr(attention, "q_norm"):
            queries = [attention.q_norm.weight] * self.recipe.heads
            head_norms = torch.stack(queries + [attention.k_norm.weight] * self.recipe.kv_heads)
        return (
            PackedLinear(*qkv, norm=layer.input_layernorm),
            head_norms,
            PackedLinear(attention.o_proj),
            PackedLinear(mlp.gate_proj, mlp.up_proj, norm=layer.post_attention_layernorm),
            PackedLinear(mlp.down_proj),
        )

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def step(self, tokens: Tensor, position: int, cache: Tensor) -> Tensor:
        """Return [rows, aux layers + 1, hidden]: the aux states, then the normalised last one.

        No chat is as long as a sliding window, so there is none.
        """
        recipe, rows, states = self.recipe, len(tokens), []
        rms_norm, kv_heads, head_dim = recipe.rms_norm, recipe.kv_heads, recipe.head_dim
        x = self.embedding[tokens]
        cos, sin = (t[0, 0, : head_dim // 2] for t in self.rotary(x, torch.tensor([[position]])))
        for index, (qkv, head_norms, out, gate_up, down) in enumerate(self.layers):
            if index in recipe.aux_layers:
                states.append(x)
            heads = qkv(rms_norm(x)).view(rows, -1, head_dim)
            turning = heads[:, :-kv_heads]
            if head_norms is not None:
                turning = rms_norm(turning) * head_norms
            rotated = rotate(turning, cos, sin)
            keys, values = cache[:rows, index, :, :, : position + 1].unbind(1)
            keys[:, :, -1], values[:, :, -1] = rotated[:, recipe.heads :], heads[:, -kv_heads:]
            queries = rotated[:, : recipe.heads].reshape(rows, kv_heads, -1, head_dim)
            x = x + out(F.scaled_dot_product_attention(queries, keys, values).reshape(rows, -1))
            gate, up = gate_up(rms_norm(x)).chunk(2, -1)
            x = x + down(F.silu(gate) * up)
        return torch.stack([*states, rms_norm(x)], 1)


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
    (share, length), recipe = SHARD_SHAPES[seed % len(SHARD_SHAPES)], target.recipe
    chats = [Chat(target, rng, length) for _ in range(max(1, int(share * most_chats)))]
    cache = torch.empty(len(chats), len(target.layers), 2, recipe.kv_heads, length, recipe.head_dim)

    columns = zip(*(chat.tokens[:-1] for chat in chats), strict=False)
    shared = [column[0] for column in takewhile(lambda c: len(set(c)) == 1, columns)]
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
