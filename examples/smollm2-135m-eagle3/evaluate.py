"""Measure tokens a step on the held-out prompts by simulating greedy speculative decoding.

The target is transformers' and the head is read from its exported file, so this shares no model
code with generation or training.
"""

import json
import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
from common import FOLDER, NUM_DRAFTS, Recipe, end_tokens, make_parser, save_atomically
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer


def run_target(recipe: Recipe, prompts: list[str], max_tokens: int) -> dict:
    """Return the target's embedding, and each prompt's greedy tokens and aux states."""
    tokenizer = AutoTokenizer.from_pretrained(recipe.target, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(recipe.target, dtype=torch.float32)
    messages = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    outputs = model.generate(
        **inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens=max_tokens
    )
    chats, ends = [], end_tokens(model, tokenizer)
    for output, mask in zip(outputs, inputs["attention_mask"], strict=True):
        prompt, answer = output[: len(mask)][mask.bool()], output[len(mask) :].tolist()
        if found := ends.intersection(answer):
            answer = answer[: min(map(answer.index, found)) + 1]
        tokens = torch.cat([prompt, torch.tensor(answer)])
        states = model(tokens[None], output_hidden_states=True, logits_to_keep=1).hidden_states
        aux = torch.cat([states[layer][0] for layer in recipe.aux_layers], -1)
        chats.append((tokens, aux, len(prompt)))
    return {"embedding": model.get_input_embeddings().weight.data, "chats": chats}


class Drafter:
    """vLLM's Eagle3LlamaForCausalLM with `norm_before_residual`, on one request."""

    def __init__(self, recipe: Recipe, path: Path, embedding: Tensor) -> None:
        self.recipe, weights = recipe, load_file(path)
        self.d2t = weights.get("d2t", torch.zeros(recipe.draft_vocab, dtype=torch.long))
        self.weights = {k.split(".")[-2]: w.float() for k, w in weights.items() if "." in k}
        self.embedding = embedding
        self.keys = self.values = torch.empty(0)

    def linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self.weights[name])

    def norm(self, x: Tensor, name: str) -> Tensor:
        return self.recipe.rms_norm(x) * self.weights[name]

    def forward(self, tokens: Tensor, hidden: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Overwrite the cache from `start` on; return the last row's draft and pre-norm state."""
        rope, head_dim = self.recipe.rope, self.recipe.head_dim
        positions = torch.arange(start, start + len(tokens))
        hidden = self.norm(hidden, "hidden_norm")
        x = torch.cat([self.norm(self.embedding[tokens], "input_layernorm"), hidden], -1)
        q, k, v = (self.linear(x, f"{n}_proj").view(len(x), -1, head_dim) for n in "qkv")
        self.keys = torch.cat([self.keys[:start], rope(k, positions[:, None])])
        self.values = torch.cat([self.values[:start], v])
        qkv = rope(q, positions[:, None])[-1:], self.keys, self.values
        attended = F.scaled_dot_product_attention(
            *(tensor.transpose(0, 1) for tensor in qkv), enable_gqa=True
        )
        hidden = hidden[-1:] + self.linear(attended.reshape(1, -1), "o_proj")
        x = self.norm(hidden, "post_attention_layernorm")
        x = F.silu(self.linear(x, "gate_proj")) * self.linear(x, "up_proj")
        hidden = hidden + self.linear(x, "down_proj")
        draft = self.linear(self.norm(hidden, "norm"), "lm_head").argmax(-1)
        return draft + self.d2t[draft], hidden


def simulate(drafter: Drafter, tokens: Tensor, aux: Tensor, prompt_length: int) -> list[int]:
    """Return each step's accepted drafts. Greedy output is the same whatever is drafted."""
    combined = drafter.linear(aux, "fc")
    steps, cached, last = [], 0, prompt_length  # tokens[last] is sampled but not yet verified.
    while last + 1 < len(tokens):
        draft, hidden = drafter.forward(
            tokens[cached + 1 : last + 1], combined[cached:last], cached
        )
        accepted = 0
        for expected in tokens[last + 1 : last + 1 + NUM_DRAFTS]:
            if draft != expected:
                break
            draft, hidden = drafter.forward(draft, hidden, last + accepted)
            accepted += 1
        steps.append(accepted)
        cached, last = last, last + accepted + 1
    return steps


@torch.inference_mode()
def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--weights", type=Path, help="default: those that train.py wrote")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--prompts", type=int, help="use only the first so many")
    args = parser.parse_args()
    recipe = Recipe(args)
    weights = args.weights or recipe.head_dir / "model.safetensors"
    if not weights.exists():
        parser.error(f"there is no {weights}: run train.py first")
    prompts = json.loads((FOLDER / "eval_prompts.json").read_text())[: args.prompts]
    key, cache = (recipe.target, prompts, args.max_tokens), recipe.work_dir / "evaluation.pt"
    target = torch.load(cache) if cache.exists() else {}
    if target.get("key") != key:
        target = {"key": key, **run_target(recipe, prompts, args.max_tokens)}
        save_atomically(target, cache)

    drafter = Drafter(recipe, weights, target["embedding"])
    runs = [simulate(drafter, *chat) for chat in target["chats"]]
    steps = [accepted for run in runs for accepted in run]
    means = [1 + statistics.mean(run) for run in runs if run]
    print(f"tokens a step: {1 + statistics.mean(steps):.3f} over {len(steps)} steps")
    print(f"by prompt: {min(means):.2f} to {max(means):.2f}, median {statistics.median(means):.2f}")
    for position in range(1, NUM_DRAFTS + 1):
        share = statistics.mean(accepted >= position for accepted in steps)
        print(f"accepted at position {position}: {share:.1%}")


if __name__ == "__main__":
    main()
