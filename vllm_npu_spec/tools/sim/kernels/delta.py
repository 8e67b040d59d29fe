"""The gated delta rule, token by token."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_npu_spec.tools.sim.errors import LimitError, require
from vllm_npu_spec.tools.sim.kernels.registry import kernel, require_contiguous
from vllm_npu_spec.tools.sim.state import STATE

MOST_TOKENS, MOST_HEADS, MOST_SIZE = 8, 256, 512


def _check(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    beta: Tensor,
    g: Tensor | None,
    lens: Tensor,
    scale: float,
) -> None:
    given = all(x is not None for x in (state, beta, lens, scale))
    require(given, "needs a state, beta, actual_seq_lengths and scale")
    dtypes = {x.dtype for x in (query, key, value, state, beta)}
    require(dtypes in ({torch.bfloat16}, {torch.float32}), "inputs and state must be bfloat16")
    require(query.dim() == value.dim() == 3 and query.shape == key.shape, "needs [T, N, D] inputs")
    (tokens, key_heads, key_size), (_, heads, size) = key.shape, value.shape
    require(len(value) == tokens > 0, "query, key and value must have the same tokens")
    require(
        heads <= MOST_HEADS and heads % key_heads == 0, f"Nv: up to {MOST_HEADS}, Nk divides it"
    )
    require(max(key_size, size) <= MOST_SIZE, f"Dk and Dv must be at most {MOST_SIZE}")
    require(state.shape[1:] == (heads, size, key_size), "a state must be [Nv, Dv, Dk]")
    require(beta.shape == (tokens, heads), "beta must be [T, Nv]")
    require(g is None or (g.dtype, g.shape) == (torch.float32, beta.shape), "g: float32 [T, Nv]")
    require((lens.dtype, lens.dim()) == (torch.int32, 1), "actual_seq_lengths must be int32 [B]")


def _requests(lens: Tensor, tokens: int) -> list[list[int]]:
    sizes = lens.tolist()
    require(
        min(sizes) >= 1 and sum(sizes) == tokens, "the lengths must be positive and add up to T"
    )
    return [part.tolist() for part in torch.arange(tokens).split(sizes)]


def _stepper(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    g: Tensor | None,
    scale: float,
    output: Tensor,
) -> Callable:
    """A function that takes a state [Nv, Dv, Dk] past one token, and fills in its output."""
    group = value.shape[1] // key.shape[1]
    query, key = (x.float().repeat_interleave(group, 1)[..., None] for x in (query, key))
    value, beta = value.float()[..., None], beta.float()[..., None, None]
    alpha = torch.ones_like(beta) if g is None else g.exp()[..., None, None]

    def step(state: Tensor, t: int) -> Tensor:
        state = state * alpha[t]
        state = torch.baddbmm(state, beta[t] * (value[t] - state @ key[t]), key[t].mT)
        output[t] = (state @ query[t])[..., 0] * scale
        return state

    return step


@kernel("npu_recurrent_gated_delta_rule")
def recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    beta: Tensor,
    scale: float,
    actual_seq_lengths: Tensor,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None,
    g: Tensor | None,
) -> Tensor:
    """Which places it reads and writes is from the kernel's source, as the page leaves it open.

    Of several writes to one place the last stands here. On a card, any may.
    """
    lens, places, accepted = actual_seq_lengths, ssm_state_indices, num_accepted_tokens
    _check(query, key, value, state, beta, g, lens, scale)
    require_contiguous(state=state)
    require(len(state) >= len(value), "the state must have at least T places")
    fits = places is not None and (places.dtype, places.shape) == (torch.int32, value.shape[:1])
    require(fits, "ssm_state_indices must be int32 [T]")
    fits = accepted is None or (accepted.dtype, accepted.shape) == (torch.int32, lens.shape)
    require(fits, "num_accepted_tokens must be int32 [B]")
    require(len(value) <= MOST_TOKENS * len(lens), f"a request has at most {MOST_TOKENS} tokens")
    output = value.new_zeros(value.shape)
    if STATE.capture or value.is_meta:
        return output
    ids, step = places.tolist(), _stepper(query, key, value, beta, g, scale, output)
    require(min(ids) >= 0 and max(ids) < len(state), "a state index is out of range")
    counts = [1] * len(lens) if accepted is None else accepted.tolist()
    for tokens, count in zip(_requests(lens, len(value)), counts, strict=True):
        require(len(tokens) <= MOST_TOKENS, f"a request has at most {MOST_TOKENS} tokens")
        require(1 <= count <= len(tokens), "num_accepted_tokens must be from 1 to the length")
        current = state[ids[tokens[count - 1]]].float()
        for t in tokens:
            state[ids[t]] = current = step(current, t)
    return output


@kernel("npu_recurrent_gated_delta_rule_functional", parameters_of=recurrent_gated_delta_rule)
def recurrent_on_a_copy(state: Tensor, **arguments: Any) -> tuple[Tensor, Tensor]:
    state = state.clone()
    return recurrent_gated_delta_rule(state=state, **arguments), state


@kernel("npu_chunk_gated_delta_rule")
def chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    actual_seq_lengths: Tensor,
    scale: float,
    g: Tensor | None,
) -> None:
    raise LimitError("CANN 9.1's source does not show it for Atlas A2 or A3; use plain operators")
