"""Bad words: ban a word's last token wherever the output ends in the rest of it."""

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.sampling_params import SamplingParams

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.ops import flat
from vllm_npu_spec.sampling.draws import Draws
from vllm_npu_spec.state.rows import Request


class BadWords:
    """A row lists its words' leading tokens end to end, after one entry that is not used."""

    def __init__(self, device: Device, num_rows: int, vocab: int) -> None:
        self.device, self.vocab = device, vocab
        words, tokens = envs.VLLM_MAX_NUM_BAD_WORDS, envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS + 1
        # [R, 2, tokens]: a leading token, and its distance from the word's end.
        self.leading = device.zeros((num_rows, 2, tokens), torch.int32)
        # [R, 3, words]: a word's last token plus 1, the entry before its first, and its last entry.
        self.words = device.zeros((num_rows, 3, words), torch.int32)
        self.prompt_len = device.zeros((num_rows,), torch.int64)

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return bool(params.bad_words_token_ids)

    def admit(self, request: Request) -> None:
        if not self.applies(request.sampling_params):
            self.words[request.row].zero_()
            return
        leading, words = np.zeros(self.leading.shape[1:], int), np.zeros(self.words.shape[1:], int)
        used = 0
        for index, (*rest, final) in enumerate(request.sampling_params.bad_words_token_ids):
            if final >= self.vocab:  # The tokenizer has it, but the model cannot give it.
                continue
            words[:, index] = final + 1, used, used + len(rest)
            leading[:, used + 1 : used + 1 + len(rest)] = rest, range(len(rest), 0, -1)
            used += len(rest)
        self.device.copy_in(self.leading[request.row], leading)
        self.device.copy_in(self.words[request.row], words)
        self.prompt_len[request.row].fill_(request.prompt_len)

    def apply(self, logits: Tensor, draws: Draws) -> Tensor:
        token, distance = self.leading[draws.rows].long().unbind(1)
        last, before, end = self.words[draws.rows].long().unbind(1)
        output_len = draws.positions - self.prompt_len[draws.rows]
        differs = (draws.previous(distance) != token) | (distance > output_len[:, None])
        misses = differs.float().cumsum(1)
        banned = (misses.gather(1, end) == misses.gather(1, before)) & (last > 0)
        bans = logits.new_zeros(last.shape).masked_fill_(banned, -torch.inf)
        flat.add(logits, draws.index, (last - 1).clamp(min=0), bans)
        return logits
