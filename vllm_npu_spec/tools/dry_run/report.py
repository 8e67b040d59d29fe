"""The figures of a dry run, as plain data. Sizes are in bytes, for one card."""

import math
import shlex
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.config import VllmConfig

from vllm_npu_spec.tools.dry_run import estimate, parts
from vllm_npu_spec.tools.dry_run.dispatch import COLLECTIVE, KERNEL, TRANSFER, Launch

COUNT = "These are counts, and estimates from them: nothing ran on an NPU."
STEADY_STEPS = 480


class Step(NamedTuple):
    requests: int
    tokens: int
    prompt_tokens: int
    launches: list[Launch]


def cache_tokens(config: VllmConfig) -> int:
    return config.cache_config.kv_cache_size_tokens


def build(
    options: Namespace,
    notes: list[str],
    config: VllmConfig,
    executor: Any,
    batch: int,
    context: int,
) -> dict:
    card, cache = executor.device.card.total(), config.cache_config
    share, worker = cache.resolved_gpu_memory_utilization, executor.driver_worker.worker
    decode = _step(executor.steps[-1], config) | _decode(
        executor.steps[-1], worker, options, context
    )
    decode["floor"]["state"] = 2 * batch * _state_bytes(worker)
    prefill = max(executor.steps, key=lambda step: (step.prompt_tokens, len(step.launches)))
    return {
        "line": shlex.join(options.line),
        "notes": [COUNT, *notes],
        "ranks": config.parallel_config.world_size_across_dp,
        "layers": config.model_config.get_total_num_hidden_layers(),
        "batch": batch,
        "context": context,
        "max_model_len": config.model_config.max_model_len,
        **{key: worker.graph_stats()[key] for key in ("graphs", "ways")},
        "memory": {
            "card": card,
            "allowed": card if cache.kv_cache_memory_bytes else int(card * share),
            "share": share,
            "split": dict(executor.split.most_common()),
            "peaks": executor.peaks,
            "cache_tokens": cache_tokens(config),
        },
        "prefill": _step(prefill, config),
        "decode": decode,
    }


def _state_bytes(worker: Any) -> int:
    """Of one request's recurrent state, which a step must read once and write once."""
    kept = (layer.per_row.get("states") for layer in worker.cache.layers.values())
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in kept if each)


def _decode(step: Step, worker: Any, options: Namespace, context: int) -> dict:
    launcher, k = worker.runner.launcher, step.tokens // step.requests - 1
    size = launcher.graphs.padded_size(step.requests)
    batch = launcher.decode_batch(size or step.requests, k)
    steps = min(STEADY_STEPS, (worker.model_config.max_model_len - context) // (k + 1))
    updates = _mean_updates(launcher.graphs.tasks_of(size, k), batch, steps) if size else 0
    host = estimate.STEP + estimate.host_seconds(step.launches, updates)
    overlaps = worker.scheduler_config.async_scheduling and not launcher.waits_before(batch)
    estimates = {}
    for name, chip in estimate.CHIPS.items():
        by_part: defaultdict[str, float] = defaultdict(float)
        by_kind: defaultdict[str, float] = defaultdict(float)
        for launch in step.launches:
            ms = 1000 * estimate.device_seconds(launch, chip)
            by_part[launch.part] += ms
            by_kind[_kind(launch)] += ms
        device = sum(by_part.values())
        step_ms = max(device + (0 if overlaps else 1000 * estimate.STEP), 1000 * host)
        estimates[name] = {"device_ms": device, "host_ms": 1000 * host, "step_ms": step_ms}
        if options.acceptance is not None:
            estimates[name]["token_ms"] = step_ms / sum(options.acceptance**n for n in range(k + 1))
        estimates[name] |= {"by_part": dict(by_part), "by_kind": dict(by_kind)}  # type: ignore[dict-item]
    return {"mean_task_updates": updates, "estimate": estimates}


def _mean_updates(tasks: list[Any], batch: Any, steps: int) -> float:
    """Over a steady run in which every draft stands, and lengths therefore grow fastest."""
    held, updates = {task.lengths: task.lengths() for task in tasks}, 0
    for _ in range(steps):
        batch.host_inputs[2] += batch.k + 1
        before, held = held, {source: source() for source in held}
        updates += sum(not t.is_steady or held[t.lengths] != before[t.lengths] for t in tasks)
    return updates / max(1, steps)


def _kind(launch: Launch) -> str:
    traffic = launch.operation.traffic
    if traffic.ranks or traffic.attends:
        return "collectives" if traffic.ranks else "attention"
    return "matmuls" if traffic.weights else "other"


def _step(step: Step, config: VllmConfig) -> dict:
    kernels, collectives, transfers = (
        [launch for launch in step.launches if launch.operation.kind == kind]
        for kind in (KERNEL, COLLECTIVE, TRANSFER)
    )
    traffic = [launch.operation.traffic for launch in kernels]
    depth = config.model_config.get_total_num_hidden_layers()

    def a_layer(launches: list[Launch]) -> float:
        return sum(launch.part == parts.LAYERS for launch in launches) / depth

    return {
        "requests": step.requests,
        "tokens": step.tokens,
        "launches": len(kernels),
        "launches_a_layer": a_layer(kernels),
        "collectives": len(collectives),
        "collectives_a_layer": a_layer(collectives),
        "collective_bytes": _moved(collectives),
        "host_copies": len(transfers),
        "task_updates": sum(launch.updated for launch in kernels),
        "bytes": _moved(kernels),
        "floor": {"weights": sum(t.weights for t in traffic), "kv": sum(t.kv for t in traffic)},
        "sampler_passes": _sampler_passes(kernels, config.model_config.get_vocab_size()),
        "by_part": _totals(kernels, lambda launch: {"part": launch.part}),
        "by_operator": _totals(kernels, lambda launch: {"operator": launch.operation.name}),
        "by_line": _totals(kernels, _place),
        "by_collective": _totals(collectives, lambda launch: {"operator": launch.operation.name}),
        "off_ai_cores": _totals(
            [launch for launch in kernels if launch.operation.off_cores],
            lambda launch: _place(launch) | {"why": launch.operation.off_cores},
        ),
    }


def _place(launch: Launch) -> dict:
    return {"operator": launch.operation.name, "line": launch.line}


def _moved(launches: list[Launch]) -> int:
    return sum(launch.operation.traffic.moved for launch in launches)


def _totals(launches: list[Launch], labels: Callable[[Launch], dict]) -> list[dict]:
    """A row for each set of labels, with the most bytes first."""
    groups = defaultdict(list)
    for launch in launches:
        groups[tuple(labels(launch).items())].append(launch)
    rows = [dict(key, launches=len(group), bytes=_moved(group)) for key, group in groups.items()]
    return sorted(rows, key=lambda row: -row["bytes"])


def _sampler_passes(kernels: list[Launch], vocab: int) -> float:
    """One pass reads or writes the step's logits once, in float32."""
    sampler = [launch for launch in kernels if launch.part == parts.SAMPLER]
    shapes = (launch.operation.first_input for launch in sampler)
    rows = next(shape[0] for shape in shapes if shape[1:] == (vocab,))
    return _moved(sampler) / (rows * vocab * 4)
