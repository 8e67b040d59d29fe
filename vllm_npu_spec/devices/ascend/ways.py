"""Ascend's ways. Start-up, `check` and the dry run all work from this list."""

from vllm_npu_spec.ops.ways import TORCH, Offers, Sizes, Way, Work, either

SLOW = Way(TORCH, last_resort=True)
ROWS = Way("rows"), Way("rows_direct", fused=True)  # slack rows, with and without a copy after
GROUPED = Way("grouped"), Way("grouped_skip", fused=True)


def _is_whole(sizes: Sizes) -> bool:
    """Context parallelism needs a log-sum-exp, also of no keys at all."""
    return not sizes["sharded"]


def _has_16_bit_state(sizes: Sizes) -> bool:
    return sizes["state_dtype"] == "bfloat16"


OFFERS: Offers = {
    "linear": Work((Way(TORCH),)),
    "rms_norm": either("npu"),
    "add_rms_norm": either("npu"),
    "swiglu": either("npu"),
    "rope": either("npu"),
    "write_kv": either("npu"),
    "int8_linear": either("npu", only_if_needed=True),
    "int8_norm": either("npu", fused=True),
    "latents": either("npu", fused=True)._replace(sets_layout=True),
    "by_head": either("npu", fused=True),
    "merge": either("npu", fused=True),
    "dense_attention": either("npu", only_if_needed=True),
    "encoder_attention": either("npu", only_if_needed=True),
    "eager_attention": Work((SLOW, *ROWS)),
    "attention": Work((SLOW, *ROWS, Way("masked", suits=_is_whole)), by_size=True),
    "latent_attention": Work((SLOW, *ROWS, Way("sparse", suits=_is_whole)), by_size=True),
    "lengths": Work((Way("wait"), Way("ahead")), by_size=True),
    "indexer": either("npu", only_if_needed=True),
    "sparse_attention": either("npu", only_if_needed=True),
    "quantize": either("npu"),
    "int8_indexer": Work((SLOW, Way("npu", suits=lambda sizes: sizes["count"] <= 2048))),
    "int8_attention": either("npu", only_if_needed=True),
    "delta": Work((Way(TORCH), Way("npu", fused=True, suits=_has_16_bit_state))),
    "route": either("npu"),
    "experts": Work((SLOW, *GROUPED)),
    "biased_experts": Work((SLOW, *GROUPED)),
    "int8_experts": Work((SLOW, *GROUPED, Way("swiglu", fused=True))),
    "shared_experts": Work((Way("inline"), Way("side_stream")), by_size=True),
    "travel": Work((Way("gather"), Way("dispatch")), by_size=True),
}
