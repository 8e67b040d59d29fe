"""The speculative config: what is served and what is refused, whatever the drafter."""

from dataclasses import MISSING, fields

from vllm.config import SpeculativeConfig, VllmConfig

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.models.checks import check_shape
from vllm_npu_spec.spec_decode.fitting import on_drafter_ranks
from vllm_npu_spec.spec_decode.registry import PROPOSERS, method_of, proposer_of

# Any other field is refused, unless it is left at its default.
SUPPORTED_FIELDS = {
    "method",
    "model",
    "subfolder",
    "revision",
    "code_revision",
    "quantization",
    "draft_load_config",
    "max_model_len",
    "num_speculative_tokens",
    "num_speculative_tokens_per_batch_size",
    "enforce_eager",
    "prompt_lookup_min",
    "prompt_lookup_max",
    "draft_tensor_parallel_size",
    "draft_decode_context_parallel_size",
    "use_local_argmax_reduction",  # always on; the drafts are the same either way
    "draft_sample_method",  # Either way, drafts share the target's noise.
    "index_share_for_mtp_iteration",
    "rejection_sample_method",
    "synthetic_acceptance_rates",
    "synthetic_acceptance_length",
    # vLLM fills these in.
    "custom_method",
    "target_model_config",
    "target_parallel_config",
    "draft_model_config",
    "draft_parallel_config",
    "resolved_draft_num_redundant_experts",
}


def check_speculation(config: VllmConfig, device: Device) -> None:
    spec = config.speculative_config
    if spec is None:
        return
    if method_of(spec) not in PROPOSERS:
        raise ValueError(
            f"vllm-npu-spec has no speculative method {method_of(spec)!r}. "
            f"Use one of {', '.join(PROPOSERS)}."
        )
    proposer = proposer_of(method_of(spec))
    most = proposer.max_drafts(device.max_decode_rows)
    if not 1 <= spec.num_speculative_tokens <= most:
        raise ValueError(
            f"num_speculative_tokens is {spec.num_speculative_tokens}. For {method_of(spec)}, "
            f"set it between 1 and {most}."
        )
    for field in fields(SpeculativeConfig):
        default = field.default_factory() if field.default_factory is not MISSING else field.default
        default = getattr(default, "default", default)  # pydantic's Field wraps it
        if field.name not in SUPPORTED_FIELDS and getattr(spec, field.name) != default:
            raise _refusal(field.name, "Remove it")
    if spec.rejection_sample_method not in ("standard", "synthetic"):
        raise _refusal(f"rejection_sample_method={spec.rejection_sample_method!r}", "Remove it")


def check_drafter(config: VllmConfig, device: Device) -> None:
    """Once the target is known to be served."""
    if spec := config.speculative_config:
        proposer = proposer_of(method_of(spec))
        proposer.check(config)
        if proposer.has_model:
            check_shape(spec.draft_model_config, on_drafter_ranks(config), device)


def _refusal(what: str, fix: str) -> ValueError:
    return ValueError(f"vllm-npu-spec does not support {what} in the speculative config. {fix}.")
