"""A DSpark head, written by SpecForge's exporter and read from the anchor as in its training."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from specforge.export.to_hf import export_to_hf
from specforge.modeling.auto import AutoDraftModel, AutoDraftModelConfig

from tests.helpers.models.targets import make_config
from tests.helpers.real_files.heads import (
    BLOCK_LAYERS,
    MASK,
    K,
    block_inputs,
    load_target,
    randomise,
    record_drafts,
)
from tests.helpers.real_files.sources import SMALL

NAME = "specforge-dspark"
# The keys of the project's own DSpark configs.
SETTINGS = {
    "attention_mode": "gqa",
    "confidence_head_alpha": 1.0,
    "confidence_head_with_markov": True,
    "enable_confidence_head": True,
    "markov_head_type": "vanilla",
    "markov_rank": 16,
    "mask_token_id": MASK,
    "projector_type": "dspark",
    "target_layer_ids": BLOCK_LAYERS,
}


def export(scratch):
    config = make_config("qwen3", **SMALL, num_hidden_layers=2, tie_word_embeddings=False)
    config.update({"block_size": K, "num_target_layers": 4, "dflash_config": SETTINGS})
    config.architectures = ["DSparkDraftModel"]
    config.auto_map = {"AutoModel": "dspark.DSparkDraftModel"}
    config.save_pretrained(scratch)
    config_file, state_file = str(scratch / "config.json"), str(scratch / "training_state.pt")
    head = AutoDraftModel.from_config(AutoDraftModelConfig.from_file(config_file))
    randomise(head)
    torch.save({"strategy": "dspark", "draft_state_dict": head.state_dict()}, state_file)
    export_to_hf(state_file, config_file, NAME)
    return head.float()


def logits_after(states, text, drafts):
    features, block, positions = block_inputs(states, text)
    embeds = target.get_input_embeddings()(block)
    hidden = head(positions, noise_embedding=embeds, target_hidden=features)[:, len(drafts)]
    previous = torch.tensor((text + drafts)[-1:])
    logits = target.lm_head(hidden)
    return head.apply_logits_head(logits, prev_token_ids=previous, hidden_states=hidden)[0]


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        head, target = export(Path(folder)), load_target()
    record_drafts(NAME, logits_after)
