"""Run a step, as a graph replay where one fits and eagerly otherwise."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tqdm import tqdm
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import is_global_first_rank

from vllm_npu_spec.decisions import Decisions
from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.log import logger
from vllm_npu_spec.runner.graphs import CapturedGraphs, GraphKey
from vllm_npu_spec.runner.step import Outcome, Step
from vllm_npu_spec.sampling.variant import Variant, captured_variants
from vllm_npu_spec.state.batch import Batch


class Launch(NamedTuple):
    batch: Batch
    replay: bool  # whether the batch has a graph
    needs_drafts: bool = True  # A graph always drafts; an eager step only if they will be read.
    has_prefill: bool = False  # on any of the ranks that step together


class Launcher:
    stale_graphs = False
    has_new_weights = False  # since the last step that had requests
    waiting_update: Callable[[], None] | None = None  # to apply once all ranks have theirs
    has_unfit_peer = False  # in the last step, among the ranks that share experts

    def __init__(self, device: Device, config: VllmConfig, step: Step) -> None:
        self.device, self.config, self.step = device, config, step
        self.graphs: CapturedGraphs[Outcome] = CapturedGraphs(device)
        self.decisions = Decisions.of(config)
        self._vocab = config.model_config.get_vocab_size()
        self.unfitness: Callable[[], str] = str  # why this rank's weights must not generate
        self._decode_batches: dict[tuple[int, int], Batch] = {}

    def decode_batch(self, size: int, k: int) -> Batch:
        """Always the same object: a graph reads its tensors."""
        if (size, k) not in self._decode_batches:
            waits = self.device.kernels.ways.of("lengths", size) == "wait"
            slack = 0 if waits else self.decisions.slack
            self._decode_batches[size, k] = Batch.build(self.device, k, size, [], slack)
        return self._decode_batches[size, k]

    def waits_before(self, batch: Batch) -> bool:
        """For the last step, whose lengths the scheduler has not read."""
        return self.decisions.waits or batch.slack < self.decisions.slack

    def run(self, launch: Launch, variant: Variant) -> Outcome:
        batch = launch.batch
        if not launch.replay:
            return self.step(batch, variant, {}, launch.needs_drafts)
        variant = min(each for each in self._variants(batch.size, batch.k) if variant in each)
        outcome = self.graphs.replay(GraphKey(batch.size, batch.k, variant))
        if self.decisions.eager_drafter:
            self.step.draft(batch, variant, outcome, {}, needs_drafts=True)
        return outcome

    def _variants(self, size: int, k: int) -> list[Variant]:
        """Adaptive drafting's smaller steps go without those that only save passes."""
        is_spared = self.decisions.adaptive and k < self.decisions.draft_counts[-1]
        logits = 0 if is_spared else size * (k + 1) * self._vocab
        return captured_variants(logits, self.device.kernels.skips_rows)

    def warm_up(self, batch: Batch, variant: Variant) -> Outcome:
        """Run eagerly on the padding row, which touches no block."""
        batch.fill(self.device, [], self.step.rows.padding)
        return self.step(batch, variant, {})

    def graph_keys(self) -> list[GraphKey]:
        """Largest first, so that the others fit in the memory that it leaves."""
        sizes, counts = self.decisions.graph_sizes, self.decisions.draft_counts
        keys = [
            GraphKey(n, k, each) for n in sizes for k in counts for each in self._variants(n, k)
        ]
        return sorted(keys, reverse=True)

    def capture(self, key: GraphKey) -> None:
        batch = self.decode_batch(key.size, key.k)
        batch.fill(self.device, [], self.step.rows.padding)
        work = self.step.verify if self.decisions.eager_drafter else self.step
        try:
            self.graphs.capture(key, partial(work, batch, key.variant))
        except RuntimeError as error:
            raise RuntimeError(
                f"Capturing the graph for {key.size} requests failed, after {len(self.graphs)} "
                f"others: {error}\nIf the device ran out of memory, streams or events, lower "
                "--max-cudagraph-capture-size or --gpu-memory-utilization. --enforce-eager "
                "turns graphs off."
            ) from error

    def capture_all(self) -> None:
        keys = self.graph_keys()
        if not keys:
            return
        if self.decisions.eager_drafter:
            logger.warning(
                "enforce_eager in the speculative config forfeits the single replay: only the "
                "target is captured, and every draft pass is launched from Python."
            )
        self.warm_up(self.decode_batch(1, keys[0].k), Variant.FULL)
        started, used = time.perf_counter(), self.device.used_bytes()
        quiet = not (is_global_first_rank() and self.config.load_config.use_tqdm_on_load)
        for key in tqdm(keys, desc="Capturing decode graphs", disable=quiet):
            self.capture(key)
        logger.info(
            "Captured %d graphs for batches of %s segments with %s drafts in %.1f s; they take "
            "%.0f MiB.",
            len(keys),
            self.graphs.sizes,
            list(self.decisions.draft_counts),
            time.perf_counter() - started,
            max(0, self.device.used_bytes() - used) / 2**20,
        )

    def capture_again(self) -> None:
        self.device.synchronize()
        self.drop_graphs()
        self.device.release_graphs()
        self.capture_all()
        self.stale_graphs = False

    def drop_graphs(self) -> None:
        self.graphs = CapturedGraphs(self.device)
