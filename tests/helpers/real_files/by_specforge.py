"""An Eagle3 head, written by SpecForge's exporter and run by its model as in its training."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from specforge.export.to_sglang import export_to_sglang
from specforge.modeling.auto import AutoDraftModel, AutoDraftModelConfig

from tests.helpers.models.targets import make_config
from tests.helpers.real_files.heads import DRAFT_VOCAB, TARGET, randomise, record_drafts, vocabulary
from tests.helpers.real_files.sources import SMALL

NAME = "specforge-llama"
LAYERS = [0, 1, 2]  # SpecForge reads their outputs.


def export(scratch):
    config = make_config("llama", **SMALL, num_hidden_layers=1, draft_vocab_size=DRAFT_VOCAB)
    config.architectures = ["LlamaForCausalLMEagle3"]
    config.eagle_config = {"eagle_aux_hidden_state_layer_ids": LAYERS}
    config.save_pretrained(scratch)
    config_file, state_file = str(scratch / "config.json"), str(scratch / "training_state.pt")
    head = AutoDraftModel.from_config(AutoDraftModelConfig.from_file(config_file))
    head.load_embedding(TARGET)
    head.t2d, head.d2t = vocabulary()
    randomise(head)
    torch.save({"strategy": "eagle3", "draft_state_dict": head.state_dict()}, state_file)
    export_to_sglang(state_file, config_file, NAME)
    return head.float()


def logits_after(states, text, drafts):
    hidden = head.project_hidden_states(torch.cat([states[layer + 1] for layer in LAYERS], -1))
    length, cache = len(text) - 1, [[], []]
    mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
    for step in range(len(drafts) + 1):
        embeds = head.embed_input_ids(torch.tensor([(text + drafts)[step + 1 :][:length]]))
        hidden = head.backbone(embeds, hidden, cache, mask, torch.arange(length)[None])
    return head.compute_logits(hidden)[0, -1]


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        head = export(Path(folder))
    record_drafts(NAME, logits_after, head.d2t)
