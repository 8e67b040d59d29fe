"""The Eagle3 head in the form that trains best, and its export to vLLM's tensors.

The aux states, the embedding and the output are whitened by fixed linear maps, because the
target's states have a few very large directions. `export` folds the maps into the weights.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from common import Recipe
from torch import Tensor, nn
from transformers import AutoModelForCausalLM


@dataclass
class Batch:
    """Chats laid end to end. Row i has the target's states at i and the token at i + 1."""

    aux: Tensor  # Whitened.
    next_last: Tensor  # The target's whitened last state at i + 1.
    label_ids: Tensor  # The target's likeliest draft ids for the token at i + 2,
    label_weights: Tensor  # and their probabilities.
    next_tokens: Tensor
    positions: Tensor
    bounds: list[int]  # Chat c is rows bounds[c] to bounds[c + 1].
    has_label: Tensor  # Row i + 1 is in the same chat, and next_tokens[i] is in its answer.


def covariance_power(x: Tensor, power: float, floor: float) -> Tensor:
    values, vectors = torch.linalg.eigh((x.T @ x / len(x)).double())
    return (vectors * (values + floor * values.mean()) ** power @ vectors.T).float()


def whitener(x: Tensor, floor: float) -> Tensor:
    """Return W such that x @ W is roughly white, without blowing up directions under `floor`."""
    scale = x.square().mean(0).rsqrt()
    matrix = scale[:, None] * covariance_power(x * scale, -0.5, floor)
    return matrix * (x @ matrix).square().mean().rsqrt()


def matrix(rows: int, columns: int, gain: float = 1.0) -> nn.Parameter:
    return nn.Parameter(torch.randn(rows, columns) * gain * columns**-0.5)


