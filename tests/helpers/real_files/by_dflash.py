"""A DFlash2 head, saved and run by its authors' class."""

import torch
from dflash import DFlash2DraftModel, extract_context_feature

from tests.helpers.models.targets import VOCAB, make_config
from tests.helpers.real_files.heads import (
    BLOCK_LAYERS,
    MASK,
    K,
    load_target,
    randomise_dflash2,
    record_drafts,
)
from tests.helpers.real_files.sources import SMALL

NAME = "dflash-2"
# The keys of the published heads, and the three scales that the class also reads.
SETTINGS = {
    "block_size": 8,
    "conv_group_size": 16,
    "conv_kernel_size": 2,
    "mask_token_id": MASK,
    "selector_rank": 8,
    "selector_top_k": 16,
    "target_layer_ids": BLOCK_LAYERS,
    "input_embedding_scale": 2.0,
    "output_multiplier": 0.5,
    "final_logit_softcapping": 4.0,
}
WINDOWS = dict(layer_types=["sliding_attention"] * 2, use_sliding_window=True, sliding_window=12)


def export():
    config = make_config("qwen3", **SMALL, **WINDOWS, num_hidden_layers=2)
    config.update({"is_causal": False, "num_target_layers": 4, "dflash_config": SETTINGS})
    head = DFlash2DraftModel(config)
    randomise_dflash2(head)
    head.bfloat16().save_pretrained(NAME)
    head, built = DFlash2DraftModel(config).eval(), head
    head.load_state_dict(built.state_dict())  # The cast has also rounded the rope's frequencies.
    return head


def logits_after(states, text, drafts):
    block = torch.tensor([text[-1:] + [MASK] * K])
    hidden = head(
        torch.arange(len(text) + K)[None],
        noise_embedding=target.get_input_embeddings()(block) * SETTINGS["input_embedding_scale"],
        target_hidden=extract_context_feature(states, head.target_layer_ids),
    )[:, 1:]
    greedy, *_ = head.propose(hidden, block[:, 0], target.lm_head, temperature=0)

    # The class gives its scores only as the probabilities of a sampled draft.
    at, previous = len(drafts), torch.tensor((text + drafts)[-1:])
    _, ids, probabilities = head.propose(hidden[:, at, None], previous, target.lm_head, 1)
    logits = torch.full((VOCAB,), -torch.inf).scatter(0, ids[0, 0], probabilities[0, 0].log())
    assert greedy[0, : at + 1].tolist() == [*drafts, logits.argmax()]
    return logits


if __name__ == "__main__":
    head, target = export(), load_target()
    record_drafts(NAME, logits_after)
