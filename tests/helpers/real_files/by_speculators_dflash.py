"""Block heads, built and saved as `speculators train` does it, and run by its model."""

import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from speculators.models.dflash import DFlashDraftModel
from speculators.models.dflash2 import DFlash2DraftModel
from speculators.models.dspark import DSparkDraftModel
from speculators.train.checkpointer import convert_float_dtype, patch_config_dtype
from speculators.train.cli import create_transformer_layer_config

from tests.helpers.models.targets import VOCAB
from tests.helpers.real_files.heads import (
    DRAFT_VOCAB,
    TARGET,
    TARGET_REPOSITORY,
    K,
    randomise,
    randomise_dflash2,
    record_drafts,
    vocabulary,
)
from tests.helpers.real_files.sources import FILES

WINDOW = 2048  # the trainer's default
AUX_LAYERS = [1, 3]


def build(kind, full_layers, words, **options):
    with TemporaryDirectory() as scratch, chdir(scratch):
        shutil.copytree(FILES / TARGET, TARGET_REPOSITORY)
        return kind.from_training_args(
            create_transformer_layer_config(
                TARGET_REPOSITORY, 2, "qwen3", None, WINDOW, full_layers
            ),
            *(vocabulary() if words < VOCAB else ()),
            verifier_name_or_path=TARGET_REPOSITORY,
            draft_vocab_size=words,
            target_layer_ids=AUX_LAYERS,
            mask_token_id=VOCAB - 1,
            draft_attn_impl="eager",
            **options,
        )


def export(name, kind, full_layers, words, **options):
    head = build(kind, full_layers, words, **options)
    target_head = head.lm_head.weight.detach().clone()
    (randomise_dflash2 if kind is DFlash2DraftModel else randomise)(head)
    head.lm_head.weight.data = target_head  # The trainer does not train it.
    head.save_pretrained(name, state_dict=convert_float_dtype(head.state_dict(), torch.bfloat16))
    patch_config_dtype(Path(name, "config.json"), torch.bfloat16)
    Path(name, "config.py").unlink()  # A copy of the package's source, which vLLM does not read.
    head.float()

    def logits_after(states, text, drafts):
        # The model puts a block at each token that has a loss, if a whole block follows it.
        tokens = torch.tensor([text + [0] * head.block_size])
        features = torch.cat([states[layer] for layer in AUX_LAYERS], -1)
        features = torch.nn.functional.pad(features, (0, 0, 0, head.block_size + 1))
        anchor = torch.arange(tokens.shape[1])[None] == len(text) - 1
        last_states = features[..., : head.fc.out_features]  # only for the labels
        hidden, logits, *_ = head._backbone_forward(
            features, tokens, anchor, last_states, torch.zeros_like(tokens), max_anchors=1
        )
        row = head.block_size - K + len(drafts)
        previous = torch.tensor([(text + drafts)[-1:]])
        if selector := getattr(head, "candidate_selector", None):
            ids, scores = selector.select(logits[0, row], hidden[0, row], previous[0, 0])
            return torch.full((VOCAB,), -torch.inf).scatter(0, ids, scores)
        if markov := getattr(head, "markov_head", None):
            logits = logits + markov.block_bias(prev_token_ids=previous, hidden_states=hidden)
        return logits[0, row]

    record_drafts(name, logits_after, head.d2t)


if __name__ == "__main__":
    # By default every layer has a window and is causal. A full layer sees the whole block.
    export("speculators-dflash", DFlashDraftModel, [1], VOCAB, block_size=K + 1)
    export("speculators-dspark", DSparkDraftModel, [], DRAFT_VOCAB, block_size=K, markov_rank=16)
    export("speculators-dflash2", DFlash2DraftModel, [1], VOCAB, block_size=K + 1, selector_rank=8)
