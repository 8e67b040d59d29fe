"""Fetches the real torch-npu wheel and builds stand-ins for the CANN libraries it links to.

Never imports torch: the process that calls this only starts others.
"""

import fcntl
import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

REQUIREMENT = "torch-npu==2.14.0"

_EMPTY_LIBRARIES = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "atb")
_CANN_SYMBOL = re.compile(r"acl|rt[A-Z]|Msprof|_ZN3atb")

# Every other CANN function fails with 100000. A null error message would be dereferenced.
_ANSWERS = {
    "aclGetRecentErrMsg": 'const char *aclGetRecentErrMsg(void) { return ""; }',
    "aclrtGetSocName": 'const char *aclrtGetSocName(void) { return "Ascend910B3"; }',
    "aclrtGetDeviceCount": "int aclrtGetDeviceCount(unsigned *n) { *n = 0; return 0; }",
}

# A CUDA build of torch and libtorch_npu.so both register these allocator options while they
# load, and the second registration aborts the process. The class is declared here because
# only the mangled name matters, and torch's headers are slow to compile.
_FREE_ALLOCATOR_KEYS = """
#include <string>
#include <unordered_set>
namespace c10::CachingAllocator {
struct AcceleratorAllocatorConfig { static std::unordered_set<std::string>& getMutableKeys(); };
}
__attribute__((constructor)) static void free_keys() {
  auto& keys = c10::CachingAllocator::AcceleratorAllocatorConfig::getMutableKeys();
  keys.erase("pinned_reserve_segment_size_mb");
  keys.erase("per_process_memory_fraction");
}
"""


class SetupError(RuntimeError):
    """The rig cannot be set up on this host."""


def install() -> tuple[Path, Path]:
    """Returns the folder that holds `torch_npu` and the folder of stand-in libraries."""
    if sys.platform != "linux":
        raise SetupError("npu-sim needs Linux, the only system that torch-npu is built for")

    tag = f"{REQUIREMENT.replace('==', '-')}-{sys.implementation.cache_tag}-{platform.machine()}"
    home = _cache_home() / "vllm-npu-spec" / "npu-sim" / tag
    wheel = home / "wheel"
    libraries = home / f"lib-{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]}"
    if not (os.path.exists(wheel) and os.path.exists(libraries)):
        if missing := [tool for tool in ("gcc", "g++", "nm") if not shutil.which(tool)]:
            raise SetupError(
                f"npu-sim builds stand-in libraries and cannot find {', '.join(missing)} on PATH. "
                "On Debian or Ubuntu, install build-essential."
            )
        try:
            home.mkdir(parents=True, exist_ok=True)
            with open(home / "lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                _make_once(wheel, _fetch)
                _make_once(libraries, lambda folder: _build(wheel / "torch_npu", folder))
        except OSError as error:
            raise SetupError(
                f"npu-sim cannot set itself up in {home}: {error}. "
                "Set XDG_CACHE_HOME to a folder that you can write to."
            ) from error
    return wheel, libraries


def _cache_home() -> Path:
    """The XDG specification says to ignore a relative path."""
    chosen = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return chosen if chosen.is_absolute() else Path.home() / ".cache"


def _make_once(folder: Path, fill: Callable[[Path], None]) -> None:
    """The folder gets its name only when it is complete, so an interrupted run starts over."""
    if folder.exists():
        return
    partial = folder.with_name(folder.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    fill(partial)
    partial.rename(folder)


def _fetch(folder: Path) -> None:
    if uv := os.environ.get("UV") or shutil.which("uv"):
        installer = [uv, "pip", "install", "--python", sys.executable]
    elif importlib.util.find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    else:
        raise SetupError(f"npu-sim needs uv or pip to fetch {REQUIREMENT}, and found neither")
    _run(*installer, "--no-deps", "--target", folder, REQUIREMENT)


def _build(package: Path, folder: Path) -> None:
    binaries = [*package.glob("lib/*.so"), *package.glob("_C*.so")]
    listing = _run("nm", "-D", "--undefined-only", *binaries)
    names = {name for name in re.findall(r" U (\w+)", listing) if _CANN_SYMBOL.match(name)}
    stubs = [f"int {name}(void) {{ return 100000; }}" for name in sorted(names - set(_ANSWERS))]
    _compile(folder, "ascendcl", "c", "\n".join([*stubs, *_ANSWERS.values()]))
    for name in _EMPTY_LIBRARIES:
        _compile(folder, name, "c", "")
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SetupError("npu-sim needs torch, which is not installed")
    torch = Path(spec.origin).parent
    flags = ["-std=c++17", f"-L{torch / 'lib'}", "-lc10"]
    _compile(folder, "free_allocator_keys", "c++", _FREE_ALLOCATOR_KEYS, *flags)


def _compile(folder: Path, name: str, language: str, source: str, *flags: str) -> None:
    compiler = "gcc" if language == "c" else "g++"
    output = [f"-Wl,-soname,lib{name}.so", "-o", str(folder / f"lib{name}.so")]
    _run(compiler, "-shared", "-fPIC", "-x", language, "-", *output, *flags, stdin=source)


def _run(*command: str | Path, stdin: str = "") -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise SetupError(f"npu-sim set-up failed at `{' '.join(words)}`:\n{done.stderr}")
    return done.stdout
