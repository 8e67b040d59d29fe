"""Temperature, min-p, top-k and top-p, and the seeded draw itself."""

import random

import numpy as np
import torch
from torch import Tensor
from vllm.sampling_params import SamplingParams

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.ops import noise, sampling
from vllm_npu_spec.ops.sampling import DrawParams
from vllm_npu_spec.sampling.draws import Draws
from vllm_npu_spec.sampling.variant import Variant
from vllm_npu_spec.state.rows import Request

SHORTLIST = 128  # It serves a top-k of up to half that, which leaves room for ties with the last.


class Choice:
    def __init__(self, device: Device, num_rows: int, vocab: int, engine_seed: str) -> None:
        self.device, self.vocab = device, vocab
        # Every tensor-parallel rank admits the same requests, and so draws the same seeds.
        self._unseeded = random.Random(engine_seed)
        self._seed_words = device.zeros((num_rows, 2), torch.int64)
        # [R, 4]: the fields of `DrawParams`. The padding row keeps these neutral ones.
        neutral = np.array([0, 0, vocab, 1], np.float32)
        self._settings = device.upload(np.tile(neutral, (num_rows, 1)))

    def needs(self, params: SamplingParams) -> Variant:
        if not params.temperature:
            return Variant.GREEDY
        if 0 < params.top_k <= SHORTLIST // 2:
            return Variant.SHORTLIST
        if 0 < params.top_k < self.vocab or params.top_p < 1:
            return Variant.SORT
        return Variant.SHORTLIST if params.min_p else Variant.RANDOM

    def admit(self, request: Request) -> None:
        params = request.sampling_params
        seed = self._unseeded.getrandbits(63) if params.seed is None else params.seed
        self.device.copy_in(self._seed_words[request.row], np.array(noise.seed_words(seed)))
        top_k = params.top_k if 0 < params.top_k < self.vocab else self.vocab
        settings = np.array([params.temperature, params.min_p, top_k, params.top_p], np.float32)
        self.device.copy_in(self._settings[request.row], settings)

    def settings(self, rows: Tensor) -> DrawParams:
        return DrawParams(*self._settings.index_select(0, rows).unbind(1))

    def keys(self, rows: Tensor, positions: Tensor) -> Tensor:
        return noise.keys(self._seed_words.index_select(0, rows), positions)

    def draw(self, logits: Tensor, draws: Draws, variant: Variant) -> tuple[Tensor, Tensor | None]:
        """Return the tokens [N] and, if there are cut-offs, the lowest logit [N] that stayed."""
        if Variant.RANDOM not in variant:
            return logits.argmax(-1), None
        kernels, settings, cutoffs = self.device.kernels, self.settings(draws.rows), None
        if Variant.SHORTLIST in variant:
            cutoffs = kernels.cutoffs(
                logits, settings, None if Variant.SORT in variant else SHORTLIST
            )
        keys = self.keys(draws.rows, draws.positions)
        return kernels.draw(logits, settings, cutoffs, keys), cutoffs

    def draw_draft(
        self, rows: Tensor, variant: Variant, ranked: Tensor, ids: Tensor, positions: Tensor
    ) -> Tensor:
        """A drafter's draws among its best tokens, with the noise that the target will get."""
        if len(ranked) > len(rows):  # A block drafter draws all of a row's drafts at once.
            rows = rows[:, None].expand(-1, len(ranked) // len(rows)).flatten()
        settings, keys = self.settings(rows), self.keys(rows, positions)
        return sampling.draw_among(ranked, ids, settings, Variant.SHORTLIST in variant, keys)
