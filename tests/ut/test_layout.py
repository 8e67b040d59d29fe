"""The package's own rules: imports point one way, and hardware stays behind its seam."""

import ast
import re
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "vllm_npu_spec"
ORDER = [
    *("cli", "__init__", "platform", "frontend", "worker", "registration", "deciding"),
    *("connectors", "runner"),
    *("spec_decode", "sampling", "quantization", "models", "layers", "attention", "state"),
    *("config", "devices", "decisions", "log", "aliases"),
]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = [(p.relative_to(PACKAGE), name) for p in PACKAGE.rglob("*.py") for name in imports_of(p)]


def test_imports_point_down():
    upward = [
        (str(path), name)
        for path, name in IMPORTS
        if name.startswith("vllm_npu_spec.")
        and name.split(".")[1] in ORDER[: ORDER.index(path.parts[0].removesuffix(".py"))]
    ]
    assert upward == []


def test_only_the_ascend_device_imports_torch_npu():
    users = {path.parent for path, name in IMPORTS if name.startswith("torch_npu")}
    assert users == {Path("devices/ascend")}


def mentions(folder, pattern):
    files = (PACKAGE / folder).rglob("*.py")
    return [path.name for path in files if re.search(pattern, path.read_text(), re.IGNORECASE)]


def test_the_runner_names_no_family_and_no_drafter():
    names = "llama|qwen|deepseek|glm|kimi|minimax|gemma|eagle|mtp|dflash|dspark|n-?gram"
    assert mentions("models", names) and mentions("runner", names) == []


def test_no_product_code_knows_the_simulator():
    assert mentions(".", "npu.sim") == []
