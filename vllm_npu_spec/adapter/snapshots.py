"""The scheduler's side of snapshots: where a prompt pauses for one, and which blocks hold it.

vLLM's own manager would publish blocks that decoding has passed, whose state only a row has seen.
It also wants one block for a state, and so a cache group for each block that ours takes.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import (
    KVCacheBlock,
    get_block_hash,
    make_block_hash_with_group_id,
    resolve_block_hashes,
)
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager
from vllm.v1.kv_cache_interface import get_reusable_prefix_length
from vllm.v1.request import Request

Blocks = Sequence[KVCacheBlock]


def _part_hashes(text_hash: bytes, parts: int) -> list[bytes]:
    """The first block goes by the text's own hash, so vLLM's events show it as one of its own."""
    return [text_hash, *(text_hash + part.to_bytes(4, "big") for part in range(1, parts))]


def _cached(pool: BlockPool, text_hash: bytes, parts: int, group: int) -> list[KVCacheBlock]:
    """Empty unless all blocks of the snapshot are there."""
    found = []
    for each in _part_hashes(text_hash, parts):
        if not (block := pool.get_cached_block(each, [group])):
            return []
        found += block
    return found


class SnapshotManager(SingleTypeKVCacheManager):
    """A request's blocks are whole snapshots, oldest first, and not a table by position.

    The worker restores the first if the request starts with computed tokens. It fills any other
    after the step that brings it. Each is given up once the request is known to be past it.
    """

    zeroes_new_blocks = False

    @dataclass(frozen=True, slots=True)
    class Params(SingleTypeKVCacheManager.Params):
        parts: int  # the blocks of one snapshot
        other_groups: int

        def have_room(self, pool: BlockPool, tokens: int, block_size: int) -> bool:
            """Or a request would wait forever for the blocks that its own snapshot takes."""
            return self.other_groups * (tokens // block_size + 2) + self.parts < pool.num_gpu_blocks

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.parts: int = self.manager_config.params.parts
        # By request, in tokens: its snapshots, the one that it wants next, and the one for a peer.
        self._held: defaultdict[str, list[int]] = defaultdict(list)
        self._wanted: dict[str, int] = {}
        self._offered: dict[str, int] = {}
        self._published: dict[str, int] = {}  # and its last that the prefix cache has
        self._unfilled: set[int] = set()  # blocks that were published in this step

    @classmethod
    def max_allocated_blocks_per_request(
        cls, config: Any, block_size: int, dcp_sharded: bool, vllm_config: Any
    ) -> int:
        """Only a transfer cannot do without: one to start from, and one to offer."""
        return 2 * config.params.parts if vllm_config.kv_transfer_config else 0

    def next_stop(self, request: Request, start: int) -> int:
        """Where a chunk from `start` on must end for a snapshot, or 0."""
        name, size, pool, stops = request.request_id, self.block_size, self.block_pool, []
        if (request.kv_transfer_params or {}).get("do_remote_decode"):
            self._offered[name] = request.num_prompt_tokens - 1  # The decoder computes the last.
            stops.append(self._offered[name])
        if start >= request.num_tokens - 1:
            return 0
        if self.enable_caching and self.manager_config.params.have_room(
            pool, request.num_tokens, size
        ):
            lookahead = pool.num_hash_lookahead_tokens
            stops.append(get_reusable_prefix_length(request.num_prompt_tokens, lookahead, size))
            stops.append(request.shared_prefix_boundary // size * size)
        self._wanted[name] = min((stop for stop in stops if stop > start), default=0)
        return self._wanted[name]

    def offered_blocks(self, request_id: str) -> list[int]:
        held, end = self._held.get(request_id, []), self._offered.get(request_id)
        blocks = self._blocks(request_id, held.index(end)) if end in held else []
        return [block.block_id for block in blocks]

    @classmethod
    def find_longest_cache_hit(
        cls,
        block_hashes: Any,
        max_length: int,
        kv_cache_group_ids: list[int],
        block_pool: BlockPool,
        block_size: int,
        manager_config: Any,
        num_request_tokens: int | None = None,
        **unused: Any,
    ) -> tuple[tuple[list[KVCacheBlock], ...], int]:
        """The hit is a table by position, as vLLM expects, and ends in the first block."""
        hashes = resolve_block_hashes(block_hashes, block_pool.hash_block_size, block_size)
        params, (group,) = manager_config.params, kv_cache_group_ids
        if params.have_room(block_pool, num_request_tokens or max_length, block_size):
            for column in reversed(range(min(max_length // block_size, len(hashes)))):
                if blocks := _cached(block_pool, hashes[column], params.parts, group):
                    table = [block_pool.null_block] * column + blocks[:1]
                    return (table,), len(table) * block_size
        return ([],), 0

    def defers_hit(self, new_computed_blocks: Blocks) -> bool:
        return any(block.block_id in self._unfilled for block in self._whole(new_computed_blocks))

    def new_step_starts(self) -> None:
        self._unfilled.clear()

    def get_num_blocks_to_allocate(
        self,
        request_id: str,
        num_tokens: int,
        hit: Blocks,
        computed: int,
        computed_here: int,
        end: int,
        **unused: Any,
    ) -> int:
        """A snapshot for the prefix cache is not counted: it is no reason to preempt anyone."""
        if computed > computed_here:
            return self.parts
        needed = self.parts if end == self._offered.get(request_id) else 0
        return needed + (self._get_num_evictable_blocks(self._whole(hit)) if hit else 0)

    def add_local_computed_blocks(
        self, request_id: str, hit: Blocks, computed_here: int, external: int
    ) -> None:
        if hit and not external:
            self.block_pool.touch(blocks := self._whole(hit))
            self._hold(request_id, computed_here, blocks)

    def allocate_external_computed_blocks(
        self, request_id: str, computed_here: int, external: int, **unused: Any
    ) -> None:
        blocks = self.block_pool.get_new_blocks(self.parts)
        self._hold(request_id, computed_here + external - 1, blocks)

    def allocate_new_blocks(self, request_id: str, num_tokens: int, end: int) -> list[KVCacheBlock]:
        """This group is the last, so the others have taken what they need."""
        if end != self._wanted.get(request_id):
            return []
        if self.block_pool.get_num_free_blocks() < self.parts:
            return []
        self._hold(request_id, end, blocks := self.block_pool.get_new_blocks(self.parts))
        return blocks

    def cache_blocks(self, request: Request, num_tokens: int, **unused: Any) -> None:
        name, pool, group = request.request_id, self.block_pool, self.kv_cache_group_id
        hashed = min(num_tokens, len(request.block_hashes) * pool.hash_block_size)
        for place, end in enumerate(self._held.get(name, ())):
            first, *others = blocks = self._blocks(name, place)
            columns, rest = divmod(end, self.block_size)
            if rest or not 0 < end <= hashed:
                continue
            self._published[name] = end
            if first.block_hash:
                continue
            table = [pool.null_block] * (columns - 1) + [first]
            pool.cache_full_blocks(request, table, columns - 1, columns, self.block_size, group)
            hashes = _part_hashes(get_block_hash(first.block_hash), self.parts)
            for block, each in zip(others, hashes[1:], strict=True):
                pool._insert_block_hash(make_block_hash_with_group_id(each, group), block, end)
            self._unfilled.update(block.block_id for block in blocks)

    def remove_skipped_blocks(self, request_id: str, processed: int, *args: Any, **kw: Any) -> None:
        held = self._held.get(request_id)
        while held and held[0] < processed and held[0] != self._offered.get(request_id):
            self.block_pool.free_blocks(self._blocks(request_id, 0))
            del held[0], self.req_to_blocks[request_id][: self.parts]

    def pop_blocks_for_free(self, request_id: str) -> list[KVCacheBlock]:
        for by_request in (self._held, self._wanted, self._offered, self._published):
            by_request.pop(request_id, None)
        blocks = super().pop_blocks_for_free(request_id)
        # A request of low priority can be preempted in the pass that scheduled it.
        if unfilled := {block.block_id for block in blocks} & self._unfilled:
            self.block_pool.evict_blocks(unfilled)
        return blocks

    def estimate_cached_tokens(self, request_id: str) -> int:
        return self._published.get(request_id, 0)

    def _whole(self, hit: Blocks) -> list[KVCacheBlock]:
        text_hash = get_block_hash(hit[-1].block_hash)
        return _cached(self.block_pool, text_hash, self.parts, self.kv_cache_group_id)

    def _hold(self, request_id: str, end: int, blocks: Blocks) -> None:
        self._held[request_id].append(end)
        self.req_to_blocks[request_id].extend(blocks)

    def _blocks(self, request_id: str, place: int) -> list[KVCacheBlock]:
        return self.req_to_blocks[request_id][place * self.parts :][: self.parts]


def snapshot_manager(kv_cache_manager: Any) -> SnapshotManager | None:
    last = kv_cache_manager.coordinator.single_type_managers[-1]
    return last if isinstance(last, SnapshotManager) else None


class StopsForSnapshots(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._snapshots = snapshot_manager(self.kv_cache_manager)

    def _clip_prefill_chunk_end(self, request: Request, start: int, num_tokens: int) -> int:
        num_tokens = super()._clip_prefill_chunk_end(request, start, num_tokens)
        stop = self._snapshots and self._snapshots.next_stop(request, start)
        return min(num_tokens, stop - start) if stop else num_tokens
