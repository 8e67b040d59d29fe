"""What becomes of the settings that a launch line has for vllm-ascend.

`docs/from-vllm-ascend.md` has the same names, with the reasons.
"""

import os

from vllm.config import VllmConfig

from vllm_npu_spec.adapter.settings import KEY, additional
from vllm_npu_spec.log import logger

PREFIX = "VLLM_ASCEND_"
OVERLAP, BINDING = "multistream_overlap_shared_expert", "enable_cpu_binding"
FOLLOWED = OVERLAP, BINDING, "enable_sparse_sfa_c8", "enable_sparse_li_c8"
DONE_ANYWAY = """
    ascend_compilation_config enable_npugraph_ex weight_nz_mode enable_weight_nz_layout
    enable_transpose_kv_cache_by_block VLLM_ASCEND_ENABLE_NZ VLLM_ASCEND_ENABLE_TOPK_OPTIMIZE
    VLLM_ASCEND_FUSION_OP_TRANSPOSE_KV_CACHE_BY_BLOCK
""".split()  # noqa: SIM905
LACKED = """
    enable_fused_mc2 enable_prefill_mc2 enable_mc2_hierarchy_comm VLLM_ASCEND_ENABLE_FUSED_MC2
    enable_mlapo VLLM_ASCEND_ENABLE_MLAPO fuse_muls_add ascend_fusion_config enable_static_kernel
    c8_enable_reshape_optim enable_kv_nz enable_flashcomm1 VLLM_ASCEND_ENABLE_FLASHCOMM1
    enable_dsa_cp enable_shared_expert_dp finegrained_tp_config lmhead_tensor_parallel_size
    enable_reduce_sample eplb_config dynamic_eplb DYNAMIC_EPLB scheduler_config
    recompute_scheduler_enable enable_balance_scheduling VLLM_ASCEND_BALANCE_SCHEDULING
""".split()  # noqa: SIM905


def log_settings(config: VllmConfig) -> None:
    variables = {k: v for k, v in os.environ.items() if k.startswith(PREFIX) or k in LACKED}
    given = {k: v for k, v in (additional(config) | variables).items() if k != KEY}
    is_on = {k for k, v in given.items() if str(v).lower() not in ("0", "false", "none", "{}", "")}
    verdicts = {
        "follows": given.keys() & FOLLOWED,
        "does the like of, unasked": is_on.intersection(DONE_ANYWAY),
        "lacks": is_on.intersection(LACKED),
        "does not know, and ignores": given.keys() - {*FOLLOWED, *DONE_ANYWAY, *LACKED},
    }
    parts = [f"{verb}: {', '.join(sorted(names))}" for verb, names in verdicts.items() if names]
    if parts:
        has_loss = verdicts["lacks"] or verdicts["does not know, and ignores"]
        (logger.warning_once if has_loss else logger.info_once)(
            "Of the settings for vllm-ascend, vllm-npu-spec %s. See docs/from-vllm-ascend.md. Its "
            "own go under %r.",
            *("; ".join(parts), KEY),
        )
