"""Eagle3 heads, built and saved as `speculators train` does it, and run by the package's model."""

import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.train.checkpointer import convert_float_dtype, patch_config_dtype
from speculators.train.cli import create_transformer_layer_config

from tests.helpers.real_files.heads import (
    DRAFT_VOCAB,
    TARGET,
    TARGET_REPOSITORY,
    K,
    randomise,
    record_drafts,
    vocabulary,
)
from tests.helpers.real_files.sources import FILES

WINDOW = 2048  # the trainer's default


def build(arch, layers, **options):
    with TemporaryDirectory() as scratch, chdir(scratch):
        shutil.copytree(FILES / TARGET, TARGET_REPOSITORY)
        return Eagle3DraftModel.from_training_args(
            create_transformer_layer_config(TARGET_REPOSITORY, 1, arch, None, WINDOW, []),
            *vocabulary(),
            verifier_name_or_path=TARGET_REPOSITORY,
            draft_vocab_size=DRAFT_VOCAB,
            target_layer_ids=layers,
            ttt_steps=K,
            draft_attn_impl="eager",
            norm_before_residual=True,
            **options,
        )


def export(name, arch, layers, **options):
    head = build(arch, layers, **options)
    randomise(head)
    head.save_pretrained(name, state_dict=convert_float_dtype(head.state_dict(), torch.bfloat16))
    patch_config_dtype(Path(name, "config.json"), torch.bfloat16)
    Path(name, "config.py").unlink()  # A copy of the package's source, which vLLM does not read.

    passes = []
    head.float().lm_head.register_forward_hook(lambda _, inputs, logits: passes.append(logits))

    def logits_after(states, text, drafts):
        # The model feeds pass n the tokens n places further on, so the drafts go after the text.
        tokens = torch.tensor([text[1:] + drafts])
        features = torch.cat([states[layer] for layer in layers], -1)
        features = torch.nn.functional.pad(features, (0, 0, 0, len(drafts)))
        head(features, tokens, torch.zeros_like(tokens), ttt_steps=len(drafts) + 1)
        return passes[-1][0, len(text) - 2]

    record_drafts(name, logits_after, head.d2t)


if __name__ == "__main__":
    # The trainer's defaults, but for the layer ids: its own need a deeper target.
    export("speculators-llama", "llama", [1, 2, 3], norm_before_fc=True, norm_output=True)
    export("speculators-qwen3", "qwen3", [0, 2, 3], fc_norm=True)
    export("speculators-two-layers", "llama", [1, 3])
