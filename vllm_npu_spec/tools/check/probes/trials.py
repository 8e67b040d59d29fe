"""The probes that are start-up's own trials, at sizes that are known to be hard."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from vllm_npu_spec.proof.compare import DTYPE, TOLERANCE, compare, remark, using
from vllm_npu_spec.proof.trials import Load, trial_of

Sizes = dict[str, Any]


class Trials(NamedTuple):
    work: str
    cases: list[Sizes]
    way: str = ""  # if it is not the device's last
    batches: tuple[tuple[int, int], ...] = ((5, 4),)  # segments, and the tokens of each


def _ropes(*cases: tuple[int, int, int, int, bool]) -> Trials:
    names = "heads", "kv_heads", "head_size", "rotary", "neox"
    return Trials("rope", [dict(zip(names, case, strict=True)) for case in cases])


def _experts(*local: int, bits: int = 0, inner: int = 128) -> list[Sizes]:
    return [dict(hidden=256, inner=inner, top_k=4, bits=bits, local=n, total=16) for n in local]


WIDTH = {"width": 576}
LINEAR = dict(inputs=256, outputs=384)
ROUTING = dict(experts=16, top_k=4, renormalize=True, bias=False)
GROUPS = dict(ROUTING, num_groups=4, top_groups=2)
PAGED = dict(rows=4, slack=3, sharded=False)
GQA = dict(PAGED, heads=8, kv_heads=2, head_size=128, window=None, causal=True)
MLA = dict(PAGED, heads=6, latent=[128, 128])  # Six heads need padding.
SPARSE = dict(heads=3, index_heads=32, count=2048)
DELTA: Sizes = dict(heads=6, group=3, key_size=128, value_size=128, state_dtype="float32")
HALF_DELTA = DELTA | {"state_dtype": str(DTYPE).removeprefix("torch.")}
DRAFTS = (5, 4), (9, 8), (2, 1)
# With a group's rows above a quarter of its outputs, CANN's W4A8 takes another kernel.
FEW_AND_MANY = (1, 1), (5, 4), (150, 4)

PROBES = {
    "rms_norm": Trials("rms_norm", [WIDTH, {"width": 128}]),
    "add_rms_norm": Trials("add_rms_norm", [WIDTH]),
    "swiglu": Trials("swiglu", [WIDTH]),
    "rope": _ropes((6, 2, 64, 64, True), (6, 2, 128, 64, True), (6, 2, 64, 64, False)),
    # Older CANN releases divide by zero on more than 42 heads of 128, or 69 of 64.
    "wide_rope": _ropes((64, 8, 128, 128, True), (96, 8, 128, 64, True), (128, 1, 64, 64, False)),
    "linear": Trials("linear", [LINEAR]),
    "route": Trials(
        "route",
        [
            ROUTING,
            GROUPS | {"renormalize": False},
            dict(GROUPS, scoring="sigmoid", scale=2.5, bias=True),
        ],
    ),
    "experts": Trials("experts", _experts(16)),
    "remote_experts": Trials("experts", _experts(4)),
    "masked_experts": Trials("experts", _experts(4), "grouped"),
    "biased_experts": Trials("biased_experts", _experts(16, 4)),
    "side_stream": Trials("shared_experts", [dict(hidden=256, inner=128)], "side_stream"),
    "int8_linear": Trials("int8_linear", [dict(LINEAR, bits=8, static=x) for x in (False, True)]),
    "int8_experts": Trials("int8_experts", _experts(16, 4, bits=8), "grouped"),
    "int4_linear": Trials("int8_linear", [dict(LINEAR, bits=4, static=False)], "", FEW_AND_MANY),
    # The pages promise only multiples of 256 for the second matmul's inputs.
    "int4_experts": Trials(
        "int8_experts", _experts(16, 4, bits=4, inner=192), "", FEW_AND_MANY[1:]
    ),
    "dense_attention": Trials(
        "dense_attention", [dict(heads=4, kv_heads=4, head_size=192, value_size=128)]
    ),
    "encoder_attention": Trials(
        "encoder_attention", [dict(heads=4, head_size=size) for size in (64, 72)]
    ),
    "masked_attention": Trials(
        "attention", [GQA, GQA | {"window": 32}, GQA | {"causal": False}], "masked"
    ),
    "sparse_mla": Trials("latent_attention", [MLA], "sparse"),
    "quantize": Trials("quantize", [{"width": 128}]),
    "int8_indexer": Trials("int8_indexer", [SPARSE, SPARSE | {"index_heads": 64}]),
    "int8_attention": Trials("int8_attention", [SPARSE]),
    "delta_prefill": Trials("delta", [x | {"chunks": [2, 64, 150]} for x in (DELTA, HALF_DELTA)]),
    "delta_rollback": Trials("delta", [DELTA], "", DRAFTS),
    "delta_half_state": Trials("delta", [HALF_DELTA], "", DRAFTS),
    "attention_output": Trials("attention", [GQA], "rows_direct"),
    "absorbed_mla": Trials("latent_attention", [MLA, MLA | {"slack": 0}], "rows_direct"),
    **dict.fromkeys(
        ("latent_rope", "latent_store"),
        Trials("latents", [dict(heads=6, latent=512, rotary=64)], "npu"),
    ),
    "attention_merge": Trials("merge", [dict(heads=6, width=128)], "npu"),
    "swiglu_experts": Trials("int8_experts", _experts(16, 4, bits=8), "swiglu"),
    "static_norm": Trials("int8_norm", [dict(width=256, static=True)], "npu"),
    "dynamic_norm": Trials("int8_norm", [dict(width=256, static=False)], "npu"),
}


def run(name: str) -> str:
    work, cases, way, batches = PROBES[name]
    torch.manual_seed(0)
    errors = []
    with using(work, way) if way else nullcontext():
        for sizes, batch in ((sizes, batch) for sizes in cases for batch in batches):
            trial = trial_of(work, Load(DTYPE, *batch), sizes)
            errors.append(
                compare(trial.run, trial.want, trial.captured, max(trial.limit, TOLERANCE))
            )
    return remark(*errors)
