"""Mark the blocks that a prefiller offers, and fail a load whose marks are not its prompt's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorTransferResults,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_npu_spec.adapter.connectors.marks import Block, Marks, Prompt
from vllm_npu_spec.adapter.snapshots import SnapshotManager, snapshot_manager
from vllm_npu_spec.cache.pool import Cache
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.log import logger


@dataclass
class MarkOrders:
    """From the scheduler to the workers, for one step."""

    clear: list[int] = field(default_factory=list)  # blocks that get other keys, from this step on
    write: list[Prompt] = field(default_factory=list)  # prompts that this step completes
    expect: dict[str, Prompt] = field(default_factory=dict)  # loads that start, by request


class VerifiedLoads(KVConnectorBase_V1):
    """Goes before one of vLLM's connectors, which take whatever blocks a request names.

    A block has a mark only while its keys are those of the mark's text. The mark is cleared before
    a new owner writes to the block, and written after the last key of a prompt.
    """

    marks: Marks  # only in a worker
    snapshots: SnapshotManager | None = None  # only in the scheduler

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        shards = vllm_config.parallel_config.decode_context_parallel_size
        self.block_tokens = vllm_config.cache_config.block_size * shards
        self._orders = MarkOrders()
        self._offered: dict[str, Request] = {}
        self._cached_tokens: WeakKeyDictionary[Request, int] = WeakKeyDictionary()  # prefix hits
        self._expected: dict[str, Prompt] = {}  # the loads that are not yet reported
        self._broken: set[str] = set()  # those that failed by the connector's own account
        self._arrived: dict[str, Callable[[], bool]] = {}  # their comparisons, queued in this step
        self._due: dict[str, Callable[[], bool]] = {}  # and those queued before it
        self.wait_for_marks: Callable[[], object] | None = None  # those of the last step

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self.snapshots = snapshot_manager(kv_cache_manager)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> Any:
        self._cached_tokens[request] = num_computed_tokens
        count, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        # A peer's snapshot is from before the last token of its prompt, and of no use elsewhere.
        if self.snapshots and not 1 < num_computed_tokens + count == request.num_tokens:
            return 0, False
        return count, is_async

    def request_finished_all_groups(self, request: Request, block_ids: Any) -> Any:
        if self.snapshots:
            block_ids = (*block_ids[:-1], self.snapshots.offered_blocks(request.request_id))
        return super().request_finished_all_groups(request, block_ids)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if (request.kv_transfer_params or {}).get("do_remote_decode"):
            self._offered[request.request_id] = request
        if num_external_tokens:
            cached = self._cached_tokens[request]
            first, end = cached // self.block_tokens, cached + num_external_tokens
            self._orders.expect[request.request_id] = self._prompt(request, first, end)
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Any:
        orders, self._orders = self._orders, MarkOrders()
        news, cached = scheduler_output.scheduled_new_reqs, scheduler_output.scheduled_cached_reqs
        for new in news:  # If only a block's last token is computed again, its keys stay the same.
            first = (new.num_computed_tokens + 1) // self.block_tokens
            groups = [group[first:] for group in new.block_ids]
            if self.snapshots:
                groups[-1] = new.block_ids[-1][
                    self.snapshots.parts * (new.num_computed_tokens > 0) :
                ]
            orders.clear += [block for group in groups for block in group]
        for groups in filter(None, cached.new_block_ids):
            orders.clear += [block for group in groups for block in group]
        orders.clear += [target for _, target in scheduler_output.kv_cache_block_copies or ()]

        self._offered = {name: r for name, r in self._offered.items() if not r.is_finished()}
        starts = [(new.req_id, new.num_computed_tokens) for new in news]
        for name, start in (*starts, *zip(cached.req_ids, cached.num_computed_tokens, strict=True)):
            if request := self._offered.get(name):
                end = request.num_prompt_tokens
                if start < end <= start + scheduler_output.num_scheduled_tokens[name]:
                    orders.write.append(self._prompt(request, 0, end))

        metadata = super().build_connector_meta(scheduler_output)
        metadata.mark_orders = orders
        return metadata

    def _prompt(self, request: Request, first: int, end: int) -> Prompt:
        """With the blocks from number `first` to the one that holds token `end` - 1."""
        groups = self._kv_cache_manager.get_block_ids(request.request_id)
        snapshot = []
        if self.snapshots:
            groups, snapshot = groups[:-1], groups[-1][-self.snapshots.parts :]
        blocks = [
            Block(ids[number], group, number)
            for group, ids in enumerate(groups)
            for number in range(first, -(-end // self.block_tokens))
            if ids[number]  # Behind a sliding window there is none.
        ]
        # The token after `end` counts too, if a head's last key was computed with it.
        tokens = request.prompt_token_ids[: end + self._vllm_config.num_hash_lookahead_tokens]
        salt = request.cache_salt, request.lora_request and request.lora_request.lora_name
        pictures = [(x.mm_position.offset, x.identifier) for x in request.mm_features or ()]
        return Prompt(tokens, salt, pictures, blocks, snapshot)

    # In a worker.

    def attach(self, cache: Cache, marks: Marks) -> None:
        self.marks = marks

    def on_loaded(self, request_id: str, prompt: Prompt) -> None:
        """Once the blocks are written, well or not, and before any step reads them."""

    def handle_preemptions(self, kv_connector_metadata: Any) -> None:
        """vLLM's hook for the time before a step writes to any block."""
        super().handle_preemptions(kv_connector_metadata)
        orders = kv_connector_metadata.mark_orders
        self._expected |= orders.expect
        if orders.clear:
            self.marks.clear(sorted(set(orders.clear)))

    def finish_forward(self) -> None:
        super().finish_forward()
        prompts = self._get_connector_metadata().mark_orders.write
        for prompt in prompts:
            self.marks.write(prompt)
        self.wait_for_marks = get_device().copy_out([self.marks.pages[0]]) if prompts else None
        # With one more step queued behind the read, the device has work while the host waits.
        self._due, self._arrived = self._due | self._arrived, {}

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        """Each load is reported a step late, when its marks have reached the host."""
        results = super().get_transfer_results(finished_req_ids)
        self._broken |= results.failed_recving & self._expected.keys()
        for name in results.finished_recving & self._expected.keys():
            self._arrived[name] = self.marks.compare(self._expected[name])
        due, self._due = self._due, {}
        results.finished_recving = (results.finished_recving - self._expected.keys()) | due.keys()
        results.failed_recving = {name for name in due if not self._accept(name, due[name])}
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        """Failures are reported by request, as the scheduler wants with several cache groups."""
        if blocks := super().get_block_ids_with_load_errors():
            loads = self._expected.items()
            self._broken |= {name for name, prompt in loads if blocks.intersection(prompt.ids)}
        return set()

    def _accept(self, request_id: str, matches: Callable[[], bool]) -> bool:
        prompt = self._expected.pop(request_id)
        self.on_loaded(request_id, prompt)
        if request_id in self._broken:
            self._broken.remove(request_id)
        elif matches():
            return True
        else:
            logger.error(
                "Request %s did not get the blocks of its prompt, so its KV load fails. Send the "
                "prefiller and the decoder the same prompt and cache_salt, give them the same "
                "tokenizer and chat template, and use kv_transfer_params once and unchanged.",
                request_id,
            )
        # The blocks may be half written. The next load into them must come after this clearing.
        self.marks.clear(prompt.ids)
        get_device().synchronize()
        return False
