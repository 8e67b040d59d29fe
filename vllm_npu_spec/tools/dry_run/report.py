"""The figures of a dry run, as plain data. Sizes are in bytes, for one card."""

import shlex
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.config import VllmConfig

from vllm_npu_spec.tools.dry_run import parts
from vllm_npu_spec.tools.dry_run.dispatch import COLLECTIVE, KERNEL, TRANSFER, Launch

COUNT = "This is a count, never a timing: nothing ran on an NPU."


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
    share = None if cache.kv_cache_memory_bytes else cache.resolved_gpu_memory_utilization
    prefill = max(executor.steps, key=lambda step: (step.prompt_tokens, len(step.launches)))
    return {
        "line": shlex.join(options.line),
        "notes": [COUNT, *notes],
        "ranks": config.parallel_config.world_size_across_dp,
        "layers": config.model_config.get_total_num_hidden_layers(),
        "batch": batch,
        "context": context,
        "graphs": executor.collective_rpc("graph_stats")[0]["graphs"],
        "memory": {
            "card": card,
            "allowed": int(card * share) if share else card,
            "split": dict(executor.split.most_common()),
            "peaks": executor.peaks,
            "cache_tokens": cache_tokens(config),
        },
        "prefill": _step(prefill, config),
        "decode": _step(executor.steps[-1], config),
    }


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
