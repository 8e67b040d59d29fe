"""The dry run's estimate against published decode steps: `python benchmarks/published_steps.py`.

docs/dry-run.md names the sources. They ran other engines, so this is no test of the plugin's speed.
"""

from statistics import median

from dry_runs import dry_run, line

W8A8 = "--quantization ascend"
EXPERTS = f"{W8A8} --enable-expert-parallel"
# The chip, the keys of a request, the line with a data-parallel rank's batch, and the step in ms.
STEPS = [
    ("A3", 200, line("Qwen3-8B", 1), 15.48),
    ("A3", 200, line("Qwen3-8B", 1, W8A8), 10.46),
    ("A2", 1536, line("Qwen3-8B", 32, "-tp 2"), 15.41),
    ("A3", 4800, line("Qwen3-32B", 4, "-tp 16"), 15.4),
    ("A3", 3900, line("MiniMax-M2", 12, f"{EXPERTS} -tp 8 -dp 2"), 22.27),
    ("A3", 4200, line("DeepSeek-V3", 6, f"{EXPERTS} -dp 32", "mtp"), 70.85),  # with an int8 cache
    ("A3", 4250, line("Kimi-K2.5-W4A8", 16, f"{EXPERTS} -tp 4 -dp 4", "eagle3"), 61.17),
    ("A3", 8500, line("Kimi-K2.5-W4A8", 5, f"{EXPERTS} -tp 4 -dp 4", "eagle3"), 64.38),
    ("A3", 65536, line("GLM-5", 2, f"{EXPERTS} -dp 32", "mtp"), 71.59),
    ("A3", 4250, line("Qwen3.5-27B", 1, f"{W8A8} -tp 2", "mtp"), 27.33),
]

if __name__ == "__main__":
    errors = []
    for chip, keys, words, published in STEPS:
        # A roomy card, since only the step counts here.
        options = ["--chip", chip, "--context", str(keys), "--card-gib", "256"]
        limits = ["--max-model-len", str(keys + 2048), "--kv-cache-memory-bytes", str(32 << 30)]
        report = dry_run([*options, *words, *limits])
        estimate = report["decode"]["estimate"][chip]["step_ms"]
        errors.append(estimate / published - 1)
        name, cards = words[4].rpartition("/")[2], f"{report['ranks']:3} x {chip}"
        print(f"{name:<16}{cards} {published:6.1f} {estimate:6.1f} {errors[-1]:+.0%}", flush=True)
    print(f"median error {median(map(abs, errors)):.0%}, worst {max(errors, key=abs):+.0%}")
