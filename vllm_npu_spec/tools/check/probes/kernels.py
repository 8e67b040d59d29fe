"""The sampler's kernels. The other probes of this group are trials."""

from vllm_npu_spec.proof.compare import remark
from vllm_npu_spec.proof.trials import sampling


def top_k_top_p() -> str:
    return remark(*sampling.cut_offs())


def noise() -> str:
    return remark(*sampling.hashes())


def draw() -> str:
    return remark(*sampling.draws())
