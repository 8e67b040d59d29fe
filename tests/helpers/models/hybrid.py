"""Tiny Qwen3.5 and Qwen3-Next checkpoints, with a cache-free MTP module under `mtp.`."""

import copy
import json
import re
import shutil
from collections import defaultdict
from functools import cache
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from tests.helpers.models.heads import Head
from tests.helpers.models.mtp import train
from tests.helpers.models.quantized import Source, modelslim, split_experts
from tests.helpers.models.targets import COMMON, randomise
from tests.helpers.models.zoo import Checkpoint

ROPE = dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25)
MROPE = ROPE | dict(mrope_section=[11, 11, 10], mrope_interleaved=True)
# Keys and values differ in size, so that a transposed state shows.
TEXT = COMMON | dict(
    num_hidden_layers=4,
    head_dim=256,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=32,
    linear_value_head_dim=16,
)
# With these, a snapshot takes several blocks on every device.
LARGE_STATE = dict(head_dim=128, linear_key_head_dim=128, linear_value_head_dim=128)
MOE = dict(
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=64,
    shared_expert_intermediate_size=64,
)
VISION = dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=128)
QWEN3_5 = dict(rope_parameters=MROPE, mtp_num_hidden_layers=1, mamba_ssm_dtype="float32")
# The text config, its settings, and the config that joins it with a vision tower.
HYBRIDS = {
    "qwen3_5": ("Qwen3_5TextConfig", QWEN3_5, "Qwen3_5Config"),
    "qwen3_5_text": ("Qwen3_5TextConfig", QWEN3_5, None),
    "qwen3_5_moe": ("Qwen3_5MoeTextConfig", QWEN3_5 | MOE, "Qwen3_5MoeConfig"),
    "qwen3_next": ("Qwen3NextConfig", MOE | dict(rope_parameters=ROPE), None),
}


def text_config(family, **changes):
    name, settings, _ = HYBRIDS[family]
    return getattr(transformers, name)(**json.loads(json.dumps(TEXT | settings | changes)))


@torch.no_grad()
def randomise_hybrid(module, seed):
    """Some heads forget within a token, and others remember a whole test's text."""
    for name, part in randomise(module, seed).named_modules():
        if name.endswith("linear_attn"):
            part.A_log.copy_(torch.linspace(-7, 2, len(part.A_log)).bfloat16())
        elif type(part).__name__.endswith("RMSNorm"):  # These multiply by 1 + weight.
            part.weight -= 1
    return module


def make_hybrid(family, **changes):
    config, outer = text_config(family, **changes), HYBRIDS[family][2]
    if outer is None:
        return randomise_hybrid(transformers.AutoModelForCausalLM.from_config(config), 0)
    config = getattr(transformers, outer)(
        text_config=config, vision_config=VISION, tie_word_embeddings=config.tie_word_embeddings
    )
    return randomise_hybrid(transformers.AutoModelForImageTextToText.from_config(config), 0)


class QwenMtp(Head):
    def __init__(self, config):
        super().__init__()
        self.body = transformers.AutoModel.from_config(config)
        self.body.embed_tokens, norm = None, type(self.body.norm)
        self.pre_fc_norm_embedding = norm(config.hidden_size, config.rms_norm_eps)
        self.pre_fc_norm_hidden = norm(config.hidden_size, config.rms_norm_eps)
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)

    def features(self, states):
        return states[-1]

    def forward(self, target, tokens, features):
        embeds = self.pre_fc_norm_embedding(target.get_input_embeddings()(tokens))
        joined = self.fc(torch.cat([embeds, self.pre_fc_norm_hidden(features)], -1))
        hidden = self.body(inputs_embeds=joined, use_cache=False)[0]
        return target.lm_head(hidden), hidden


def mtp_tensors(mtp):
    """As published: with one tensor for each projection of each expert."""
    for name, tensor in mtp.state_dict().items():
        name = "mtp." + name.removeprefix("body.")
        experts, _, kind = name.rpartition(".")
        if not experts.endswith(".experts"):
            yield name, tensor
            continue
        parts = kind.removesuffix("_proj").split("_")
        for index, weights in enumerate(tensor):
            for part, weight in zip(parts, weights.chunk(len(parts)), strict=True):
                yield f"{experts}.{index}.{part}_proj.weight", weight.clone()


@cache
def hybrid_with_mtp(zoo, family, trained=False, **changes):
    """Return the checkpoint, whose `module` is the target, and the MTP module's reference."""
    target = make_hybrid(family, **changes)
    layer = changes | dict(num_hidden_layers=1, layer_types=["full_attention"])
    mtp = randomise_hybrid(QwenMtp(text_config(family, **layer)), seed=6)
    if trained:
        train(target, mtp)
    file = Path(zoo.save(target).path) / "model.safetensors"
    save_file(load_file(file) | dict(mtp_tensors(mtp)), file, metadata={"format": "pt"})
    return Checkpoint(str(file.parent), target), mtp


# The layers that ModelSlim's own recipes give dynamic W8A8.
RECIPES = {
    "qwen3_5": r"self_attn|mlp|in_proj_(qkv|z)",
    "qwen3_5_moe": r"^model.*(self_attn\.[qkv]|\.experts)",
    "qwen3_next": r"^model.*(self_attn\.[qkv]|\.experts|in_proj_qkvz)",
}


class HybridSource(Source):
    @torch.no_grad()
    def __init__(self, zoo, checkpoint, mtp):
        self.target, self.mtp = copy.deepcopy((checkpoint.module, mtp))
        self.folder = shutil.copytree(checkpoint.path, zoo.folder(), dirs_exist_ok=True)
        tensors = load_file(self.folder / "model.safetensors")
        (self.folder / "model.safetensors").unlink()
        split_experts([*self.target.get_decoder().layers, *self.mtp.body.layers])
        tree = nn.ModuleDict({"model": self.target.model, "mtp": self.mtp.body})
        self.tensors = {name: x for name, x in tensors.items() if ".experts." not in name}
        self.tensors |= {name: x for name, x in tree.state_dict().items() if ".experts." in name}
        self.linears = {n: m for n, m in tree.named_modules() if isinstance(m, nn.Linear)}
        self.ranges = defaultdict(lambda: (None, None))  # Dynamic scales need none.


def quantized_hybrid(zoo, family):
    def kind_of(name):
        return "W8A8_DYNAMIC" if re.search(RECIPES[family], name) else "FLOAT"

    return modelslim(HybridSource(zoo, *hybrid_with_mtp(zoo, family)), kind_of)
