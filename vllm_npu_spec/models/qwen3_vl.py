"""Qwen3-VL, whose tower also feeds the first layers of its Qwen3."""

from collections.abc import Iterable

from torch import Tensor
from vllm.model_executor.models import qwen3_vl, qwen3_vl_moe

from vllm_npu_spec.models.family import Family


class Qwen3VLMoe(qwen3_vl_moe.Qwen3VLMoeForConditionalGeneration):
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """The published experts are transposed, and those that transformers saves are not."""
        text = self.config.text_config
        hidden, inner = text.hidden_size, text.moe_intermediate_size
        held = {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}
        return super().load_weights(
            (name, x.mT if x.shape[1:] == held.get(name.rpartition(".")[2]) else x)
            for name, x in weights
        )


FAMILY = Family(
    targets={
        "Qwen3VLForConditionalGeneration": qwen3_vl.Qwen3VLForConditionalGeneration,
        "Qwen3VLMoeForConditionalGeneration": Qwen3VLMoe,
    }
)
