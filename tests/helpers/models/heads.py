"""Cache-free Eagle heads, and their checkpoints in each project's own format.

Config keys and tensor names follow SafeAILab/EAGLE (eagle/model/cnets1.py and cnets.py),
sgl-project/SpecForge (specforge/modeling/draft/llama3_eagle.py and configs/) and
vllm-project/speculators (src/speculators/models/eagle3/).
"""

import json

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModel

from tests.helpers.models.targets import EOS, MAX_POSITIONS, MLA, VOCAB, make_config, randomise
from tests.helpers.models.zoo import Checkpoint

DRAFT_VOCAB = 100
SHAPE = dict(num_attention_heads=2, num_key_value_heads=1)  # unlike the tiny targets' KV shape


class Head(nn.Module):
    """`features` gives the first pass's input; `forward` gives (logits, the next pass's input)."""

    def embed(self, target, tokens):
        """A head shares the bare table, without the scale that Gemma3's layer applies."""
        return (self.embed_tokens or target.get_input_embeddings()).weight[tokens]

    @torch.no_grad()
    def drafts(self, target, text, k, choose=torch.argmax):
        """`choose` turns each pass's logits [vocab] into its draft."""
        output = target(torch.tensor([text[:-1]]), output_hidden_states=True)
        features, tokens = self.features(output.hidden_states), list(text[1:])
        for _ in range(k):
            logits, hidden = self(target, torch.tensor([tokens]), features)
            tokens.append(int(choose(logits[0, -1])))
            features = torch.cat([features, hidden[:, -1:]], 1)
        return tokens[-k:]


def bare_layer(family="llama"):
    """A model that is one decoder layer, with nothing before or after it."""
    shape = {} if family == "deepseek" else SHAPE
    body = AutoModel.from_config(make_config(family, num_hidden_layers=1, **shape))
    body.embed_tokens, body.norm = None, nn.Identity()
    body.layers[0].input_layernorm = nn.Identity()
    return body


class Eagle(Head):
    def __init__(self, hidden, bias, own_embedding, family="llama"):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCAB, hidden) if own_embedding else None
        self.fc = nn.Linear(2 * hidden, hidden, bias=bias)
        self.body = bare_layer(family)

    def features(self, states):
        return states[-1]

    def forward(self, target, tokens, features):
        embeds = self.embed(target, tokens)
        hidden = self.body(inputs_embeds=self.fc(torch.cat([embeds, features], -1)))[0]
        return target.lm_head(hidden), hidden


class Eagle3(Head):
    window = None

    def __init__(self, hidden, aux_layers, own_embedding, norm_before_residual, family="llama"):
        super().__init__()
        self.aux_layers, self.norm_before_residual = aux_layers, norm_before_residual
        self.embed_tokens = nn.Embedding(VOCAB, hidden) if own_embedding else None
        self.fc = nn.Linear(3 * hidden, hidden, bias=False)
        self.body = bare_layer(family)
        layer, latent = self.body.layers[0], family == "deepseek"
        for name in (
            ("q_a_proj", "kv_a_proj_with_mqa") if latent else ("q_proj", "k_proj", "v_proj")
        ):
            width = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * hidden, width, bias=False))
        layer.input_layernorm, layer.hidden_norm, self.norm = (
            nn.RMSNorm(hidden, 1e-6) for _ in range(3)
        )
        self.lm_head = nn.Linear(hidden, DRAFT_VOCAB, bias=False)
        self.words = torch.randperm(EOS, generator=torch.Generator().manual_seed(0))
        self.words = self.words[:DRAFT_VOCAB].sort().values

    def features(self, states):
        return self.fc(torch.cat([states[layer] for layer in self.aux_layers], -1))

    def forward(self, target, tokens, features):
        layer = self.body.layers[0]
        embeds = layer.input_layernorm(self.embed(target, tokens))
        normed, length = layer.hidden_norm(features), tokens.shape[1]
        rope = self.body.rotary_emb(features, torch.arange(length)[None])
        mask = torch.full((1, 1, length, length), -torch.inf)
        mask = mask.triu(1) + mask.tril(-(self.window or length))
        attended, _ = layer.self_attn(torch.cat([embeds, normed], -1), rope, mask)
        hidden = attended + (normed if self.norm_before_residual else features)
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        logits = torch.full((1, length, VOCAB), -torch.inf)
        logits[..., self.words] = self.lm_head(self.norm(hidden))
        return logits, hidden


