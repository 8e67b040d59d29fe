"""Inner hidden states, for Eagle3 and block heads, from a vLLM class that returns none."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.models.interfaces import SupportsEagle3

from vllm_npu_spec.aliases import VllmModule


class InnerStates(nn.Module, SupportsEagle3):
    """For a decoder whose layers take (positions, hidden, residual), as Llama's do.

    State i is the input of layer i, and the one after those is the input of the last norm. Hooks
    run while a graph is captured, so their sums are part of it.
    """

    model: VllmModule
    _states: list[Tensor]

    def set_aux_hidden_state_layers(self, layers: tuple[int, ...]) -> None:
        readers = [*self.model.layers, self.model.norm]
        for index in layers:
            readers[index].register_forward_pre_hook(self._keep)

    def _keep(self, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        hidden, residual = inputs[-2:]
        # The first layer takes the embeddings as its residual, which norms update in place.
        self._states.append(hidden.clone() if residual is None else hidden + residual)

    def forward(self, input_ids: Tensor, positions: Tensor, **inputs: Any) -> Any:
        self._states = []
        hidden = super().forward(input_ids, positions, **inputs)
        states, self._states = self._states, []
        return (hidden, states) if states else hidden
