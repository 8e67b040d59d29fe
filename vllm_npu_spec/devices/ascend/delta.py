"""Decodes of the gated delta rule on torch_npu's operator, for a state in bfloat16.

A float32 state takes the plain rule, and so do all prompts: CANN 9.1's source shows no operator
for them on Atlas A2 and A3.

The operator works in place. Each token names a place: the operator starts from the place of
token `num_accepted_tokens`, and writes the state after each token to that token's place. Here one
token of a request names its state and all others the scratch place, so a request needs one state
however many drafts it has.
"""

from functools import cached_property

import torch
import torch_npu
from torch import Tensor

from vllm_npu_spec.ops.delta import DeltaInputs, DeltaRule
from vllm_npu_spec.ops.span import Layout

# Beyond these limits of the operator, the plain rule runs.
MAX_RECURRENT_TOKENS = 8
MAX_HEADS, MAX_HEAD_SIZE = 64, 128


class AscendDeltaRule(DeltaRule):
    def __init__(self, layout: Layout, num_decodes: int, places: Tensor, scratch: int) -> None:
        super().__init__(layout, num_decodes, places, scratch)
        self._verified: list[tuple[Tensor, DeltaInputs]] = []

    @cached_property
    def _lens(self) -> Tensor:
        return self.layout.lens[: self.num_decodes].int()

    @cached_property
    def _first_tokens(self) -> Tensor:
        return self._places(self.layout.offset[: self.decode_tokens] == 0)

    def _places(self, chosen: Tensor) -> Tensor:
        """[tokens of the decodes] int32: the request's place if `chosen`, else the scratch one."""
        own = self.decode_places.index_select(0, self.layout.segment[: self.decode_tokens])
        return torch.where(chosen, own, self.scratch).int()

    def verify(self, states: Tensor, inputs: DeltaInputs) -> Tensor:
        """A decode's first token always stands, so the state goes that far at once."""
        if self.width > MAX_RECURRENT_TOKENS or not _fits(states, inputs):
            return super().verify(states, inputs)
        inputs = DeltaInputs(*(x.contiguous() for x in inputs))
        if self.width > 1:
            self._verified.append((states, inputs))
        return _recurrent(states, inputs, self._lens, self._first_tokens)

    def commit(self, last: Tensor) -> None:
        """Run the drafts again, and keep the state after the last accepted one.

        Shifted by one token, a request's inputs are its drafts and then the next request's first
        token, which goes to the scratch place. So does all of a request that accepted nothing.
        """
        super().commit(last)
        if not self._verified:
            return
        decodes, accepted = self.layout.head(self.num_decodes), last[: self.num_decodes]
        places = self._places(decodes.offset + 1 == accepted.index_select(0, decodes.segment))[:-1]
        lens = decodes.query_start_loc[1:].clamp(max=len(places)) - decodes.query_start_loc[:-1]
        start = accepted.clamp(min=1).int()
        while self._verified:
            states, inputs = self._verified.pop()
            _recurrent(states, inputs.part(1), lens, places, start)


def _fits(states: Tensor, inputs: DeltaInputs) -> bool:
    """The operator has one dtype for the state and the inputs, which cannot be float16."""
    same_dtype = states.dtype == inputs.value.dtype != torch.float16
    return same_dtype and states.shape[1] <= MAX_HEADS and max(states.shape[2:]) <= MAX_HEAD_SIZE


def _recurrent(
    states: Tensor, inputs: DeltaInputs, lens: Tensor, places: Tensor, start: Tensor | None = None
) -> Tensor:
    return torch_npu.npu_recurrent_gated_delta_rule(
        inputs.query,
        inputs.key,
        inputs.value,
        states,
        beta=inputs.beta,
        scale=inputs.key.shape[-1] ** -0.5,
        actual_seq_lengths=lens,
        ssm_state_indices=places,
        num_accepted_tokens=start,
        g=inputs.g,
    )
