"""Whether a head fits its target. A misfit would give correct text, but no accepted drafts."""

from collections.abc import Sequence

from vllm.config import SpeculativeConfig

from vllm_npu_spec.models.registry import HEADS
from vllm_npu_spec.models.shapes import is_latent

HEAD_LACKS_WEIGHTS = (
    "The head {model} lacks {names}. Download it again, and check that the speculative method "
    "matches the head."
)


def check_head(spec: SpeculativeConfig, layers: Sequence[int] = ()) -> None:
    """`layers` are the target's layers whose input it reads."""
    draft, target = spec.draft_model_config, spec.target_model_config
    if draft.architecture not in HEADS[spec.method]:
        raise ValueError(
            f"vllm-npu-spec has no {spec.method} head of architecture {draft.architecture}. "
            f"It serves {', '.join(HEADS[spec.method])}."
        )

    def misfit(what: str) -> ValueError:
        return ValueError(
            f"The head {draft.model} was made for another target than {target.model}: {what}. "
            "Use a head that was trained for this target."
        )

    head = draft.hf_text_config
    hidden = getattr(head, "target_hidden_size", None) or head.hidden_size
    if hidden != target.get_hidden_size():
        raise misfit(f"it takes a hidden size of {hidden}, not {target.get_hidden_size()}")
    if head.vocab_size != target.get_vocab_size():
        raise misfit(f"its vocabulary has {head.vocab_size} tokens, not {target.get_vocab_size()}")
    depth = target.get_total_num_hidden_layers()
    if any(not 0 <= layer <= depth for layer in layers) or len(set(layers)) < len(layers):
        raise misfit(f"it reads the layer ids {list(layers)}, and the target has {depth} layers")
    if 0 in layers and is_latent(target):
        raise ValueError(
            f"{draft.model} reads its target's embeddings, and an MLA target does not expose "
            "them. Use a head that reads only the outputs of layers."
        )
