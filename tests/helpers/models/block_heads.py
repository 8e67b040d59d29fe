"""A cache-free DFlash, DFlash2 or DSpark head, and its checkpoint in each project's own format.

Config keys and tensor names follow z-lab/dflash (dflash/model.py), deepseek-ai/DeepSpec
(deepspec/modeling/dspark/qwen3/) and vllm-project/speculators (src/speculators/models/dflash/).
"""

from functools import partial
from itertools import accumulate, cycle, product, takewhile

import torch
import torch.nn.functional as F
from torch import nn
from transformers import Qwen3Model
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

from tests.helpers.margins import EXACT
from tests.helpers.models.heads import DRAFT_VOCAB, SHAPE, layer_config, save
from tests.helpers.models.targets import EOS, VOCAB, make_config, randomise

MASK = VOCAB - 1
AUX_LAYERS = (1, 2)  # whose inputs the head reads, so a target needs three
FULL, SLIDING = "full_attention", "sliding_attention"
WINDOW = 9


class BlockHead(nn.Module):
    embedding_scale = 1

    def __init__(
        self,
        hidden=128,
        from_anchor=False,
        markov_rank=0,
        own_embedding=False,
        draft_vocab=None,
        layer_types=(FULL, FULL),
        causal=(False, False),
    ):
        super().__init__()
        self.from_anchor, self.layer_types, self.causal = from_anchor, layer_types, causal
        sizes = dict(SHAPE, hidden_size=hidden, num_hidden_layers=len(layer_types))
        body = Qwen3Model(make_config("qwen3", **sizes))
        self.layers, self.norm, self.rotary_emb = body.layers, body.norm, body.rotary_emb
        self.fc = nn.Linear(len(AUX_LAYERS) * hidden, hidden, bias=False)
        self.hidden_norm = nn.RMSNorm(hidden, 1e-6)
        self.embed_tokens = body.embed_tokens if own_embedding else None
        self.lm_head = draft_vocab and nn.Linear(hidden, draft_vocab, bias=False)
        self.words = torch.arange(VOCAB)
        if draft_vocab and draft_vocab < VOCAB:
            shuffled = torch.randperm(EOS, generator=torch.Generator().manual_seed(0))
            self.words = shuffled[:draft_vocab].sort().values
        self.markov_head = None
        if markov_rank:
            self.markov_head = nn.ModuleDict(
                {
                    "markov_w1": nn.Embedding(VOCAB, markov_rank),
                    "markov_w2": nn.Linear(markov_rank, len(self.words), bias=False),
                }
            )

    @staticmethod
    @torch.no_grad()
    def features(target, text):
        states = target(torch.tensor([text]), output_hidden_states=True).hidden_states
        return torch.cat([states[layer][0] for layer in AUX_LAYERS], -1)

    def forward(self, target, features, tokens, anchors, k):
        """[anchors, k, hidden]: the last states of a block at each position of `anchors`."""
        size, count = k + (not self.from_anchor), len(features)
        ids = F.pad(tokens[anchors, None], (0, size - 1), value=MASK).flatten()
        x = (self.embed_tokens or target.get_input_embeddings())(ids) * self.embedding_scale
        context = self.hidden_norm(self.fc(features))

        # The keys are the context and then all blocks. A query sees its own block, and the
        # context before that block.
        begins = anchors.repeat_interleave(size)
        at = begins + torch.arange(size).repeat(len(anchors))
        positions = torch.cat([torch.arange(count), at])
        seen = torch.cat([positions[:count] < begins[:, None], begins == begins[:, None]], 1)
        age, rope = at[:, None] - positions, self.rotary_emb(x, positions[None])
        for layer, kind, causal in zip(self.layers, self.layer_types, self.causal, strict=True):
            mask = seen & ((age >= 0) | (not causal)) & ((age < WINDOW) | (kind == FULL))
            entering, leave = self.around(layer, "attention", layer.input_layernorm(x), size)
            attention, inputs = layer.self_attn, torch.cat([context, entering])
            query, key, value = (
                getattr(attention, f"{name}_proj")(inputs).unflatten(1, (-1, 64)).transpose(0, 1)
                for name in "qkv"
            )
            normed = attention.q_norm(query)[None], attention.k_norm(key)[None]
            query, key = apply_rotary_pos_emb(*normed, *rope)
            attended = F.scaled_dot_product_attention(
                query[:, :, count:], key, value[None], mask, enable_gqa=True
            )
            x = x + leave(attention.o_proj(attended[0].transpose(0, 1).flatten(1)))
            entering, leave = self.around(layer, "mlp", layer.post_attention_layernorm(x), size)
            x = x + leave(layer.mlp(entering))
        return self.norm(x).unflatten(0, (-1, size))[:, -k:]

    def around(self, layer, sublayer, x, size):
        """What enters a sublayer, and a function for what leaves it."""
        return x, lambda y: y

    def logits(self, target, hidden, previous):
        """Over the draft vocabulary, given the token before each state."""
        logits = (self.lm_head or target.lm_head)(hidden)
        if self.markov_head is None:
            return logits
        return logits + self.markov_head.markov_w2(self.markov_head.markov_w1(previous))

    @torch.no_grad()
    def drafts(self, target, text, k, choose=torch.argmax):
        """`choose` turns each position's logits [vocab] into its draft."""
        features, tokens = self.features(target, text[:-1]), list(text)
        (rows,) = self(target, features, torch.tensor(text), torch.tensor([len(text) - 1]), k)
        for row in rows:
            logits = torch.full((VOCAB,), -torch.inf)
            logits[self.words] = self.logits(target, row, torch.tensor(tokens[-1]))
            tokens.append(int(choose(logits)))
        return tokens[-k:]


