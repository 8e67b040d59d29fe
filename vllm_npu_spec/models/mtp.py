"""Multi-token prediction modules that are laid out as DeepSeek's."""

from typing import Any

from torch import Tensor

from vllm_npu_spec.aliases import VllmModule


class SharedHeadMtp:
    model: VllmModule

    def output_layer(self, output: Tensor, features: Tensor) -> tuple[Any, Any, Tensor]:
        """The logits processor, the layer, and its input."""
        (module, *_) = self.model.layers.values()
        # What the module feeds to its next pass is its normalised state.
        return self.model.logits_processor, module.shared_head.head, features
