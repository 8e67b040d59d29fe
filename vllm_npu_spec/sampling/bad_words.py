"""Bad words: ban a word's last token wherever the output ends in the rest of it."""

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.sampling_params import SamplingParams

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.sampling.draws import Draws
from vllm_npu_spec.state.rows import Request


class BadWords:
    """A row lists its words' leading tokens end to end. Unused entries go to a spare word."""

    def __init__(self, device: Device, num_rows: int, vocab: int) -> None:
        self.device, self.vocab = device, vocab
        words, tokens = envs.VLLM_MAX_NUM_BAD_WORDS + 1, envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS
        # [R, 3, tokens]: a leading token, its distance from the word's end, and its word.
        self.leading = device.zeros((num_rows, 3, tokens), torch.int32)
        self.last = device.zeros((num_rows, words), torch.int32)  # a word's last token, plus 1
        self.prompt_len = device.zeros((num_rows,), torch.int64)

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return bool(params.bad_words_token_ids)

    def admit(self, request: Request) -> None:
        if not self.applies(request.params):
            self.last[request.row].zero_()
            return
        leading, last = np.zeros(self.leading.shape[1:], int), np.zeros(self.last.shape[1], int)
        used = 0
        for index, (*rest, final) in enumerate(request.params.bad_words_token_ids, 1):
            if final >= self.vocab:  # The tokenizer has it, but the model cannot give it.
                continue
            last[index] = final + 1
            leading[:, used : used + len(rest)] = rest, range(len(rest), 0, -1), [index] * len(rest)
            used += len(rest)
        self.device.copy_in(self.leading[request.row], leading)
        self.device.copy_in(self.last[request.row], last)
        self.prompt_len[request.row].fill_(request.prompt_len)

    def apply(self, logits: Tensor, draws: Draws) -> Tensor:
        token, distance, word = self.leading[draws.rows].long().unbind(1)
        last = self.last[draws.rows].long()
        output_len = draws.positions - self.prompt_len[draws.rows]
        differs = (draws.previous(distance) != token) | (distance > output_len[:, None])
        misses = logits.new_zeros(last.shape).scatter_add_(1, word, differs.float())
        bans = torch.zeros_like(misses).masked_fill_((misses == 0) & (last > 0), -torch.inf)
        return logits.scatter_add(1, (last - 1).clamp(min=0), bans)
