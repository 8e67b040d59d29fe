"""Temperature, min-p, top-k and top-p, and the seeded draw itself."""

import random

import numpy as np
import torch
from torch import Tensor

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.sampling import noise
from vllm_npu_spec.sampling.draws import Draws
from vllm_npu_spec.state.rows import Request


class Choice:
    def __init__(self, device: Device, num_rows: int, vocab: int, engine_seed: str) -> None:
        self.device, self.vocab = device, vocab
        # Every tensor-parallel rank admits the same requests, and so draws the same seeds.
        self._unseeded = random.Random(engine_seed)
        self.seeds = device.zeros((num_rows,), torch.int64)
        # [R, 4]: temperature, min-p, top-k and top-p. The padding row keeps these neutral ones.
        neutral = np.array([0, 0, vocab, 1], np.float32)
        self.settings = device.upload(np.tile(neutral, (num_rows, 1)))
        self._token_bits = noise.mix(torch.arange(vocab)).to(device.torch_device)

    def admit(self, request: Request) -> None:
        params = request.params
        seed = self._unseeded.getrandbits(63) if params.seed is None else params.seed
        self.seeds[request.row].fill_((seed + 2**63) % 2**64 - 2**63)
        top_k = params.top_k if 0 < params.top_k < self.vocab else self.vocab
        settings = np.array([params.temperature, params.min_p, top_k, params.top_p], np.float32)
        self.device.copy_in(self.settings[request.row], settings)

    def keys(self, draws: Draws) -> Tensor:
        return noise.keys(self.seeds[draws.rows], draws.positions)

    def draw(self, logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """Return the tokens [N] and the logits that they were drawn from."""
        temperature, min_p, top_k, top_p = self.settings[draws.rows].unbind(1)
        greedy = (temperature == 0)[:, None]
        logits = logits / temperature[:, None].masked_fill(greedy, 1)
        floor = logits.amax(-1, keepdim=True) + min_p[:, None].log()
        logits = logits.masked_fill(logits < floor, -torch.inf)
        logits = self.device.kernels.top_k_top_p(logits, top_k.int(), top_p.contiguous())
        gumbel = noise.gumbel(self.keys(draws)[:, None] ^ self._token_bits)
        return (logits + gumbel.masked_fill(greedy, 0)).argmax(-1), logits
