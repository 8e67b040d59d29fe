"""LoRA adapters as PEFT writes them, each with PEFT's model as its reference."""

import copy
from itertools import count
from typing import NamedTuple

import peft
import torch
from vllm.inputs import TokensPrompt
from vllm.lora.request import LoRARequest

from tests.helpers.models.zoo import Checkpoint

_ids = count(1)


class Adapted(NamedTuple):
    request: LoRARequest | None
    checkpoint: Checkpoint


def linear_layers(module):
    """Of the text model, without its output layer and routers."""
    skipped = "lm_head", "vis", "projector", "mlp.gate.", "router"
    return [
        name
        for name, layer in module.named_modules()
        if isinstance(layer, torch.nn.Linear) and not any(x in f"{name}." for x in skipped)
    ]


@torch.no_grad()
def adapt(zoo, target, seed, rank=8, module=None, **settings):
    """It changes the text."""
    module = copy.deepcopy(module or target.module)
    settings = dict(target_modules=linear_layers(module), lora_alpha=2 * rank) | settings
    model = peft.get_peft_model(module, peft.LoraConfig(r=rank, **settings)).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if ".lora_" in name:
            noise = torch.randn(weight.shape, generator=generator) * weight.shape[-1] ** -0.5
            weight.copy_((noise * 0.4).bfloat16())
    folder, number = str(zoo.folder()), next(_ids)
    model.save_pretrained(folder)
    return Adapted(LoRARequest(f"adapter-{number}", number, folder), Checkpoint(folder, model))


def run_adapted(llm, prompts, adapted, params):
    inputs = [TokensPrompt(prompt_token_ids=prompt) for prompt in prompts]
    requests = [each.request for each in adapted]
    return llm.generate(inputs, params, lora_request=requests, use_tqdm=False)
