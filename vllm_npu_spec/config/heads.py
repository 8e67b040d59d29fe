"""Whether a drafter fits its target. A misfit would give correct text, but no accepted drafts."""

from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

HEADS = {
    "eagle": ("EagleLlamaForCausalLM",),
    "eagle3": ("Eagle3LlamaForCausalLM", "LlamaForCausalLMEagle3", "Eagle3Qwen3ForCausalLM"),
    "mtp": ("DeepSeekMTPModel", "Glm4MoeMTPModel"),
}


def aux_layers(spec: SpeculativeConfig) -> tuple[int, ...]:
    """The target's layers whose input an Eagle3 head reads; empty for vLLM's default ones."""
    if layers := get_eagle3_aux_layers_from_config(spec):
        return layers
    # SpecForge names the layers whose output it reads.
    nested = getattr(spec.draft_model_config.hf_config, "eagle_config", None) or {}
    return tuple(layer + 1 for layer in nested.get("eagle_aux_hidden_state_layer_ids") or ())


def check_head(spec: SpeculativeConfig) -> None:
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

    head = draft.hf_config
    hidden = getattr(head, "target_hidden_size", None) or head.hidden_size
    if hidden != target.get_hidden_size():
        raise misfit(f"it takes a hidden size of {hidden}, not {target.get_hidden_size()}")
    if head.vocab_size != target.get_vocab_size():
        raise misfit(f"its vocabulary has {head.vocab_size} tokens, not {target.get_vocab_size()}")
    depth = target.get_total_num_hidden_layers()
    layers = aux_layers(spec) if spec.method == "eagle3" else ()
    if any(not 0 <= layer <= depth for layer in layers) or len(set(layers)) < len(layers):
        raise misfit(f"it reads the layer ids {list(layers)}, and the target has {depth} layers")
