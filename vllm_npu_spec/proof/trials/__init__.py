"""A trial for each work: random inputs of the model's sizes, and the right answer for them."""

from pkgutil import resolve_name
from typing import Any

from vllm_npu_spec.proof.trials.trial import Load, Trial

FILES = {
    "rowwise": "linear rms_norm add_rms_norm swiglu rope int8_linear int8_norm by_head",
    "attention": "write_kv latents merge dense_attention eager_attention attention "
    "encoder_attention latent_attention lengths indexer sparse_attention",
    "int8_cache": "quantize int8_indexer int8_attention",
    "experts": "route experts biased_experts int8_experts shared_experts travel",
    "delta": "delta",
    "sampling": "sampling",
}


def trial_of(work: str, load: Load, sizes: dict[str, Any]) -> Trial:
    (file,) = (file for file, works in FILES.items() if work in works.split())
    return resolve_name(f"{__package__}.{file}:{work}")(load, **sizes)
