"""Kimi's checkpoints with the names that Moonshot publishes."""

import json

from safetensors.torch import load_file, save_file


def as_published_kimi(folder):
    """The names and keys in which the published files differ from those that transformers saves."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    rope = text.pop("rope_parameters")
    text |= dict(model_type="kimi_k2", rope_theta=rope.pop("rope_theta"))
    text["rope_scaling"] = {"type": rope.pop("rope_type"), **rope}
    if text is not config:
        config["architectures"] = ["KimiK25ForConditionalGeneration"]
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")
    renamed = {k.replace("model.blocks.", "model.layers."): v.clone() for k, v in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
