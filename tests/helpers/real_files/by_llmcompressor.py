"""W8A8 by llmcompressor: dynamic as docs/quantization.md says, static, and two MoE families."""

from tempfile import TemporaryDirectory

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers.real_files.sources import CALIBRATION, TEXT, logprobs_of, record, save_source

ONE_MOE_LAYER = dict(num_hidden_layers=1, first_k_dense_replace=0)
STATIC = {
    "targets": ["Linear"],
    "weights": {"num_bits": 8, "type": "int", "strategy": "channel"},
    "input_activations": {"num_bits": 8, "type": "int", "strategy": "tensor", "symmetric": False},
}


def add_mtp(source):
    """transformers has no MTP module to save, so a one-layer model lends its layer."""
    with TemporaryDirectory() as donor:
        save_source(donor, "glm4_moe", seed=1, **ONE_MOE_LAYER)
        lent = load_file(f"{donor}/model.safetensors")
    tensors = load_file(f"{source}/model.safetensors")
    module = {name.split("layers.0.")[1]: t for name, t in lent.items() if "layers.0." in name}
    noise = torch.randn(64, 130, generator=torch.Generator().manual_seed(0))
    module |= {
        "enorm.weight": (1 + noise[:, 0] / 10).bfloat16(),
        "hnorm.weight": (1 + noise[:, 1] / 10).bfloat16(),
        "eh_proj.weight": (noise[:, 2:] / 128**0.5).bfloat16(),
        "shared_head.norm.weight": lent["model.norm.weight"],
        "shared_head.head.weight": tensors["lm_head.weight"].clone(),
        "embed_tokens.weight": tensors["model.embed_tokens.weight"].clone(),
    }
    tensors |= {f"model.layers.1.{name}": tensor for name, tensor in module.items()}
    save_file(tensors, f"{source}/model.safetensors", metadata={"format": "pt"})


def export(name, family, recipe, calibrate=False, shard="1GB", **changes):
    with TemporaryDirectory() as source:
        original = save_source(source, family, **changes)
        if family == "glm4_moe":
            add_mtp(source)
        model = AutoModelForCausalLM.from_pretrained(source)
        tokenizer = AutoTokenizer.from_pretrained(source)
        data = {"dataset": Dataset.from_dict(dict(tokenizer(CALIBRATION)))} if calibrate else {}
        oneshot(model=model, recipe=recipe, **data)
        model.save_pretrained(name, max_shard_size=shard)
        tokenizer.save_pretrained(name)
    values = {"original": logprobs_of(original)}
    if calibrate:  # The tool simulates dynamic scales with 127.5 steps, where the kernels have 127.
        values["tool"] = logprobs_of(
            AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        )
    record(name, text=TEXT, **values)


def dynamic(*ignore):
    return QuantizationModifier(targets="Linear", scheme="W8A8", ignore=["lm_head", *ignore])


if __name__ == "__main__":
    export("llmcompressor-dynamic", "llama", dynamic(), tie_word_embeddings=True)
    static = QuantizationModifier(config_groups={"group_0": STATIC}, ignore=["lm_head"])
    export("llmcompressor-static", "qwen2", static, calibrate=True, shard="60KB")
    export("llmcompressor-glm-mtp", "glm4_moe", dynamic("re:.*mlp.gate$"), **ONE_MOE_LAYER)
    export("llmcompressor-deepseek", "deepseek", dynamic("re:.*mlp.gate$"), **ONE_MOE_LAYER)
