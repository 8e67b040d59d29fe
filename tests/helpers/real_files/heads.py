"""What the scripts for heads share: the target, its states, and a record of the tool's drafts."""

import torch
from transformers import AutoModelForCausalLM

from tests.helpers.models.targets import EOS, VOCAB
from tests.helpers.real_files.sources import TEXT, record

TARGET = "transformers-llama"
# vLLM lets a head name only a target on the hub. Tests find this one in an offline cache.
TARGET_REPOSITORY = "example/tiny-llama"
K = 3
DRAFT_VOCAB = 100
# Tests allow each request one token, so that its text is the same in any precision.
REQUESTS = [(TEXT[:2], 7), (TEXT[2:11], 99), (TEXT[11:34], 200)]
NEW_TOKENS = 6
MASK = VOCAB - 1
BLOCK_LAYERS = [0, 2]  # whose outputs a block head reads


def vocabulary():
    """The draft's words, as `t2d` and `d2t`."""
    words = torch.randperm(EOS, generator=torch.Generator().manual_seed(0))[:DRAFT_VOCAB].sort()[0]
    return torch.isin(torch.arange(VOCAB), words), words - torch.arange(DRAFT_VOCAB)


@torch.no_grad()
def randomise(head):
    """In place of training. The values are exact in bfloat16."""
    torch.manual_seed(0)
    for name, weight in head.named_parameters():
        noise = torch.randn(weight.shape)
        if "embed" in name or "verifier" in name:
            continue
        if weight.dim() > 1:
            values = noise * weight.shape[1] ** -0.5 * (3 if "lm_head" in name else 1)
        else:
            values = 0.3 * noise + ("bias" not in name)
        weight.copy_(values.bfloat16())


@torch.no_grad()
def randomise_dflash2(head):
    """With a selector that decides many drafts, and convolutions that keep a row's size."""
    randomise(head)
    for name, weight in head.named_parameters():
        weight *= 4 if "predecessor" in name else 0.5 if "_conv." in name else 1


def load_target():
    return AutoModelForCausalLM.from_pretrained(TARGET).float()


def block_inputs(states, text):
    """For a DSpark head: the target's states, the block's tokens, and the positions of both."""
    features = torch.cat([states[layer + 1] for layer in BLOCK_LAYERS], -1)
    block = torch.tensor([text[-1:] + [MASK] * (K - 1)])
    return features, block, torch.arange(len(text) - 1 + K)[None]


@torch.no_grad()
def record_drafts(name, logits_after, d2t=None):
    """`logits_after(states, text, drafts)` gives the tool's logits for the next draft.

    For each draft, this records the best tokens and how far each is below the first.
    """
    target, requests = load_target(), []
    for prompt, token in REQUESTS:
        steps = []
        for count in range(1, NEW_TOKENS + 1):
            text, drafts, choices = prompt + [token] * count, [], []
            states = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
            for _ in range(K):
                logits, ids = logits_after(states, text, drafts).topk(5)
                ids = (ids if d2t is None else ids + d2t[ids]).tolist()
                gaps = [round(gap, 4) for gap in (logits[0] - logits).tolist()]
                choices.append(list(zip(ids, gaps, strict=True)))
                drafts.append(ids[0])
            steps.append(choices)
        requests.append({"prompt": prompt, "token": token, "steps": steps})
    record(name, requests=requests)
