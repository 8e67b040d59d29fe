"""Qwen3.5 and Qwen3-Next: three gated delta nets to each attention layer, and an MTP module."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.models import qwen3_5, qwen3_5_mtp, qwen3_next, qwen3_next_mtp
from vllm.model_executor.models.utils import WeightsMapper

from vllm_npu_spec.cache.recurrent import DeltaState, bytes_per_row, kept_per_row
from vllm_npu_spec.layers.delta import GatedDeltaNet
from vllm_npu_spec.models.family import Family

TEXT_ONLY = qwen3_5.Qwen3_5ForCausalLM.hf_to_vllm_mapper | WeightsMapper(
    orig_to_new_prefix={"model.visual.": None, "visual.": None}
)


class Hybrid(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.delta_state = DeltaState(vllm_config)
        nets = [module for module in self.modules() if isinstance(module, GatedDeltaNet)]
        for index, net in enumerate(nets):
            net.bind(self.delta_state, index)


class Qwen3NextForCausalLM(Hybrid, qwen3_next.Qwen3NextForCausalLM):
    pass


class Qwen3_5ForCausalLM(Hybrid, qwen3_5.Qwen3_5ForCausalLM):
    hf_to_vllm_mapper = TEXT_ONLY


class Qwen3_5MoeForCausalLM(Hybrid, qwen3_5.Qwen3_5MoeForCausalLM):
    hf_to_vllm_mapper = TEXT_ONLY


class Qwen3_5WithTower(Hybrid, qwen3_5.Qwen3_5ForConditionalGeneration):
    pass


class Qwen3_5MoeWithTower(Hybrid, qwen3_5.Qwen3_5MoeForConditionalGeneration):
    pass


class Mtp:
    """One layer of full attention, so drafts leave no recurrent state to roll back."""

    logits_processor: Any
    lm_head: Any
    supports_multimodal = False  # It has no tower.
    reads_pictures = True  # It was trained on its target's input embeddings.
    stored_under = "mtp"  # in the checkpoint, where the target has layers of the same names
    has_own_embed_tokens = False  # vLLM would keep a second copy of the target's.

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Its output is also the input of its next pass."""
        hidden = super().forward(*args, **kwargs)  # type: ignore[misc]
        return hidden, hidden

    def output_layer(self, output: Tensor, features: Tensor) -> tuple[Any, Any, Tensor]:
        return self.logits_processor, self.lm_head, output

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        def noting(name: str, tensor: Tensor) -> tuple[str, Tensor]:
            self.has_own_embed_tokens |= name.startswith("mtp.embed_tokens.")
            return name, tensor

        return super().load_weights(noting(*item) for item in weights)  # type: ignore[misc]


class Qwen3NextMtp(Mtp, qwen3_next_mtp.Qwen3NextMTP):
    pass


class Qwen3_5Mtp(Mtp, qwen3_5_mtp.Qwen3_5MTP):
    pass


class Qwen3_5MoeMtp(Mtp, qwen3_5_mtp.Qwen3_5MoeMTP):
    pass


def configure(config: VllmConfig) -> None:
    model, ranks = config.model_config, config.parallel_config.tensor_parallel_size
    text = model.hf_text_config
    if text.linear_num_key_heads % ranks:
        raise ValueError(
            f"The delta nets of {model.model} have {text.linear_num_key_heads} key heads. "
            "Set --tensor-parallel-size to a divisor of that."
        )
    if text.hidden_act != "silu" or getattr(text, "linear_allow_neg_eigval", False):
        raise ValueError(
            "vllm-npu-spec has no delta net with linear_allow_neg_eigval, or with a hidden_act "
            f"other than silu, so it cannot serve {model.model}. Use another model."
        )
    if not model.supports_multimodal_inputs:  # Plain rope is the same for text, in a smaller table.
        for key in ("mrope_section", "mrope_interleaved"):
            text.rope_parameters.pop(key, None)
    # transformers reads this from the outer config, and vLLM's text model from the inner one.
    text.tie_word_embeddings |= model.hf_config.tie_word_embeddings


FAMILY = Family(
    targets={
        "Qwen3NextForCausalLM": Qwen3NextForCausalLM,
        "Qwen3_5ForCausalLM": Qwen3_5ForCausalLM,
        "Qwen3_5ForConditionalGeneration": Qwen3_5WithTower,
        "Qwen3_5MoeForCausalLM": Qwen3_5MoeForCausalLM,
        "Qwen3_5MoeForConditionalGeneration": Qwen3_5MoeWithTower,
    },
    heads={
        "mtp": {
            "Qwen3NextMTP": Qwen3NextMtp,
            "Qwen3_5MTP": Qwen3_5Mtp,
            "Qwen3_5MoeMTP": Qwen3_5MoeMtp,
        }
    },
    configure=configure,
    state_bytes=lambda config: bytes_per_row(kept_per_row(config)),
)
