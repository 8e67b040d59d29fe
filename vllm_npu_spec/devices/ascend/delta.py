"""The gated delta rule on torch_npu's two operators.

The recurrent one works in place. Each token names a place: the operator starts from the place of
token `num_accepted_tokens`, and writes the state after each token to that token's place. Here one
token of a request names its state and all others the scratch place, so a request needs one state
however many drafts it has.
"""

from functools import cached_property

import torch
import torch_npu
from torch import Tensor

from vllm_npu_spec.devices.delta import DeltaInputs, DeltaRule
from vllm_npu_spec.devices.span import Layout

# Beyond these limits of the operators, the plain rule runs.
MAX_RECURRENT_TOKENS = 8
MAX_HEADS, MAX_HEAD_SIZE = 64, 128


class AscendDeltaRule(DeltaRule):
    def __init__(self, layout: Layout, num_decodes: int, places: Tensor, scratch: int) -> None:
        super().__init__(layout, num_decodes, places, scratch)
        self._lens = layout.lens.int()
        self._verified: list[tuple[Tensor, DeltaInputs]] = []

    @cached_property
    def _first_tokens(self) -> Tensor:
        return self._places(self.layout.offset[: self.decode_tokens] == 0)

    def _places(self, chosen: Tensor) -> Tensor:
        """[tokens of the decodes] int32: the request's place if `chosen`, else the scratch one."""
        own = self.decode_places.index_select(0, self.layout.owner[: self.decode_tokens])
        return torch.where(chosen, own, self.scratch).int()

    def verify(self, states: Tensor, inputs: DeltaInputs) -> Tensor:
        """A decode's first token always stands, so the state goes that far at once."""
        if self.width > MAX_RECURRENT_TOKENS or not _fits(states):
            return super().verify(states, inputs)
        inputs = _as_taken(inputs)
        if self.width > 1:
            self._verified.append((states, inputs))
        return _recurrent(states, inputs, self._lens[: self.num_decodes], self._first_tokens)

    def commit(self, last: Tensor) -> None:
        """Run the drafts again, and keep the state after the last accepted one.

        Shifted by one token, a request's inputs are its drafts and then the next request's first
        token, which goes to the scratch place. So does all of a request that accepted nothing.
        """
        super().commit(last)
        if not self._verified:
            return
        decodes, accepted = self.layout.head(self.num_decodes), last[: self.num_decodes]
        places = self._places(decodes.offset + 1 == accepted.index_select(0, decodes.owner))[:-1]
        lens = decodes.starts[1:].clamp(max=len(places)) - decodes.starts[:-1]
        start = accepted.clamp(min=1).int()
        while self._verified:
            states, inputs = self._verified.pop()
            _recurrent(states, inputs.part(1), lens, places, start)

    def prefill(self, states: Tensor, inputs: DeltaInputs) -> Tensor:
        if not _fits(states):
            return super().prefill(states, inputs)
        query, key, value, g, beta = _as_taken(inputs)
        output, final = torch_npu.npu_chunk_gated_delta_rule(
            query,
            key,
            value,
            beta=beta,
            # On Atlas A2 and A3, this operator has no float32 state.
            initial_state=states.index_select(0, self.prompt_places).to(value.dtype),
            actual_seq_lengths=self._lens[self.num_decodes :],
            scale=key.shape[-1] ** -0.5,
            g=g,
        )
        states.index_copy_(0, self.prompt_places, final.to(states.dtype))
        return output


def state_dtype(asked: torch.dtype, model: torch.dtype, device: torch.device) -> torch.dtype:
    """torch-npu documents only a bfloat16 state. Some CANN releases also take float32, so try."""
    if asked is not torch.float32:
        return torch.bfloat16
    vector = torch.zeros(1, 1, MAX_HEAD_SIZE, dtype=model, device=device)
    inputs = DeltaInputs(vector, vector, vector, vector[..., 0].float(), vector[..., 0])
    states = vector.new_zeros((1, 1, MAX_HEAD_SIZE, MAX_HEAD_SIZE), dtype=asked)
    place = vector.new_zeros(1, dtype=torch.int32)
    try:
        _recurrent(states, _as_taken(inputs), place + 1, place)
    except RuntimeError:
        return torch.bfloat16
    return asked


def _fits(states: Tensor) -> bool:
    return states.shape[1] <= MAX_HEADS and max(states.shape[2:]) <= MAX_HEAD_SIZE


def _as_taken(inputs: DeltaInputs) -> DeltaInputs:
    """The operators have no float16."""
    return DeltaInputs(
        *((x.bfloat16() if x.dtype is torch.float16 else x).contiguous() for x in inputs)
    )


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
