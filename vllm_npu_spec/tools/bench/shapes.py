"""Model shapes to time on dummy weights, so that nothing has to be downloaded."""

import json
from pathlib import Path
from typing import Any

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    "tie_word_embeddings": False,
}
FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
# The values of `FIELDS`, and the Eagle3 head's draft vocabulary.
SHAPES = {
    "llama-3.1-8b": ((32, 4096, 14336, 32, 8, 128256), 32000),
    "smollm2-135m": ((30, 576, 1536, 9, 3, 49152), 8192),
    "tiny": ((8, 128, 256, 2, 1, 1024), 256),
}


def write_shape(name: str, folder: Path) -> tuple[str, dict[str, Any]]:
    """Return the target's path, and a speculative config for its Eagle3 head."""
    sizes, draft_vocab = SHAPES[name]
    target = LLAMA | dict(zip(FIELDS, sizes, strict=True))
    head = target | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "draft_vocab_size": draft_vocab,
    }
    for part, config in (("target", target), ("head", head)):
        (folder / part).mkdir()
        (folder / part / "config.json").write_text(json.dumps(config))
    spec = {"method": "eagle3", "model": str(folder / "head"), "num_speculative_tokens": 3}
    return str(folder / "target"), spec
