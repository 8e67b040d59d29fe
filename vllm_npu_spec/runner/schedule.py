"""What the scheduler has decided for one step. `adapter/schedule.py` reads it from vLLM."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from vllm_npu_spec.cache.block_tables import NewBlocks


class NewRequest(NamedTuple):
    """Also a request that comes back after a preemption, with its output so far in `prefill`."""

    sampling_params: SamplingParams
    prefill: list[int]
    prompt_len: int
    adapter: LoRARequest | None
    pictures: list[Any]  # vLLM's features


class EncoderWork(NamedTuple):
    inputs: dict[str, list[int]]  # by request: which of its pictures to encode
    updates: dict[str, Any]  # by request: their pixels, where they come late
    freed: list[str]


class GrammarMasks(NamedTuple):
    requests: list[str]
    bitmask: np.ndarray | None  # k + 1 rows for each of them


@dataclass(frozen=True)
class Schedule:
    """Each mapping is by the request's id."""

    ended: list[str]  # finished or preempted, so their rows are free
    new: dict[str, NewRequest]
    computed_bounds: dict[str, int]  # tokens in the cache, with unread drafts counted as accepted
    new_blocks: dict[str, NewBlocks]
    num_tokens: dict[str, int]  # to compute in this step
    drafts: dict[str, list[int]]  # to verify, with -1 for each that the scheduler has not seen
    encoder: EncoderWork
    k: int  # the most drafts to verify, and to make
    needs_drafts: bool  # False if nobody will read the drafts that this step makes
