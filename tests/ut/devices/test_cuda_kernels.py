"""The CUDA kernels. Triton picks its interpreter on import, so each mode has a process."""

import os
import subprocess
import sys


def run_checks(config, *names, **variables):
    env = {**os.environ, "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", **variables}
    files = [f"tests/helpers/cuda_interpreted/{name}.py" for name in names]
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider"]
    return subprocess.run(
        [*command, *files], cwd=config.rootpath, env=env, capture_output=True, text=True
    )


# vLLM keeps Triton enabled without a driver only if it sees that the GPUs are hidden.
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "VLLM_NPU_SPEC_DEVICE": "cpu"}


def test_kernels_match_the_reference(pytestconfig):
    """With `--device cuda` on the GPU, graph replay included. Else in Triton's interpreter."""
    if pytestconfig.getoption("--device", None) == "cuda":
        mode = {"TRITON_INTERPRET": "0", "VLLM_NPU_SPEC_DEVICE": "cuda"}
        child = run_checks(pytestconfig, "compare", "replay", **mode)
    else:
        child = run_checks(pytestconfig, "compare", TRITON_INTERPRET="1", **NO_GPU)
    assert child.returncode == 0, child.stdout + child.stderr


def test_kernels_compile_for_an_h100(pytestconfig):
    child = run_checks(pytestconfig, "compile_sm90", TRITON_INTERPRET="0", **NO_GPU)
    assert child.returncode == 0, child.stdout + child.stderr
