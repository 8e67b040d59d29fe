"""The target's own multi-token prediction module, run once for each draft."""

from typing import Any

from torch import Tensor
from vllm.config import VllmConfig

from vllm_npu_spec.spec_decode.eagle import EagleProposer
from vllm_npu_spec.spec_decode.heads import check_head


class MtpProposer(EagleProposer):
    if_weights_missing = (
        "{model} lacks weights: {names}. These are the drafter's, so the checkpoint has no MTP "
        "module, or only part of one; transformers saves none. Use the original checkpoint, or "
        "another speculative method."
    )

    @classmethod
    def max_drafts(cls, decode_rows: int) -> int:
        """A later pass of MLA has one query, and up to 2 k slack rows."""
        return (decode_rows - 1) // 2

    @classmethod
    def check(cls, config: VllmConfig) -> None:
        if config.speculative_config.use_multi_module_mtp():
            raise ValueError(
                "vllm-npu-spec does not support several MTP modules in the speculative config. "
                "Set num_speculative_tokens to 1."
            )
        check_head(config.speculative_config)

    def output_layer(self, output: Tensor, features: Tensor) -> tuple[Any, Any, Tensor]:
        """Each family keeps it in another place."""
        return self.model.output_layer(output, features)
