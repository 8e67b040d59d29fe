"""Compile the kernels for an H100 at real models' shapes, with no GPU: nothing is launched."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.helpers.cuda_interpreted.inputs import layout_of, paged
from vllm_npu_spec.devices.cuda.kernels import CudaKernels
from vllm_npu_spec.ops.sampling import DrawParams

CUDA = CudaKernels(processors=132)
SHARED_BYTES = 99 << 10  # the least that a block may have on any card since Ampere
BF16 = torch.bfloat16


@pytest.fixture
def compiled(monkeypatch):
    """The names of the kernels that the test would have launched."""
    names, run = set(), triton.JITFunction.run
    h100 = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES
        assert "tf32" not in kernel.asm["ptx"]
        names.add(kernel.name)

    triton.runtime.driver.set_active(h100)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return names


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def test_llama_verification(compiled):
    span, cache = paged([4], [64], 8, (128, 128), BF16, "cpu")
    CUDA.plan_attention(span)(empty(4, 32, 128), cache, 0.1)
    assert compiled == {"kernel_unified_attention", "reduce_segments"}


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_windowed_attention_with_lse(dtype, compiled):
    span, cache = paged([4], [64], 8, (128, 128), dtype, "cpu")
    query = empty(4, 32, 128, dtype=dtype)
    CUDA.plan_attention(span)(query, cache, 0.1, window=4096, with_lse=True)
    assert compiled == {"_attend", "_merge"}


def test_deepseek_attention(compiled):
    span, cache = paged([4, 4], [64, 0], 1, (512, 64), BF16, "cpu", causal=False)
    CUDA.plan_attention(span)(empty(8, 16, 512), cache, 0.1, query_rope=empty(8, 16, 64))
    query, value = empty(2048, 16, 192), empty(2048, 16, 128)
    CUDA.causal_attention(query, query, value, layout_of([2048], "cpu"), 0.1)
    assert compiled == {"_attend", "_merge"}


def test_rowwise_kernels(compiled):
    x, key, slots = empty(4, 4096), empty(4, 8, 128), empty(4, dtype=torch.int32)
    CUDA.rms_norm(key, empty(128), 1e-5)
    CUDA.add_rms_norm(x, x, empty(4096), 1e-5)
    CUDA.swiglu(empty(4, 2 * 14336))
    CUDA.rope(slots.long(), x, key.flatten(1), empty(64, 128), 128, True)
    CUDA.write_kv(key, key, paged([4], [4], 8, (128, 128), BF16, "cpu")[1], slots)
    latents = paged([4], [4], 1, (512, 64), BF16, "cpu")[1]
    CUDA.write_kv(empty(4, 1, 512), empty(4, 1, 64), latents, slots)
    assert compiled == {"_rms_norm", "_swiglu", "_rope", "_write_kv"}


def test_experts(compiled):
    experts = CUDA.pack_experts(empty(2, 2 * 768, 2048), empty(2, 2048, 768), 0, 128)
    experts(empty(4, 2048), torch.ones(4, 8), torch.zeros(4, 8, dtype=torch.int32))
    assert compiled == {"_grouped_linear"}


def test_sampling(compiled):
    logits, settings = empty(4, 128256), DrawParams(*torch.empty(4, 4).unbind(1))
    for cutoffs in CUDA.cutoffs(logits, settings, None), None:
        CUDA.draw(logits, settings, cutoffs, empty(4, dtype=torch.int64))
    assert compiled == {"_cutoffs", "_draw"}