class Head(nn.Module):
    def __init__(self, recipe: Recipe, token_counts: Tensor, states: Tensor) -> None:
        """`states` is a sample of the target's, from which the whitening is estimated."""
        super().__init__()
        self.recipe, self.group = recipe, recipe.heads // recipe.kv_heads
        width, heads, kv_heads, head_dim = (
            recipe.hidden,
            recipe.heads,
            recipe.kv_heads,
            recipe.head_dim,
        )
        target = AutoModelForCausalLM.from_pretrained(recipe.target).requires_grad_(False)
        # The engine gives the head the bare table, without the scale that Gemma3 and Granite add.
        self.embedding = recipe.rms_norm(target.get_input_embeddings().weight.float())
        # Ties go to the lower id, which in a BPE vocabulary is the commoner token.
        ranked = token_counts.argsort(descending=True, stable=True)
        vocab = ranked[: recipe.draft_vocab].sort().values
        # The last norm multiplies by its weight in some families, and by 1 + weight in others.
        gain = target.get_decoder().norm(torch.ones(width))
        # A soft cap on the logits is left out: it keeps their order.
        rows = target.lm_head.weight[vocab].float() * gain * recipe.logit_scale
        self.vocab = nn.Buffer(vocab)
        self.teacher = nn.Buffer(rows - rows.mean(0))
        self.white_aux = nn.Buffer(whitener(states[:, :-1].flatten(1), 0.2))
        self.white_token = nn.Buffer(whitener(self.embedding[vocab], 0.05))
        self.white_last = nn.Buffer(whitener(states[:, -1], 0.05))
        self.unembed = nn.Buffer(self.teacher @ self.white_last.inverse().T)

        self.fc = matrix(width, len(recipe.aux_layers) * width)
        self.k = matrix(kv_heads * head_dim, 2 * width)
        self.v = matrix(kv_heads * head_dim, 2 * width)
        self.q = matrix(heads * head_dim, 2 * width, 0.5)
        # The new token enters through attention alone, so one head of each group starts out on its
        # own row: its query is its key.
        self.q.data.view(heads, head_dim, -1)[:: self.group] = self.k.data.view(
            kv_heads, head_dim, -1
        )
        self.o = matrix(width, heads * head_dim, 0.5)
        self.gate_up = matrix(2 * recipe.inner, width)
        self.down = matrix(width, recipe.inner, 0.1)
        self.readout = nn.Parameter(torch.eye(width) * 0.6)

    @torch.no_grad()
    def align(self, batch: Batch) -> None:
        """Start from the directions of the inputs that best predict the next state linearly."""
        goal = batch.next_last[batch.has_label]
        tokens = self.embedding[batch.next_tokens[batch.has_label]] @ self.white_token
        left, _, right = torch.linalg.svd(goal.T @ batch.aux[batch.has_label], full_matrices=False)
        self.fc.copy_(0.5 * left @ right)
        left, _, right = torch.linalg.svd(goal.T @ tokens)
        hidden, width = self.recipe.hidden, len(self.v)
        spare = max(0, width - hidden)  # The values may be wider than the model.
        self.v.mul_(0.3)[:hidden, :hidden] = right[:width]
        own_row = self.o.mul_(0.2).view(hidden, self.recipe.heads, -1)[:, :: self.group]
        own_row.copy_(1.5 * F.pad(left[:, :width], (0, spare)).reshape_as(own_row))

    def forward(self, batch: Batch, passes: int, noise: float) -> list[tuple[Tensor, ...]]:
        """Return, for each draft pass, its rows, normalised outputs and logits.

        A chain that starts at row r runs its pass p as row r + p. It sees the first pass's keys
        up to r, then its own. It ends at its first wrong draft, as later ones are never accepted.
        """
        recipe, rms_norm = self.recipe, self.recipe.rms_norm
        aux = batch.aux + noise * torch.randn_like(batch.aux)
        hidden = rms_norm(F.linear(aux, self.fc))
        tokens = self.embedding[batch.next_tokens] @ self.white_token
        x = torch.cat([tokens, hidden], -1)
        context = self._keys_values(x, batch.positions)
        rows = batch.has_label.nonzero()[:, 0]
        x, hidden = x[rows], hidden[rows]
        chain = context.new_empty(len(rows), 2, recipe.kv_heads, 0, recipe.head_dim)
        results = []
        for step in range(passes):
            positions = batch.positions[rows]
            if step:
                x = torch.cat([tokens[rows], hidden], -1)
                chain = torch.cat([chain, self._keys_values(x, positions)[..., None, :]], -2)
            queries = F.linear(x, self.q).unflatten(1, (recipe.heads, -1))
            queries = recipe.rope(queries, positions[:, None])
            attended = attend(queries, rows - step, context, chain, batch.bounds)
            hidden = hidden + F.linear(attended, self.o)
            gate, up = F.linear(rms_norm(hidden), self.gate_up).chunk(2, -1)
            # With unit norm weights, the final norm and the next pass's hidden_norm coincide.
            hidden = rms_norm(hidden + F.linear(F.silu(gate) * up, self.down))
            logits = F.linear(F.linear(hidden, self.readout), self.unembed)
            results.append((rows, hidden, logits))
            right = self.vocab[logits.argmax(-1)] == batch.next_tokens[rows + 1]
            alive = right & batch.has_label[rows + 1]
            rows, hidden, chain = rows[alive] + 1, hidden[alive], chain[alive]
            if not len(rows):
                break
        return results

    def _keys_values(self, x: Tensor, positions: Tensor) -> Tensor:
        keys, values = (
            F.linear(x, w).unflatten(1, (self.recipe.kv_heads, -1)) for w in (self.k, self.v)
        )
        return torch.stack([self.recipe.rope(keys, positions[:, None]), values], 1)

    @torch.no_grad()
    def export(self) -> dict[str, Tensor]:
        width = self.recipe.hidden

        def fold(weight: Tensor) -> Tensor:
            return torch.cat([weight[:, :width] @ self.white_token.T, weight[:, width:]], 1)

        gate, up = self.gate_up.chunk(2)
        weights = {
            "fc": self.fc @ self.white_aux.T,
            "layers.0.input_layernorm": torch.ones(width),
            "layers.0.hidden_norm": torch.ones(width),
            "layers.0.self_attn.q_proj": fold(self.q),
            "layers.0.self_attn.k_proj": fold(self.k),
            "layers.0.self_attn.v_proj": fold(self.v),
            "layers.0.self_attn.o_proj": self.o,
            "layers.0.post_attention_layernorm": torch.ones(width),
            "layers.0.mlp.gate_proj": gate,
            "layers.0.mlp.up_proj": up,
            "layers.0.mlp.down_proj": self.down,
            "norm": torch.ones(width),
            "lm_head": self.unembed @ self.readout,
        }
        tensors = {f"{name}.weight": w.bfloat16().contiguous() for name, w in weights.items()}
        if len(self.vocab) < len(self.embedding):
            tensors["d2t"] = self.vocab - torch.arange(len(self.vocab))
            tensors["t2d"] = torch.isin(torch.arange(len(self.embedding)), self.vocab)
        return tensors


def attend(
    queries: Tensor, roots: Tensor, context: Tensor, chain: Tensor, bounds: list[int]
) -> Tensor:
    """Attend to `context` from the chat's start to each query's root, and to its own `chain`."""
    queries = queries.unflatten(1, (context.shape[2], -1)) * queries.shape[-1] ** -0.5
    edges = torch.tensor(bounds)
    counts = torch.searchsorted(roots, edges).diff().tolist()
    chats = zip(
        bounds[:-1],
        context.split(edges.diff().tolist()),
        *(tensor.split(counts) for tensor in (queries, roots, chain)),
        strict=True,
    )
    outputs = []
    for start, shared, q, root, own in chats:
        future = torch.arange(len(shared)) + start > root[:, None, None, None]
        scores = torch.einsum("nhgd,thd->nhgt", q, shared[:, 0]).masked_fill(future, -torch.inf)
        own_scores = (q[..., None, :] * own[:, 0, :, None]).sum(-1)
        weights = torch.cat([scores, own_scores], -1).softmax(-1)
        on_shared, on_own = weights.split([len(shared), own.shape[-2]], -1)
        output = torch.einsum("nhgt,thd->nhgd", on_shared, shared[:, 1])
        outputs.append(output + (on_own[..., None] * own[:, 1, :, None]).sum(-2))
    return torch.cat(outputs).flatten(1)
