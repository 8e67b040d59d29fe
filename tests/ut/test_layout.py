"""The package's own rules: imports point one way, and hardware and vLLM stay behind their seams."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import vllm

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "vllm_npu_spec"
ORDER = [
    *("tools", "__init__", "platform", "worker", "adapter", "training", "runner", "lora"),
    *("spec_decode", "sampling"),
    *("proof", "loading", "models", "layers", "cache", "state", "devices", "ops"),
    *("decisions", "ranks", "log", "aliases"),
]
# `tests/e2e/adapter/test_workarounds.py` says when each file can do without them.
PRIVATE_MEMBERS = {
    "adapter/sessions.py": "_handle_stopped_request _update_request_as_session _holds_kv_blocks "
    "_handle_blocked_waiting_request _free_request_blocks _refresh_queued_workload",
    "adapter/server/metrics.py": "_api_process_count",
    "adapter/connectors/verified.py": "_kv_cache_manager _vllm_config _get_connector_metadata",
    "adapter/connectors/nixl.py": "_ensure_handshake _background_nixl_handshake _handshake_data "
    "_read_blocks_for_req _connector_metadata",
    "adapter/connectors/mooncake_worker.py": "_memory_regions _on_transfer_dropped _tp_size "
    "_expired_transfer_ids _handle_failed_recv _build_transfer_params _get_sender_transfer_plan "
    "_prepare_transfer_regions _producer_cache_is_replicated _remember_peer_layout",
    "adapter/snapshots.py": "_clip_prefill_chunk_end _get_num_evictable_blocks _insert_block_hash",
}
TREES = {p.relative_to(PACKAGE): ast.parse(p.read_text()) for p in PACKAGE.rglob("*.py")}


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = [(path, name) for path, tree in TREES.items() for name in imports_of(tree)]


def is_in(path, *folders):
    return any(path.is_relative_to(folder) for folder in folders)


def file_of(name):
    """The package's file that an imported name comes from."""
    _, *parts = name.split(".")
    for end in range(len(parts), 0, -1):
        for path in (Path(*parts[:end]).with_suffix(".py"), Path(*parts[:end], "__init__.py")):
            if path in TREES:
                return path
    return Path("__init__.py")


OWN = [(path, file_of(name)) for path, name in IMPORTS if name.startswith("vllm_npu_spec.")]


def test_imports_point_down():
    def rank(path):
        return ORDER.index(path.parts[0].removesuffix(".py"))

    assert [(path, used) for path, used in OWN if rank(used) < rank(path)] == []


def test_there_is_no_import_cycle():
    graph = TopologicalSorter()
    for path, used in OWN:
        graph.add(path, used)
    graph.prepare()  # It raises with the cycle.


def test_only_the_ascend_device_imports_torch_npu():
    users = {path.parent for path, name in IMPORTS if name.startswith("torch_npu")}
    assert {path for path in users if not is_in(path, "tools")} == {Path("devices/ascend")}


def test_the_simulator_and_the_engine_do_not_know_each_other():
    assert [
        used for path, used in OWN if is_in(path, "tools/sim") and not is_in(used, "tools/sim")
    ] == []
    assert [path for path in mentions(".", "npu.sim") if not is_in(path, "tools")] == []


def mentions(folder, pattern):
    files = (path for path in TREES if is_in(path, folder))
    return [p for p in files if re.search(pattern, (PACKAGE / p).read_text(), re.IGNORECASE)]


def test_the_runner_names_no_family_and_no_drafter():
    names = "llama|qwen|deepseek|glm|kimi|minimax|gemma|eagle|mtp|dflash|dspark|n-?gram"
    assert mentions("models", names) and mentions("runner", names) == []


def test_only_the_edge_knows_vllms_scheduler_and_outputs():
    edge = "vllm.v1.core", "vllm.v1.outputs", "vllm.v1.request"
    users = {path for path, name in IMPORTS if name.startswith(edge)}
    assert users and [p for p in users if not is_in(p, "adapter", "worker.py", "tools")] == []


def test_only_the_adapter_touches_vllms_process():
    hooks = r"signal\.signal|excepthook|addFilter|atexit|middleware=|\.f_back"
    found = {str(path) for path in mentions(".", hooks) if not is_in(path, "tools")}
    assert found == {"adapter/callers.py", "adapter/server/startup.py"}


def private_names(tree):
    """Those that a file reads or overrides without making them, and those that it imports."""
    nodes = list(ast.walk(tree))
    members = [node for node in nodes if isinstance(node, ast.Attribute)]
    made = {n.attr for n in members if ast.unparse(n.value) == "self" and type(n.ctx) is ast.Store}
    made |= {n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
    methods = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    on_others = {n.attr for n in members if ast.unparse(n.value) not in ("self", "cls")}
    used = {n.attr for n in members}
    called = used | {node.id for node in nodes if isinstance(node, ast.Name)}
    names = (used - methods | on_others | methods - called) - made
    names |= {name.rpartition(".")[2] for name in imports_of(tree) if name.startswith("vllm.")}
    return {name for name in names if re.match("_[a-zA-Z]", name)}


# Unrelated classes of vLLM have these too.
OURS = {"_live", "_project", "_store", "_launch", "_select"}
FOR_SUBCLASSES = {"_start", "_stop"}  # abstract methods of its profiler


def test_vllms_private_members_are_used_only_where_listed():
    sources = (
        path.read_text(encoding="utf-8") for path in Path(vllm.__file__).parent.rglob("*.py")
    )
    theirs = {
        name for text in sources for name in re.findall(r"(?:def |self\.|^ *)(_\w+)", text, re.M)
    }
    theirs -= {"_replace", "_asdict", "_fields", "_make", "_exit"}  # Python's
    theirs -= {"_parameters", "_get_backend"}  # torch's
    theirs -= OURS | FOR_SUBCLASSES
    found = {
        str(path): names
        for path, tree in TREES.items()
        # The dry run takes the place of a card and a cluster, in a process of its own.
        if not is_in(path, "tools/sim", "tools/dry_run") and (names := private_names(tree) & theirs)
    }
    assert found == {path: set(names.split()) for path, names in PRIVATE_MEMBERS.items()}


def test_tests_share_code_only_through_the_helpers():
    trees = {path: ast.parse(path.read_text()) for path in (ROOT / "tests").rglob("*.py")}
    shared = ("tests.e2e", "tests.ut")
    assert [p for p, tree in trees.items() for n in imports_of(tree) if n.startswith(shared)] == []
