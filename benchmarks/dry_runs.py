"""The figures of docs/dry-run.md: `python benchmarks/dry_runs.py [NAME...]`.

Each line captures only the size that it is measured at, since a step does not depend on the others.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

MODELS = Path(__file__).parents[1] / "examples" / "dry-run"
SAMPLING = "--temperature 0.6 --top-k 20 --top-p 0.95"
SIXTEEN_CARDS = "--quantization ascend --enable-expert-parallel --max-num-batched-tokens 4096"
TWO_HOSTS = f"{SIXTEEN_CARDS} -tp 8 -dp 2 --nnodes 2 --max-model-len 32768"
GIB = 1 << 30


def line(model: str, batch: int, flags: str = "", method: str = "", k: int = 3) -> list[str]:
    sizes = json.dumps({"decode_cudagraph_capture_request_sizes": [batch]})
    words = ["--batch", str(batch), "vllm", "serve", str(MODELS / model), *flags.split()]
    words += ["--max-num-seqs", str(batch), "-cc", sizes]
    if method:
        head = MODELS / f"{model.removesuffix('-W4A8')}-{method}"
        spec = {"method": method, "num_speculative_tokens": k}
        spec |= {"model": str(head)} if head.exists() else {}
        words += ["--speculative-config", json.dumps(spec)]
    return words


LINES = {
    "Qwen3-8B": line("Qwen3-8B", 16, "", "eagle3"),
    "Qwen3-8B-LoRA": line("Qwen3-8B", 16, "--enable-lora --max-loras 8", "eagle3"),
    "Qwen3-8B-TP2": line("Qwen3-8B", 8, "-tp 2", "eagle3"),
    "Qwen3-32B-TP8": line("Qwen3-32B", 8, "-tp 8", "eagle3"),
    "Qwen3-8B-DFlash": line("Qwen3-8B", 16, "", "dflash", 15),
    "Qwen3-32B": line("Qwen3-32B", 64, "-tp 4", "eagle3"),
    "Qwen3.5-27B": line("Qwen3.5-27B", 16, "-tp 2", "mtp"),
    "Qwen3.5-27B-text": line("Qwen3.5-27B", 16, "-tp 2 --language-model-only", "mtp"),
    "DeepSeek-V3": line("DeepSeek-V3", 16, TWO_HOSTS, "mtp"),
    "Kimi-K2.5": line("Kimi-K2.5-W4A8", 16, TWO_HOSTS, "eagle3"),
    "GLM-5": line("GLM-5", 16, f"{SIXTEEN_CARDS} -tp 16 --max-model-len 40960", "mtp"),
    "Gemma3-27B": line("Gemma3-27B", 16, "-tp 2"),
    "Gemma3-27B-whole": line("Gemma3-27B", 16, "-tp 2 --disable-hybrid-kv-cache-manager"),
}


def dry_run(words: list[str]) -> dict:
    with tempfile.NamedTemporaryFile() as file:
        program = Path(sys.executable).with_name("vllm-npu-spec")
        command = [str(program), "dry-run", "--json", file.name, "--chip", "A3", *words]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.load(file)


def row(name: str, report: dict) -> str:
    memory, step = report["memory"], report["decode"]
    weights = sum(memory["split"].get(part, 0) for part in ("routed experts", "other weights"))
    cells = (
        *(name, report["ranks"], report["batch"], f"{weights / GIB:.1f}"),
        *(f"{memory['cache_tokens']:,}", f"{step['launches']:,}"),
        *(f"{step['launches_a_layer']:.1f}", f"{step['mean_task_updates']:.1f}"),
        f"{step['bytes'] / sum(step['floor'].values()):.2f}",
        *(f"{step['estimate']['A3'][key]:.1f}" for key in ("host_ms", "step_ms")),
    )
    return "| " + " | ".join(map(str, cells)) + " |"


if __name__ == "__main__":
    for name in sys.argv[1:] or LINES:
        print(row(name, dry_run([*SAMPLING.split(), *LINES[name]])), flush=True)
