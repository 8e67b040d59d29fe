"""`vllm-npu-spec check` passes on a sound device, and reports each kind of planted fault."""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers.engine import DEVICE
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.tools import sim
from vllm_npu_spec.tools.check.catalogue import PROBES
from vllm_npu_spec.tools.check.probing import SOUND

COMMAND = [str(Path(sys.executable).with_name("vllm-npu-spec")), "check"]
ATTENTION = "npu_fused_infer_attention_score_v2"
# Or an engine's own proof would find the fault, and go around it.
UNPROVED = dict(NPU_SPEC_PROOF_SECONDS="0", NPU_SPEC_WAYS="attention=rows_direct")
# What each device leaves to the reference, apart from the sampler's kernels.
LEFT_TO_THE_REFERENCE = {
    "cpu": {"route", "int8_linear", "dense_attention", "encoder_attention"}
    | {"indexer", "sparse_attention", "kept_selection", "sparse_absorbed"}
    | {"quantize", "int8_indexer", "int8_attention", "biased_experts"}
    | {"experts", "remote_experts", "int4_linear", "int4_experts"},
    "npu-sim": {"linear", "side_stream"},
}


def check(*arguments, **variables):
    """The exit status, the rows by name, and the versions."""
    command, env = [*COMMAND, "--json", *arguments], os.environ | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stderr == ""
    report = json.loads(done.stdout)
    assert report["passed"] == (done.returncode == 0)
    return done.returncode, {row["name"]: row for row in report["probes"]}, report["versions"]


def simulated(*arguments, **variables):
    return check(*arguments, **sim.environment(), **variables)


def not_passed(rows):
    return {name: row["status"] for name, row in rows.items() if row["status"] not in SOUND}


def with_sabotage(folder, module, source):
    """Variables under which `source` runs in the probes' process, as part of `module`."""
    (folder / "sitecustomize.py").write_text(
        "from importlib.machinery import SourceFileLoader as Loader\n"
        "from vllm_npu_spec.tools.sim import loader\n"
        "loader.start()\n"
        "run = Loader.exec_module\n"
        "def exec_module(self, module):\n"
        "    run(self, module)\n"
        f"    if module.__name__ == {module!r}:\n"
        f"        exec({source!r}, vars(module))\n"
        "Loader.exec_module = exec_module\n"
    )
    variables = sim.environment()
    return variables | {"PYTHONPATH": f"{folder}{os.pathsep}{variables['PYTHONPATH']}"}


def test_every_probe_passes_on_this_device(device):
    # The rig takes half a minute to capture every default graph, so a slow test below does that.
    names = [p.name for p in PROBES if (p.name, device) != ("defaults", "npu-sim")]
    status, rows, versions = check("--only", *names, NPU_SIM_SHARED_BLOCKS="1")
    assert (status, not_passed(rows)) == (0, {})
    assert list(rows) == names
    moot = {name for name, row in rows.items() if "runs the reference itself" in row["detail"]}
    assert moot - {"noise", "top_k_top_p"} == LEFT_TO_THE_REFERENCE.get(device, set())
    assert all(rows[name]["status"] == "n/a" for name in moot)
    if device in ("cpu", "npu-sim"):
        assert rows["graph_collectives"]["status"] == ("n/a" if device == "cpu" else "pass")
    assert versions["device"] == device.removesuffix("-sim")
    assert ("simulated" in versions.get("hardware", "")) == (device == "npu-sim")
    assert {"torch", "torch-npu", "vllm", "chip"} <= set(versions)


def test_a_wrong_kernel_fails_its_row_alone():
    only = "--only", "rms_norm", "swiglu", "rope", "shared_blocks", "collectives"
    faults = {"NPU_SIM_FAULT": "npu_swiglu:wrong", "NPU_SIM_SHARED_BLOCKS": "0"}
    status, rows, _ = simulated(*only, **faults, ASCEND_RT_VISIBLE_DEVICES="0")
    assert rows["graph_collectives"]["status"] == "n/a"
    assert (status, not_passed(rows)) == (1, {"swiglu": "fail", "shared_blocks": "fail"})
    assert "in eager mode" in rows["swiglu"]["detail"]
    assert "--no-enable-prefix-caching" in rows["shared_blocks"]["way_out"]


