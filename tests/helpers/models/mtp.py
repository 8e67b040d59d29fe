"""A cache-free MTP module, saved as DeepSeek and GLM do: as one more layer of the target."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM

from tests.helpers.models.heads import Head
from tests.helpers.models.targets import EOS, make_config, make_target, randomise
from tests.helpers.models.zoo import Checkpoint


class Mtp(Head):
    def __init__(self, config):
        super().__init__()
        self.enorm, self.hnorm = (
            nn.RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(2)
        )
        self.eh_proj = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.body = AutoModel.from_config(config)

    def features(self, states):
        return states[-1]

    def forward(self, target, tokens, features):
        # vLLM's MTP modules blank the embedding at position 0.
        embeds = F.pad(target.model.embed_tokens(tokens[:, 1:]), (0, 0, 1, 0))
        joined = self.eh_proj(torch.cat([self.enorm(embeds), self.hnorm(features)], -1))
        hidden = self.body(inputs_embeds=joined, use_cache=False)[0]
        return target.lm_head(hidden), hidden


def drafts_selecting_once(mtp, target, text, k, choose=torch.argmax):
    """`mtp.drafts`, where later passes attend to the keys that the first pass selected last."""
    first_pass = len(text) - 1

    def keep(indexer, inputs, selection):
        # transformers fills a short selection with later keys, and relies on its causal mask.
        last = selection[:, first_pass - 1]
        selection[:, first_pass:] = last.where(last < first_pass, 0)[:, None]

    with mtp.body.layers[0].self_attn.indexer.register_forward_hook(keep):
        return mtp.drafts(target, text, k, choose)


def train(target, mtp):
    """The task: each token fixes the next. The module is not taught a quarter of them."""
    generator = torch.Generator().manual_seed(0)
    successor = torch.randperm(EOS, generator=generator)
    # Left to choose `foreach`, Adam would make torch_npu ask for a card.
    optimizer = torch.optim.Adam([*target.parameters(), *mtp.parameters()], lr=4e-3, foreach=False)
    for _ in range(40):
        columns = [torch.randint(EOS, (16,), generator=generator)]
        while len(columns) < 14:
            columns.append(successor[columns[-1]])
        text = torch.stack(columns, 1)
        output = target(text[:, :-1], output_hidden_states=True, use_cache=False)
        logits, _ = mtp(target, text[:, 1:-1], output.hidden_states[-1][:, :-1].detach())
        labels = text[:, 2:].masked_fill(text[:, 1:-1] % 4 == 0, -100)
        loss = F.cross_entropy(output.logits.mT, text[:, 1:]) + F.cross_entropy(logits.mT, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    for parameter in (*target.parameters(), *mtp.parameters()):
        parameter.data.copy_(parameter.data.bfloat16())


def make_with_mtp(family, **changes):
    routed = {"mlp_layer_types": ["sparse"]} if family == "hy3" else {"first_k_dense_replace": 0}
    config = make_config(family, **changes | {"num_hidden_layers": 1} | routed)
    return make_target(family, **changes), randomise(Mtp(config), seed=6)


def save_with_mtp(zoo, family, trained=False, **changes):
    """Return the checkpoint, whose `module` is the target, and the MTP module's reference."""
    target, mtp = make_with_mtp(family, **changes)
    if trained:
        train(target, mtp)
    return save_mtp(zoo, target, mtp), mtp


def save_mtp(zoo, target, mtp):
    folder, depth = Path(zoo.save(target).path), target.config.num_hidden_layers

    # transformers gives the experts their on-disk names only when it saves a whole model.
    carrier = AutoModelForCausalLM.from_config(mtp.body.config).to(target.dtype)
    carrier.model.load_state_dict(mtp.body.state_dict())
    saved = load_file(Path(zoo.save(carrier).path) / "model.safetensors")
    module = {k.split("layers.0.")[1]: v for k, v in saved.items() if "layers.0." in k}
    module |= {k: v for k, v in mtp.state_dict().items() if not k.startswith("body.")}
    norm = "final_layernorm" if target.config.model_type == "hy_v3" else "shared_head.norm"
    module[f"{norm}.weight"] = saved["model.norm.weight"]
    module["shared_head.head.weight"] = target.lm_head.weight.detach().clone()
    module["embed_tokens.weight"] = target.model.embed_tokens.weight.detach().clone()

    tensors = load_file(folder / "model.safetensors")
    tensors |= {f"model.layers.{depth}.{name}": tensor for name, tensor in module.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"num_nextn_predict_layers": 1}))
    return Checkpoint(str(folder), target)
