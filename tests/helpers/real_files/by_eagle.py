"""An original EAGLE head: the package's model, in the two files that the package loads."""

from pathlib import Path

import torch
from eagle.model.cnets import Model
from eagle.model.configs import EConfig

from tests.helpers.models.targets import VOCAB
from tests.helpers.real_files.heads import TARGET, load_target, randomise, record_drafts

NAME = "eagle-llama"


def logits_after(states, text, drafts):
    features = states[-1]
    for step in range(len(drafts) + 1):
        hidden = head(features, torch.tensor([text[1:] + drafts[:step]]))
        features = torch.cat([features, hidden[:, -1:]], 1)
    return target.lm_head(hidden[0, -1])


if __name__ == "__main__":
    config = EConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=VOCAB,
        hidden_size=64,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    target, head = load_target(), Model(config, load_emb=True, path=TARGET).eval()
    randomise(head)
    config.save_pretrained(NAME)
    torch.save(head.bfloat16().state_dict(), Path(NAME, "pytorch_model.bin"))
    head.float()
    record_drafts(NAME, logits_after)
