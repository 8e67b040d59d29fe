"""A DSpark head that DeepSpec built from a Qwen3.5 config, and ran with its own model.

The head inherits all of that config. Its sizes are the tiny Llama's, whose states it reads.
"""

import torch
from deepspec.modeling.dspark.qwen3.config import build_draft_config
from deepspec.modeling.dspark.qwen3.modeling import Qwen3DSparkModel
from deepspec.utils.config import ConfigNode
from transformers import Qwen3_5TextConfig

from tests.helpers.models.targets import VOCAB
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

NAME = "deepspec-qwen3_5"
ROPE = {
    "rope_type": "default",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.25,
    "mrope_section": [3, 3, 2],
    "mrope_interleaved": True,
}
RECIPE = {
    "num_draft_layers": 2,
    "target_layer_ids": BLOCK_LAYERS,
    "block_size": K,
    "mask_token_id": MASK,
    "num_anchors": 1,
    "markov_rank": 16,
    "markov_head_type": "vanilla",
    "confidence_head_alpha": 1.0,
    "confidence_head_with_markov": True,
}


def export():
    source = Qwen3_5TextConfig(**SMALL, vocab_size=VOCAB, num_hidden_layers=4, rope_parameters=ROPE)
    config = build_draft_config(source, ConfigNode(RECIPE))
    config._attn_implementation = "eager"
    head, target = Qwen3DSparkModel(config), load_target()
    randomise(head)
    head.initialize_embeddings_and_head(
        embed_tokens=target.get_input_embeddings(), lm_head=target.lm_head
    )
    weights = {name: tensor.bfloat16() for name, tensor in head.state_dict().items()}
    head.save_pretrained(NAME, state_dict=weights)
    return head.eval()


def logits_after(states, text, drafts):
    features, block, positions = block_inputs(states, text)
    hidden = head._forward_backbone(
        position_ids=positions,
        noise_embedding=head.embed_tokens(block),
        target_hidden_states=features,
    )[:, len(drafts)]
    previous = torch.tensor((text + drafts)[-1:])
    logits = head.compute_logits(hidden)
    return head.markov_head.apply_step_logits(logits, token_ids=previous, hidden_states=hidden)[0]


if __name__ == "__main__":
    head = export()
    record_drafts(NAME, logits_after)
