"""A tiny gpt-oss, stored as the published ones are."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.helpers.models.targets import make_target

MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # of four bits, whose highest is the sign


@torch.no_grad()
def in_mxfp4(zoo):
    """The gates' biases are so large that some values are clamped."""
    module, packed = make_target("gpt_oss", num_hidden_layers=4), {}
    generator = torch.Generator().manual_seed(2)
    for name, weight in module.named_parameters():
        if name.endswith("gate_up_proj_bias"):
            weight[:, ::19] *= 64
        elif name.endswith(("gate_up_proj", "down_proj")):
            codes = torch.randint(16, weight.mT.shape, generator=generator).unflatten(-1, (-1, 32))
            powers = torch.randint(-7, -4, codes.shape[:-1], generator=generator)
            values = MAGNITUDES[codes % 8] * (1 - 2 * (codes // 8)) * 2.0 ** powers[..., None]
            weight.copy_(values.flatten(-2).mT)
            packed[f"{name}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()
            packed[f"{name}_scales"] = (powers + 127).byte()
    checkpoint = zoo.save(module)
    file, config = (Path(checkpoint.path) / name for name in ("model.safetensors", "config.json"))
    tensors = {name: x for name, x in load_file(file).items() if f"{name}_blocks" not in packed}
    save_file(tensors | packed, file, metadata={"format": "pt"})
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": settings})
    )
    return checkpoint