class DFlash2Head(BlockHead):
    RANK, GROUP = 8, 16

    def __init__(self, hidden, taps=2, scales=(1, 1, None), **options):
        """`scales` are the embedding's factor, the logits' factor and their cap."""
        super().__init__(hidden, **options)
        self.embedding_scale, self.multiplier, self.cap = scales
        # In half precision, a near tie for the last candidate's place would be an infinite error.
        self.taps, self.top_k = taps, 16 if EXACT else VOCAB
        for layer, sublayer in product(self.layers, ("attention", "mlp")):
            conv = nn.Module()
            conv.base_kernel = nn.Parameter(torch.empty(2, taps, hidden))
            conv.kernel_projection = nn.Linear(hidden, 2 * taps * hidden // self.GROUP, bias=False)
            layer.add_module(f"{sublayer}_conv", conv)
        selector = self.candidate_selector = nn.Module()
        selector.predecessor_codebook = nn.Parameter(torch.empty(VOCAB, self.RANK))
        selector.successor_codebook = nn.Parameter(torch.empty(VOCAB, self.RANK))
        selector.hidden_projection = nn.Linear(hidden, self.RANK, bias=False)

    def around(self, layer, sublayer, x, size):
        conv, rows = layer.get_submodule(f"{sublayer}_conv"), torch.arange(len(x))
        dynamic = conv.kernel_projection(x).repeat_interleave(self.GROUP, 1)
        weights = conv.base_kernel + dynamic.view(len(x), *conv.base_kernel.shape)
        # [tap, row, row]: whether the second row is `tap` before the first, in the same block.
        reads = rows[:, None] - rows == torch.arange(self.taps)[:, None, None]
        reads = (reads & (rows[:, None] // size == rows // size)).to(x.dtype)

        def convolve(side, y):
            return torch.einsum("itc,tij,jc->ic", weights[:, side], reads, y)

        return convolve(0, x), partial(convolve, 1)

    def logits(self, target, hidden, previous):
        selector, logits = self.candidate_selector, target.lm_head(hidden) * self.multiplier
        if self.cap:
            logits = self.cap * torch.tanh(logits / self.cap)
        query = selector.predecessor_codebook[previous] * selector.hidden_projection(hidden)
        scores = logits + query @ selector.successor_codebook.T
        if self.training:  # A label may not be a candidate yet.
            return scores
        return scores.masked_fill(logits < logits.topk(self.top_k).values[..., -1:], -torch.inf)

    def sizes(self):
        return {
            "conv_kernel_size": self.taps,
            "conv_group_size": self.GROUP,
            "selector_rank": self.RANK,
            "selector_top_k": self.top_k,
        }


def train(head, target, prompt, length, k):
    """Teach the head the target's greedy answer to `prompt`, with mistakes.

    They are so placed that one step after another accepts 0, 1, ... k drafts.
    """
    text = list(prompt)
    with torch.no_grad():
        while len(text) < len(prompt) + length + k:
            text.append(int(target(torch.tensor([text])).logits[0, -1].argmax()))
    features, tokens = head.features(target, text), torch.tensor(text)
    starts = accumulate(cycle(range(1, k + 2)), initial=len(prompt))
    anchors = torch.tensor(list(takewhile(lambda at: at + k < len(text), starts)))
    following = anchors[:, None] + torch.arange(k)
    past_mistake = torch.arange(k) - torch.arange(len(anchors))[:, None] % (k + 1)
    taught = past_mistake <= 0
    labels = ((tokens[following + 1] + (past_mistake == 0)) % VOCAB)[taught]
    # Left to choose `foreach`, Adam would make torch_npu ask for a card.
    optimizer = torch.optim.Adam(head.parameters(), lr=2e-3, foreach=False)
    head.train()
    for _ in range(400):
        logits = head.logits(target, head(target, features, tokens, anchors, k), tokens[following])
        losses = F.cross_entropy(logits[taught], labels, reduction="none")
        if losses.max() < 0.3:  # Each label leads by enough to survive any rounding.
            break
        optimizer.zero_grad()
        losses.mean().backward(inputs=list(head.parameters()))
        optimizer.step()
    head.eval()
    for parameter in head.parameters():
        parameter.data.copy_(parameter.data.bfloat16())


@torch.no_grad()
def make(target, seed, kind=BlockHead, **options):
    head = randomise(kind(target.module.lm_head.in_features, **options), seed)
    for layer in head.layers:  # so sharp that one key too many or too few changes many drafts
        layer.self_attn.q_norm.weight *= 4
    if head.markov_head:  # as large as the logits, so that it decides many drafts
        head.markov_head.markov_w1.weight *= 8
    if kind is DFlash2Head:  # The same for the selector, and every term of a tap counts.
        head.candidate_selector.predecessor_codebook *= 4
        for name, weight in head.named_parameters():
            weight *= 4 if "base_kernel" in name else 0.25 if "kernel_projection" in name else 1
    return head


def qwen3_config(head, **more):
    return (
        layer_config(
            model_type="qwen3",
            hidden_size=head.fc.out_features,
            head_dim=64,
            num_hidden_layers=len(head.layers),
            layer_types=list(head.layer_types),
            use_sliding_window=SLIDING in head.layer_types,
            sliding_window=WINDOW if SLIDING in head.layer_types else None,
            rope_theta=10000.0,
        )
        | more
    )


def tensors_of(head):
    tensors = dict(head.state_dict())
    if len(head.words) < VOCAB:
        tensors["d2t"] = head.words - torch.arange(len(head.words))
        tensors["t2d"] = torch.isin(torch.arange(VOCAB), head.words)
    if head.markov_head:
        width = head.fc.out_features + head.markov_head.markov_w1.embedding_dim
        tensors["confidence_head.proj.weight"] = torch.ones(1, width)
        tensors["confidence_head.proj.bias"] = torch.ones(1)
    return tensors


def z_lab(zoo, target, lesson=None, changes=None, **options):
    """DFlash, with the target's embedding and output layer. A `lesson` is for `train`."""
    head = make(target, 7, **options)
    if lesson:
        train(head, target.module, *lesson)
    config = qwen3_config(
        head,
        architectures=["DFlashDraftModel"],
        block_size=16,
        dflash_config={"mask_token_id": MASK, "target_layer_ids": [i - 1 for i in AUX_LAYERS]},
    )
    return save(zoo, head, config | (changes or {}), tensors_of(head))


def z_lab_2(zoo, target, lesson=None, changes=None, **options):
    """DFlash2 as its authors publish it: every layer has a window, and none is causal."""
    head = make(target, 10, DFlash2Head, layer_types=(SLIDING, SLIDING), **options)
    if lesson:
        train(head, target.module, *lesson)
    keys = {"block_size": 8, "mask_token_id": MASK, "target_layer_ids": [i - 1 for i in AUX_LAYERS]}
    config = qwen3_config(
        head,
        architectures=["DFlash2DraftModel"],
        is_causal=False,
        dflash_config=keys | head.sizes(),
    )
    return save(zoo, head, config | (changes or {}), tensors_of(head))


def deepspec(zoo, target, lesson=None, changes=None, markov_rank=16, draft_vocab=VOCAB):
    """DSpark, with its own embedding and output layer. At rank 0 it is DeepSpec's DFlash."""
    own = dict(own_embedding=True, draft_vocab=draft_vocab)
    head = make(target, 8, from_anchor=True, markov_rank=markov_rank, **own)
    if lesson:
        train(head, target.module, *lesson)
    config = qwen3_config(
        head,
        architectures=["Qwen3DSparkModel"],
        block_size=7,
        mask_token_id=MASK,
        target_layer_ids=[i - 1 for i in AUX_LAYERS],
        markov_rank=markov_rank,
        enable_confidence_head=bool(markov_rank),
    )
    if markov_rank:
        config |= {"markov_head_type": "vanilla", "confidence_head_with_markov": True}
    return save(zoo, head, config | (changes or {}), tensors_of(head))


def speculators(zoo, target, method, from_anchor=False, non_causal=False):
    """With a sliding layer and a full one, and a draft vocabulary, which DFlash2 cannot have."""
    rank, layers = 16 * (method == "dspark"), dict(layer_types=(SLIDING, FULL))
    layers["causal"] = (not non_causal, False)
    own = dict(markov_rank=rank, draft_vocab=DRAFT_VOCAB)
    if method == "dflash2":
        own = dict(kind=DFlash2Head, taps=3)
    head = make(target, 9, from_anchor=from_anchor, **own, **layers)
    config = {
        "architectures": ["DSparkDraftModel" if rank else "DFlashDraftModel"],
        "speculators_model_type": method,
        "speculators_config": {
            "algorithm": method,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": target.path, "architectures": []},
        },
        "transformer_layer_config": qwen3_config(head),
        "draft_vocab_size": len(head.words),
        "aux_hidden_state_layer_ids": list(AUX_LAYERS),
        "block_size": 3 + (not from_anchor),
        "mask_token_id": MASK,
        "sample_from_anchor": from_anchor,
        "sliding_window_non_causal": non_causal,
    }
    if rank:
        config |= {"markov_rank": rank, "markov_head_type": "vanilla"}
    if method == "dflash2":
        config |= {"architectures": ["DFlash2DraftModel"], **head.sizes()}
    return save(zoo, head, config, tensors_of(head))
