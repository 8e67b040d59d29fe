"""Logprobs: the scores of the drawn token, of the best tokens, and of named ones."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import ModelConfig
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS, SamplingParams

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.ops.sampling import summarise
from vllm_npu_spec.state.rows import Request


class Scores(NamedTuple):
    ids: Tensor  # [N, 1 + n] int32: the chosen token, then the best n or the named ones
    values: Tensor  # [N, 1 + n] float32
    ranks: Tensor  # [N] int32: of the chosen token, from 1


class Logprobs:
    def __init__(self, device: Device, num_rows: int, config: ModelConfig) -> None:
        self.device, self.vocab = device, config.get_vocab_size()
        self.processed = config.logprobs_mode.startswith("processed")
        self._as_logits = config.logprobs_mode.endswith("logits")
        # A graph has one width, so it always finds as many as any request may ask for.
        self._num_best = self.width(config.max_logprobs)
        width = max(self._num_best, MAX_LOGPROB_TOKEN_IDS)
        self.named = device.zeros((num_rows, width), torch.int64)  # a token plus 1, or 0
        self.asking = device.zeros((num_rows,), torch.bool)

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return params.num_logprobs is not None

    def width(self, asked: int) -> int:
        return self.vocab if asked < 0 else min(asked, self.vocab)

    def admit(self, request: Request) -> None:
        self.asking[request.row].fill_(self.applies(request.sampling_params))
        row = self.named[request.row].zero_()
        if ids := request.sampling_params.logprob_token_ids:
            self.device.copy_in(row[: len(ids)], np.array(ids) + 1)

    def _score(self, logits: Tensor, ids: Tensor, totals: Tensor, ranks: Tensor) -> Scores:
        values = logits.gather(1, ids).float()
        return Scores(ids.int(), values if self._as_logits else values - totals[:, None], ranks)

    def of_draws(self, logits: Tensor, tokens: Tensor, rows: Tensor) -> Scores:
        asking, named = self.asking[rows], self.named[rows]
        totals, best, ranks = self.device.kernels.summarise(logits, tokens, asking, self._num_best)
        best = torch.cat([best, named[:, self._num_best :]], 1)
        ids = torch.cat([tokens[:, None], torch.where(named > 0, named - 1, best)], 1)
        return self._score(logits, ids, totals, ranks)

    def of_prompt(self, logits: Tensor, tokens: Tensor, asked: int) -> Scores:
        totals, best, ranks = summarise(logits, tokens, self.width(asked))
        return self._score(logits, torch.cat([tokens[:, None], best], 1), totals, ranks)
