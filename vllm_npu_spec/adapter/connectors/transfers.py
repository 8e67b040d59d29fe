"""A worker's side of a KV connector: show it the cache, and call it around each step."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, MLAAttentionSpec
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from vllm_npu_spec.adapter.connectors.marks import Marks
from vllm_npu_spec.adapter.connectors.requirements import peer_requirements
from vllm_npu_spec.cache.pool import Cache
from vllm_npu_spec.log import logger
from vllm_npu_spec.spec_decode.fitting import on_drafter_ranks

# Connectors want a layer number in each name. NIXL reads in the order of the names, and this one
# comes last: if a block gets a new owner during a read, its mark is cleared by then.
MARKS = "~marks.{group}.tokens"
SNAPSHOT_LANE = "snapshots."


def connect(
    config: VllmConfig, cache: Cache, planned: KVCacheConfig, drafter_caches: bool
) -> ActiveKVConnector:
    """A connector wants one tensor a layer, so each paged tensor is shown as a layer of its own."""
    alike = all(layer.pages.replicated for layer in cache.layers.values() if layer.pages)
    alike &= cache.snapshots is None
    any_size = config.parallel_config.decode_context_parallel_size == 1 and (
        alike or _can_join_heads(config, drafter_caches)
    )
    requirements = peer_requirements(config, cache, drafter_caches, any_size)
    logger.info("KV transfers need a peer with %s.", requirements)
    shard = 0 if any_size else get_tp_group().rank_in_group
    marks = Marks(config, cache.device, planned.num_blocks, shard)

    # Connectors pair the two sides' tensors by name, and report one that finds no partner. So
    # with the requirements in the names, servers that disagree move nothing, and the log says why.
    # Each view is [blocks, heads, tokens, width], without the spare blocks.
    views, groups, named = {}, [], list(map(cache.named_pages, cache.groupings))
    if cache.snapshots:
        named.append(
            {f"{SNAPSHOT_LANE}{number}.part": lane for number, lane in enumerate(cache.lanes)}
        )
    for index, (ours, theirs) in enumerate(zip(named, planned.kv_cache_groups, strict=True)):
        specs = {}
        for name, pages in (ours | {MARKS.format(group=index): marks.pages}).items():
            name += f" (both servers need {requirements})"
            views[name] = view = pages[: planned.num_blocks].transpose(1, 2)
            specs[name] = (MLAAttentionSpec if alike else AttentionSpec)(
                block_size=cache.block_size,
                num_kv_heads=view.shape[1],
                head_size=view.shape[3],
                head_size_v=0,
                dtype=view.dtype,
            )
        groups.append(replace(theirs, kv_cache_specs=specs))
    shown = replace(planned, kv_cache_groups=groups, global_kv_cache_groups=tuple(groups))
    config = _without_layers(config)
    with set_current_vllm_config(config):
        ensure_kv_transfer_initialized(config, shown)
        connector = ActiveKVConnector(config, shown, views, None)  # Only checksums use a stream.
    connector.kv_connector.attach(cache, marks)
    return connector


def _can_join_heads(config: VllmConfig, drafter_caches: bool) -> bool:
    """Not if each rank has the whole drafter, as the other side's ranks may not."""
    own = on_drafter_ranks(config) if drafter_caches else config
    return (
        config.kv_transfer_config.kv_connector == "MooncakeConnector"
        and own.parallel_config.tensor_parallel_size == config.parallel_config.tensor_parallel_size
    )


def _without_layers(config: VllmConfig) -> VllmConfig:
    """A connector would cut blocks to fit the kernels that vLLM's layers name, which never run."""
    config = copy(config)
    config.compilation_config = copy(config.compilation_config)
    config.compilation_config.static_forward_context = {}
    return config


@dataclass
class OutputWithTransfers(AsyncModelRunnerOutput):
    """The step's output is ready only after its draft passes, so no block leaves before them."""

    step: AsyncModelRunnerOutput
    add_finished: Callable[[ModelRunnerOutput], None] | None  # the transfers that have ended
    report: KVConnectorOutput | None
    wait_for_marks: Callable[[], object] | None

    def get_output(self) -> ModelRunnerOutput:
        output = self.step.get_output()
        if self.wait_for_marks:
            self.wait_for_marks()
        output.kv_connector_output = self.report
        if self.add_finished:
            self.add_finished(output)
        return output

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self.report


def launch_with_transfers(
    connector: ActiveKVConnector,
    schedule: SchedulerOutput,
    launch: Callable[[], AsyncModelRunnerOutput],
) -> OutputWithTransfers:
    """Loads start after the launch, and fill blocks that no running request reads."""
    connector.pre_forward(schedule)
    output = launch()
    connector.finish_forward()
    add_finished = connector.transfer_results_taker()
    report = connector.post_forward(schedule.finished_req_ids)
    return OutputWithTransfers(output, add_finished, report, connector.kv_connector.wait_for_marks)