class CountsIn32Bits(TorchDispatchMode):
    """An indexed write whose offset wraps round."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.index_copy_.default:
            target, dim, index, source = args
            args = target, dim, index % (2**31 // target.stride(dim)), source
        return op(*args, **(kwargs or {}))


@pytest.mark.skipif(DEVICE != "npu-sim", reason="the fault is planted in the rig")
def test_a_write_that_counts_in_32_bits_is_caught():
    get_device().open(0)
    probes = import_module("vllm_npu_spec.tools.check.probes.delta")
    probes.large_states()
    with CountsIn32Bits():
        import_module("vllm_npu_spec.tools.check.probes.trials").run("delta_prefill")
        with pytest.raises(AssertionError, match="in eager mode"):
            probes.large_states()


@pytest.mark.slow
def test_every_probe_passes_under_npu_sim():
    status, rows, versions = simulated(NPU_SIM_SHARED_BLOCKS="1")
    assert (status, not_passed(rows), len(rows)) == (0, {}, len(PROBES))
    assert "simulated" in versions["hardware"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["hang", "crash"])
def test_the_other_probes_go_on_after_a_lost_process(fault):
    arguments = "--timeout", "20", "--only", "paged_attention", "slack_rows", "write_kv", "rope"
    status, rows, _ = simulated(*arguments, NPU_SIM_FAULT=f"npu_mrope:{fault}")
    assert (status, not_passed(rows)) == (1, {"rope": fault})
    assert rows["slack_rows"]["status"] == "pass"
    assert fault == "crash" or "in rope" in rows["rope"]["log"]


@pytest.mark.slow
def test_the_half_precision_margins_let_no_wrong_kernel_through():
    only = "--only", "attention", "eager", "graph"
    _, rows, _ = simulated(
        *only, NPU_SIM_FAULT=f"{ATTENTION}:wrong", NPU_SIM_SHARED_BLOCKS="1", **UNPROVED
    )
    probed = {p.name for p in PROBES if {p.group, p.name} & set(only)}
    assert set(not_passed(rows)) == probed
    assert "below transformers' best" in rows["graph"]["detail"]


@pytest.mark.slow
def test_one_key_too_many_is_caught(tmp_path):
    source = (
        "plan = AscendAttention.__init__\n"
        "def late(self, span, mask):\n"
        "    if span.seq_len_bounds.slack:\n"
        "        lens = torch.minimum(span.seq_lens + 1, span.seq_len_bounds.device())\n"
        "        span = Span(**vars(span) | {'seq_lens': lens})\n"
        "    plan(self, span, mask)\n"
        "AscendAttention.__init__ = late\n"
    )
    variables = with_sabotage(tmp_path, "vllm_npu_spec.devices.ascend.attention", source)
    _, rows, _ = check("--only", "attention", **variables, NPU_SIM_SHARED_BLOCKS="1")
    with_slack = "slack_rows", "slack_window", "slack_mla", "long_mask", "mla_lse", "event_order"
    # The ways without task updates take slack rows in their eager steps.
    assert set(not_passed(rows)) == {*with_slack, "masked_attention", "sparse_mla"}


@pytest.mark.slow
def test_a_collective_that_one_rank_does_not_replay_is_caught(tmp_path):
    source = (
        "gather, first = Communicator.all_gather, []\n"
        "def stale(self, x, dim):\n"
        "    first.append(gather(self, x, dim))\n"
        "    return first[0 if self.rank == 1 else -1]\n"
        "Communicator.all_gather = stale\n"
    )
    variables = with_sabotage(tmp_path, "vllm_npu_spec.layers.communicator", source)
    _, rows, _ = check("--only", "collectives", **variables)
    assert not_passed(rows) == {"graph_collectives": "fail"}
    detail = rows["graph_collectives"]["detail"]
    assert "On the second card" in detail and "all-gather of replay 0" in detail


@pytest.mark.slow
def test_a_rope_that_dies_on_many_heads_is_caught(tmp_path):
    source = (
        "import os\n"
        "rope = AscendKernels.rope\n"
        "def narrow(self, positions, query, *rest):\n"
        "    if query.shape[1] > 42 * 128:\n"
        "        os.abort()\n"
        "    return rope(self, positions, query, *rest)\n"
        "AscendKernels.rope = narrow\n"
    )
    variables = with_sabotage(tmp_path, "vllm_npu_spec.devices.ascend.kernels", source)
    _, rows, _ = check("--only", "rope", "wide_rope", **variables)
    assert not_passed(rows) == {"wide_rope": "crash"}


@pytest.mark.slow
def test_stale_draft_lengths_are_caught_though_the_text_is_right(tmp_path):
    source = (
        "capture = AclGraph.capture\n"
        "def stale(self, work):\n"
        "    result = capture(self, work)\n"
        "    for task in self.graph_params['draft'].tasks:\n"
        "        task.lengths = lambda frozen=task.lengths(): frozen\n"
        "    return result\n"
        "AclGraph.capture = stale\n"
    )
    variables = with_sabotage(tmp_path, "vllm_npu_spec.devices.ascend.graph", source)
    _, rows, _ = check("--only", "event_order", "eager", "graph", **variables, **UNPROVED)
    assert not_passed(rows) == {"event_order": "fail", "graph": "fail"}
    assert "of drafts were accepted" in rows["graph"]["detail"]
