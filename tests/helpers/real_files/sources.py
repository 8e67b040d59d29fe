"""The float models that the tools start from, and what they give on fixed texts.

This runs in each tool's environment, so it needs only torch and transformers.
"""

import json
import random
from pathlib import Path

import torch

from tests.helpers.models.targets import EOS, make_target, make_tokenizer

FILES = Path(__file__).parent / "files"
RECORDED = Path(__file__).parent / "recorded"
SMALL = dict(
    hidden_size=64, intermediate_size=32, num_attention_heads=2, num_key_value_heads=1, head_dim=64
)
EXPERTS = dict(SMALL, moe_intermediate_size=32)
GROUPED = dict(EXPERTS, n_routed_experts=4, n_group=1)
SIZES = {
    "qwen3": dict(SMALL, tie_word_embeddings=False),
    "qwen3_moe": dict(EXPERTS, num_experts=4),
    "glm4_moe": GROUPED,
    "deepseek": dict(GROUPED, num_attention_heads=1),
}
CALIBRATION = [
    "".join(random.Random(seed).choices([chr(code) for code in range(32, 400)], k=48))
    for seed in range(16)
]
TEXT = random.Random(0).choices(range(EOS), k=48)


def save_source(folder, family, dtype=torch.bfloat16, shard="1GB", **changes):
    """Return the model in float32."""
    model = make_target(family, **(SIZES.get(family, SMALL) | changes))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    tokenizer = make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    return type(model).from_pretrained(folder).float()


@torch.no_grad()
def logprobs_of(model):
    """For each token of TEXT but the first."""
    text = torch.tensor(TEXT)
    rows = model(text[None]).logits[0, :-1].log_softmax(-1)
    return [round(value, 5) for value in rows.gather(1, text[1:, None])[:, 0].tolist()]


def record(name, **values):
    RECORDED.mkdir(exist_ok=True)
    (RECORDED / f"{name}.json").write_text(json.dumps(values) + "\n")


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())
