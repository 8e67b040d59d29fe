"""Settle the ways of an engine: from the store, or by trying each. All ranks get the same."""

import os
from collections.abc import Sequence
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from vllm.config import VllmConfig
from vllm.distributed import get_world_group
from vllm.utils.network_utils import get_distributed_init_method, get_ip, get_open_port

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.decisions import Decisions
from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.log import logger
from vllm_npu_spec.ops.ways import ANY_SIZE, Way, Ways
from vllm_npu_spec.proof import store
from vllm_npu_spec.proof.cases import cases_of
from vllm_npu_spec.proof.examiner import Examiner, Question, Verdict, examine
from vllm_npu_spec.proof.ranking import fastest

TIMED_SIZES = 1, 8, 64  # segments, each replaced by the nearest that has a graph


def choose_ways(device: Device, config: VllmConfig, models: Sequence[VllmModule]) -> None:
    if not device.offers:
        return
    proof = Proof(device, config, models)
    ways = proof.unproved() if not proof.decisions.proof_seconds else proof.stored_or_new()
    device.kernels.ways = ways
    if ways.uses("travel", "dispatch"):  # Under data parallelism, all ranks share the experts.
        device.kernels.expert_group = torch.distributed.new_group()


class Proof:
    def __init__(self, device: Device, config: VllmConfig, models: Sequence[VllmModule]) -> None:
        self.device, self.config, self.decisions = device, config, Decisions.of(config)
        found = cases_of(models, config)
        self.cases = {work: found[work] for work in device.offers if work in found}
        self.ways = {work: self._on_offer(work) for work in self.cases}
        graphs = self.decisions.graph_sizes or (1, config.scheduler_config.max_num_seqs)
        nearest = (min(graphs, key=lambda n: max(n / size, size / n)) for size in TIMED_SIZES)
        self.sizes = tuple(sorted(set(nearest)))

    def _on_offer(self, work: str) -> list[Way]:
        if work == "lengths" and not self.decisions.slack:
            return [Way("ahead")]
        offered = self.device.offers[work].ways
        ways = [way for way in offered if all(way.suits(sizes) for sizes, _ in self.cases[work])]
        ways = [way for way in ways if self.decisions.fused or not way.fused]
        ways = [way for way in ways if (work, way.name) in self.decisions.pinned_ways] or ways
        if preferred := [way for way in ways if (work, way.name) in self.decisions.preferred_ways]:
            return [
                way._replace(last_resort=True) for way in ways if way not in preferred
            ] + preferred
        return ways

    def unproved(self) -> Ways:
        return Ways({work: [(ANY_SIZE, ways[-1].name)] for work, ways in self.ways.items()})

    def stored_or_new(self) -> Ways:
        if not self.device.binding.holds_values:
            return Ways(self._prove("", None)[0].ways)
        setting = store.digest(self._from_all(self._setting()))
        path, is_first = store.path_of(setting), get_world_group().rank == 0
        record, *others = self._from_all(store.read(path))
        if record is None or any(other != record for other in others):
            card = self.device.card_index()
            with closing(Examiner(card, self.decisions.proof_seconds)) as examiner:
                record, lasts = self._prove(setting, examiner)
            try:
                if lasts:
                    store.write(record)
            except OSError as error:
                logger.warning("Each start will prove the kernels: %s. Set VLLM_CACHE_ROOT.", error)
        if is_first:
            for work, faults in record.faults.items():
                for way, fault in faults.items():
                    if fault:
                        logger.warning("Dropped the way %r of %s, which %s", way, work, fault)
            logger.info("The verdicts on this card's kernels are in %s.", path)
        return Ways(record.ways)

    def _setting(self) -> str:
        """Everything that a verdict depends on, with the plugin's own kernels and trials."""
        device, package = self.device, Path(__file__).parents[1]
        folders = (package / name for name in ("ops", "devices", "proof"))
        code = [
            path.read_text(encoding="utf-8") for f in folders for path in sorted(f.rglob("*.py"))
        ]
        software = device.versions(), torch.__version__, metadata.version("vllm"), code
        visible = os.environ.get(device.visible_devices_variable), os.environ.get("HCCL_BUFFSIZE")
        card = device.chip_name(), device.card_index(), visible
        names = {work: [way[:3] for way in ways] for work, ways in self.ways.items()}
        steps = self.config.model_config.dtype, self.config.num_speculative_tokens, self.sizes
        return store.digest([card, software, self.cases, names, steps])

    def _from_all(self, value: Any) -> list[Any]:
        group = get_world_group()
        if group.world_size == 1 or not self.device.binding.holds_values:
            return [value]
        values = [None] * group.world_size
        torch.distributed.all_gather_object(values, value, group=group.cpu_group)
        return values

    def _prove(self, setting: str, examiner: Examiner | None) -> tuple[store.Record, bool]:
        """The record, and whether it will hold at the next start."""
        verdicts: dict[str, dict[str, Verdict]] = {}
        chosen = Ways()
        quiet = not (
            examiner and get_world_group().rank == 0 and self.config.load_config.use_tqdm_on_load
        )
        for work in tqdm(self.cases, desc="Proving kernels (first start only)", disable=quiet):
            tried = verdicts[work] = {}
            for way in sorted(self.ways[work], key=lambda way: way.last_resort):
                if not (way.last_resort and _right(tried)):
                    tried[way.name] = self._verdict(work, way, chosen, examiner)
            if not _right(tried):
                faults = "; ".join(f"{way!r} {each.fault}" for way, each in tried.items())
                raise ValueError(
                    f"This card has no right way to do the model's {work}: {faults}. Run "
                    "`vllm-npu-spec check`, and update the card's software."
                )
            chosen = self._choose(verdicts)
        record = store.Record(
            model=self.config.model_config.model,
            setting=setting,
            faults={w: {way: v.fault for way, v in each.items()} for w, each in verdicts.items()},
            seconds={w: {way: v.device for way, v in each.items()} for w, each in verdicts.items()},
            sizes=list(self.sizes),
            ways=chosen,
        )
        return record, not any(v.is_passing for each in verdicts.values() for v in each.values())

    def _verdict(self, work: str, way: Way, chosen: Ways, examiner: Examiner | None) -> Verdict:
        """A fault on any rank counts for all, and so does the slowest time."""
        dtype, rows = self.config.model_config.dtype, self.config.num_speculative_tokens + 1
        sizes = () if way.last_resort else self.sizes  # It has no rival to be timed against.
        question = Question(work, way.name, self.cases[work], chosen, dtype, rows, sizes)
        if examiner is None:
            try:
                return examine(question)
            except RuntimeError as error:
                return Verdict(f"fails: {error}")
        ranks = self._from_all(examiner.ask(question, self._group() if work == "travel" else None))
        for rank, verdict in enumerate(ranks):
            if verdict.fault:
                where = f" (on rank {rank})" if len(ranks) > 1 else ""
                return verdict._replace(fault=verdict.fault + where)
        device, host = [each.device for each in ranks], [each.host for each in ranks]
        return Verdict(None, _slowest(device), _slowest(host))

    def _group(self) -> dict[str, Any]:
        world = get_world_group()
        address = self._from_all(get_distributed_init_method(get_ip(), get_open_port()))[0]
        return {"init_method": address, "rank": world.rank, "world_size": world.world_size}

    def _choose(self, verdicts: dict[str, dict[str, Verdict]]) -> Ways:
        right = {work: _right(tried) for work, tried in verdicts.items()}
        # Three of these repeat the work of others, and an eager step has its own pace.
        counted = right.keys() - {"lengths", "eager_attention", "shared_experts", "travel"}
        step = [
            sum(
                min(
                    (each.device[i] or 0 for each in right[work].values() if each.device), default=0
                )
                for work in counted
            )
            for i in range(len(self.sizes))
        ]
        chosen = Ways()
        for work, ways in right.items():
            offer = self.device.offers[work]
            if offer.sets_layout:
                ways = dict([[*ways.items()][-1]])
            chosen[work] = fastest(ways, self.sizes, step, offer.by_size)
        return chosen


def _right(verdicts: dict[str, Verdict]) -> dict[str, Verdict]:
    return {way: verdict for way, verdict in verdicts.items() if not verdict.fault}


def _slowest(ranks: list[list[float | None]]) -> list[float | None]:
    return [None if None in times else max(times) for times in zip(*ranks, strict=True)]
