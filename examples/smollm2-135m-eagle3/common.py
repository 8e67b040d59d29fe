"""Settings and tensor helpers that generation, training and evaluation share."""

import json
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor

FOLDER = Path(__file__).parent
WORK_DIR = Path(".cache/smollm2-135m-eagle3")
CONFIG = json.loads((FOLDER / "config.json").read_text())
TARGET: str = CONFIG["speculators_config"]["verifier"]["name_or_path"]
NUM_DRAFTS: int = CONFIG["speculators_config"]["proposal_methods"][0]["speculative_tokens"]
AUX_LAYERS: list[int] = CONFIG["eagle_aux_hidden_state_layer_ids"]

# The head's layer has the same shape as the target's layers.
LAYER = CONFIG["transformer_layer_config"]
HIDDEN: int = LAYER["hidden_size"]
HEADS: int = LAYER["num_attention_heads"]
KV_HEADS: int = LAYER["num_key_value_heads"]
HEAD_DIM: int = LAYER["head_dim"]
EPS: float = LAYER["rms_norm_eps"]


def load_target_weights() -> dict[str, Tensor]:
    return load_file(hf_hub_download(TARGET, "model.safetensors"))


def rms_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS)


def rope(x: Tensor, positions: Tensor) -> Tensor:
    """Rotate `x` [..., HEAD_DIM]; `positions` broadcasts against its leading dimensions."""
    exponents = torch.arange(0, HEAD_DIM, 2) / HEAD_DIM
    angles = positions[..., None] * LAYER["rope_parameters"]["rope_theta"] ** -exponents
    cos, sin = angles.cos(), angles.sin()
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def save_atomically(value: object, path: Path) -> None:
    """Leave either the old file or the whole new one, so that a killed run can resume."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    torch.save(value, partial)
    partial.replace(path)
