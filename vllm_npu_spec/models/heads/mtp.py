"""Multi-token prediction modules that are laid out as DeepSeek's."""

from typing import Any

from torch import Tensor
from vllm.config import VllmConfig

from vllm_npu_spec.aliases import VllmModule


class SharedHeadMtp:
    model: VllmModule

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        draft = vllm_config.speculative_config.draft_model_config
        if not getattr(draft.hf_config, "num_nextn_predict_layers", 0):
            raise ValueError(
                f"{draft.model} has no MTP module: its config.json gives no "
                "num_nextn_predict_layers. Use another speculative method."
            )
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]

    def output_layer(self, output: Tensor, features: Tensor) -> tuple[Any, Any, Tensor]:
        """The logits processor, the layer, and its input."""
        (module, *_) = self.model.layers.values()
        # What the module feeds to its next pass is its normalised state.
        return self.model.logits_processor, module.shared_head.head, features
