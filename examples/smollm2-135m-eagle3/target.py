"""The target as transformers builds it, with a faster matmul and cache for large batches."""

import torch
from common import Recipe, end_tokens
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, DynamicLayer


class PackedLinear(nn.Module):
    """A float32 matmul on oneDNN's packed layout, the fastest at a few hundred rows."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.data, 192)
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


class InPlaceLayer(DynamicLayer):
    """One layer's keys and values. transformers' own would copy them all for each new token."""

    def __init__(self, rows: int, length: int) -> None:
        super().__init__()
        self._rows, self._length = rows, length

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, ...]:
        start, (rows, heads, count, width) = self.get_seq_length(), keys.shape
        if not self.is_initialized:
            self._both = torch.empty(2, self._rows, heads, self._length, width)
            self.is_initialized = True
        self.keys, self.values = self._both[:, :rows, :, : start + count]
        self.keys[:, :, start:], self.values[:, :, start:] = keys, values
        return self.keys, self.values

    def reorder_cache(self, sources: Tensor) -> None:
        moved = (sources != torch.arange(len(sources))).nonzero()[:, 0]
        used = self._both[..., : self.get_seq_length(), :]
        used[:, moved] = used[:, sources[moved]]


class Target:
    """A lockstep decoder: every row of a batch is at the same position."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.tokenizer = recipe, AutoTokenizer.from_pretrained(recipe.target)
        if not self.tokenizer.chat_template:
            raise SystemExit(f"{recipe.target} has no chat template. Give --target a chat model.")
        message = [{"role": "user", "content": "\0"}]
        chat = self.tokenizer.apply_chat_template(
            message, add_generation_prompt=True, tokenize=False
        )
        self.before_question, self.before_answer = chat.split("\0")

        self.model = AutoModelForCausalLM.from_pretrained(recipe.target, dtype=torch.float32)
        self.end_tokens = end_tokens(self.model, self.tokenizer)
        linears = [name for name, part in self.model.named_modules() if type(part) is nn.Linear]
        for name in linears:
            self.model.set_submodule(name, PackedLinear(self.model.get_submodule(name)))
        decoder, self._inputs = self.model.get_decoder(), []
        for part in (*(decoder.layers[index] for index in recipe.aux_layers), decoder.norm):
            part.register_forward_pre_hook(lambda _, args: self._inputs.append(args[0]))

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def new_cache(self, rows: int, length: int) -> DynamicCache:
        """A sliding layer keeps all of its keys too: the model's mask hides the old ones."""
        cache = DynamicCache(config=self.model.config)
        for index, layer in enumerate(cache.layers):
            if isinstance(layer, DynamicLayer):
                cache.layers[index] = InPlaceLayer(rows, length)
        return cache

    def step(self, tokens: Tensor, cache: DynamicCache) -> tuple[Tensor, Tensor]:
        """Take `tokens` [rows, count]. Return their states and the next token's logits.

        The states are [rows, count, aux layers + 1, hidden]: the aux states, then the last one,
        normalised but without the norm's weight.
        """
        self._inputs.clear()
        logits = self.model(tokens, cache=cache, use_cache=True, logits_to_keep=1).logits
        *aux, last = self._inputs
        return torch.stack([*aux, self.recipe.rms_norm(last)], 2), logits[:, 0]