def tensors_of(head, layer_name):
    tensors = {k.replace("body.layers.0", layer_name): v for k, v in head.state_dict().items()}
    if isinstance(head, Eagle3):
        tensors["d2t"] = head.words - torch.arange(DRAFT_VOCAB)
        tensors["t2d"] = torch.isin(torch.arange(VOCAB), head.words)
    return tensors


def layer_config(**more):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "hidden_size": 128,
        "intermediate_size": 192,
        "max_position_embeddings": MAX_POSITIONS,
        "num_hidden_layers": 1,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "torch_dtype": "float16",
        "vocab_size": VOCAB,
        **SHAPE,
        **more,
    }


def save(zoo, head, config, tensors, pickled=False):
    folder = zoo.folder()
    (folder / "config.json").write_text(json.dumps(config))
    if pickled:
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors")
    return Checkpoint(str(folder), head)


def original_eagle(zoo, target, bias=True):
    head = randomise(Eagle(128, bias, own_embedding=bias), seed=2)
    config = layer_config() if bias else layer_config(bias=False)
    return save(zoo, head, config, tensors_of(head, "layers.0"), pickled=True)


def original_eagle_for_qwen2(zoo, target):
    """Its query, key and value projections have a bias, and its output projection has none."""
    head = randomise(Eagle(128, True, True, "qwen2"), seed=7)
    config = layer_config(
        architectures=["Qwen2ForCausalLM"],
        model_type="qwen2",
        qkv_bias=True,
        sliding_window=8,
        use_sliding_window=False,
    )
    return save(zoo, head, config, tensors_of(head, "layers.0"), pickled=True)


def original_eagle3(zoo, target):
    depth = target.module.config.get_text_config().num_hidden_layers
    head = randomise(Eagle3(128, (2, depth // 2, depth - 3), False, False), seed=3)
    config = layer_config(draft_vocab_size=DRAFT_VOCAB)
    return save(zoo, head, config, tensors_of(head, "midlayer"), pickled=True)


def specforge(zoo, target, **changes):
    head = randomise(Eagle3(128, (1, 2, 3), True, False), seed=4)
    config = layer_config(
        architectures=["LlamaForCausalLMEagle3"],
        draft_vocab_size=DRAFT_VOCAB,
        eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 1, 2], "use_aux_hidden_state": True},
    )
    return save(zoo, head, config | changes, tensors_of(head, "midlayer"))


def latent_eagle3(zoo, target):
    """With a DeepSeek layer, whose attention is MLA."""
    head = randomise(Eagle3(128, (1, 2, 3), True, False, "deepseek"), seed=8)
    config = layer_config(
        **MLA,
        architectures=["Eagle3DeepseekV2ForCausalLM"],
        model_type="kimi_k2",
        num_attention_heads=4,
        draft_vocab_size=DRAFT_VOCAB,
        eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
    )
    return save(zoo, head, config, tensors_of(head, "midlayer"))


def speculators(zoo, target, k=3):
    head = randomise(Eagle3(128, (0, 1, 3), False, True), seed=5)
    config = {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": k}],
            "verifier": {
                "name_or_path": target.path,
                "architectures": target.module.config.architectures,
            },
        },
        "transformer_layer_config": layer_config(),
        "draft_vocab_size": DRAFT_VOCAB,
        "eagle_aux_hidden_state_layer_ids": list(head.aux_layers),
        "norm_before_residual": True,
        "target_hidden_size": None,
    }
    return save(zoo, head, config, tensors_of(head, "layers.0"))
