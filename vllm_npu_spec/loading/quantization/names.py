"""One spelling for a layer's name, which each family's checkpoint and vLLM write in their own."""

import re
from collections.abc import Container

FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "wk_weights_proj": ("wk", "weights_proj"),
}
SYNONYMS = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
WRAPPERS = {"draft_model", "language_model", "model", "mtp_block"}
VISION = re.compile(r"(model\.)?(visual|vision_tower|mm_projector)\.")


def canonical(name: str) -> str:
    """`language_model.model.layers.0.block_sparse_moe` becomes `layers.0.mlp`."""
    return ".".join([SYNONYMS.get(word, word) for word in name.split(".") if word not in WRAPPERS])


def stored_parts(module: str, tensors: Container[str]) -> list[str]:
    """The canonical names under which a checkpoint with `tensors` holds one of vLLM's modules."""
    name = canonical(module)
    parent, dot, leaf = name.rpartition(".")
    if f"{name}.weight" in tensors:
        return [name]
    return [parent + dot + part for part in FUSED.get(leaf, (leaf,))]
