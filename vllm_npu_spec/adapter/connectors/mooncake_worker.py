"""Mooncake's worker: where it listens, and how it sends to a decoder with other ranks."""

import asyncio
import copy
import os
import time
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as stock
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.transfer.backend import MemoryRegion
from vllm.utils.network_utils import get_ip, join_host_port

from vllm_npu_spec.adapter.connectors.configure import FIRST_PORT
from vllm_npu_spec.adapter.connectors.listeners import listening_only_on
from vllm_npu_spec.adapter.connectors.resharding import Stream, copy_between, place_of_page
from vllm_npu_spec.adapter.connectors.transfers import SNAPSHOT_LANE
from vllm_npu_spec.devices import get_device

GIVEN_ADDRESS = "bootstrap_server_address"


def outwait_rdma_retries() -> None:
    """By default RDMA retries for 30 s, and Mooncake's two timeouts fail a transfer before that."""
    exponent = int(os.environ.get("HCCL_RDMA_TIMEOUT", 20))  # A try lasts 4.096 us * 2**exponent.
    tries = 1 + int(os.environ.get("HCCL_RDMA_RETRY_CNT", 7))
    at_least = max(10_000, int(tries * 4.096e-3 * 2**exponent) + 1000)
    milliseconds = int(os.environ.setdefault("ASCEND_TRANSFER_TIMEOUT", str(at_least)))
    os.environ.setdefault("MC_TRANSFER_TIMEOUT", str(max(30, milliseconds // 1000 + 5)))  # seconds


def bootstrap_address(config: VllmConfig) -> tuple[str, int]:
    """Where a decoder asks for this engine's workers, as seen from the host of its first rank."""
    extra, parallel = config.kv_transfer_config.kv_connector_extra_config, config.parallel_config
    if FIRST_PORT in extra:  # the first of the ports that vllm-ascend gives this engine
        offset = parallel.data_parallel_index * parallel.tensor_parallel_size
        return get_ip(), extra[FIRST_PORT] + offset
    host, port = stock.get_mooncake_bootstrap_addr(config)
    # That is vLLM's word for "on this host", where a decoder must reach it too.
    return get_ip() if host == "127.0.0.1" and not extra.get(GIVEN_ADDRESS) else host, port


class MooncakeWorker(stock.MooncakeConnectorWorker):
    _bootstrap: stock.MooncakeBootstrapServer | None = None
    snapshot_bytes = 0  # of this rank

    def __init__(self, config: Any, engine_id: str, kv_cache_config: Any) -> None:
        outwait_rdma_retries()
        # vLLM's own bootstrap server would listen on every interface. Given one, it starts none.
        transfer, address = config.kv_transfer_config, bootstrap_address(config)
        if FIRST_PORT in transfer.kv_connector_extra_config:
            address, serves = get_tp_group().broadcast_object(address), get_tp_group().is_first_rank
        else:
            serves = stock.should_launch_bootstrap_server(config)
        if transfer.is_kv_producer and serves:
            self._bootstrap = stock.MooncakeBootstrapServer(*address)
            self._bootstrap.start()
        extra = transfer.kv_connector_extra_config | {GIVEN_ADDRESS: join_host_port(*address)}
        config = copy.copy(config)
        config.kv_transfer_config = copy.copy(transfer)
        config.kv_transfer_config.kv_connector_extra_config = extra
        with listening_only_on(get_ip()):
            super().__init__(config, engine_id, kv_cache_config)
        self.use_mla = True  # Or vLLM would check each tensor against the target's number of heads.
        self.senders: dict[str, int] = {}  # by request: how many ranks write to this one

    def shutdown(self) -> None:
        super().shutdown()
        if self._bootstrap:
            self._bootstrap.shutdown()

    @staticmethod
    def _memory_regions(base_addrs: list[int], lengths: list[int]) -> list[MemoryRegion]:
        """Register from where the pages begin, which is aligned; their allocation need not be."""
        skips = [-base % get_device().transfer_alignment for base in base_addrs]
        return [
            MemoryRegion(base_addr=base + skip, length=length - skip)
            for base, length, skip in zip(base_addrs, lengths, skips, strict=True)
        ]

    def _on_transfer_dropped(self, transfer_id: str) -> None:
        """Or a second decoder that names a finished transfer would wait minutes for it to start."""
        self._expired_transfer_ids[transfer_id] = time.perf_counter()

    async def handle_new_engine_id(self, remote_engine_id: str, pull_metas: dict[str, Any]) -> None:
        """vLLM would ask only at the first request's address, and fail all if that is wrong."""
        by_address: dict[str, dict[str, Any]] = {}
        for name, meta in pull_metas.items():
            by_address.setdefault(meta.remote_bootstrap_addr, {})[name] = meta
        handle = super().handle_new_engine_id
        await asyncio.gather(*(handle(remote_engine_id, metas) for metas in by_address.values()))

    def receive_kv(self, remote_engine_id: str, pull_metas: dict[str, Any]) -> None:
        """vLLM asserts this in a task that nobody awaits, so the requests would wait forever."""
        smaller, larger = sorted((self.tp_size, theirs := self._tp_size[remote_engine_id]))
        if larger % smaller == 0:
            loads = (name for name, meta in pull_metas.items() if any(meta.local_block_ids))
            self.senders.update(dict.fromkeys(loads, max(1, theirs // self.tp_size)))
            return super().receive_kv(remote_engine_id, pull_metas)
        reason = f"--tensor-parallel-size {smaller} on one server must divide {larger} on the other"
        self._handle_failed_recv(pull_metas, list(pull_metas), reason)

    def _producer_cache_is_replicated(self) -> bool:
        return True  # for the same reason as `use_mla`

    def _prepare_transfer_regions(self, meta: Any, **options: Any) -> tuple[Any, Any, str | None]:
        ours, theirs, error = super()._prepare_transfer_regions(meta, **options)
        senders = max(1, self.tp_size // meta.remote_tp_size)
        for own, their in zip(ours, theirs, strict=True):
            if their.block_len % own.block_len or senders % (their.block_len // own.block_len):
                error = (
                    "A decoder's rank needs whole pages of the prefiller's. Give the decoder a "
                    f"--tensor-parallel-size that divides {self.tp_size}."
                )
        return ([], [], error) if error else (ours, theirs, None)

    def _remember_peer_layout(self, meta: Any, prepared: Any) -> None:
        """vLLM would skip the check above for a decoder that it knows."""
        if all(own.block_len <= their.block_len for own, their in zip(*prepared[:2], strict=True)):
            super()._remember_peer_layout(meta, prepared)

    def _get_sender_transfer_plan(
        self, local_kv_block_len: int, remote_kv_block_len: int, remote_tp_size: int, **unused: int
    ) -> tuple[bool, int, int, int]:
        senders = max(1, self.tp_size // remote_tp_size)
        sends, to = place_of_page(self.tp_rank, senders, local_kv_block_len, remote_kv_block_len)
        return sends, 0, to, local_kv_block_len

    async def _build_transfer_params(
        self, ready: list[tuple[str, Any]], meta: Any, ours: list[Any], theirs: list[Any]
    ) -> tuple[Any, ...]:
        """vLLM pairs blocks one to one, but the two sides' snapshots may differ in size."""
        build, ranks = super()._build_transfer_params, meta.remote_tp_size
        if not self.snapshot_bytes:
            return await build(ready, meta, ours, theirs)

        def lanes(regions: list[Any], of_snapshots: bool) -> list[Any]:
            return [x for x in regions if x.layer_name.startswith(SNAPSHOT_LANE) == of_snapshots]

        def for_mark(groups: list[list[int]]) -> list[list[int]]:
            return [*groups[:-1], groups[-1][:1]] if groups else groups

        wanted = {name: (key, for_mark(groups)) for name, (key, groups) in meta.req_blocks.items()}
        *copies, failed, error = await build(
            [(name, replace(x, local_block_ids=for_mark(x.local_block_ids))) for name, x in ready],
            msgspec.structs.replace(meta, req_blocks=wanted),
            lanes(ours, False),
            lanes(theirs, False),
        )
        # Each side holds a run of all ranks' states, and the shorter run lies in the longer.
        their_bytes = self.snapshot_bytes * self.tp_size // ranks
        shift = meta.remote_tp_rank * their_bytes - self.tp_rank * self.snapshot_bytes
        size, parts = min(self.snapshot_bytes, their_bytes), [copies]
        for name, send in ready:
            if name not in failed and any(groups := meta.req_blocks[name][1]):
                source = Stream(lanes(ours, True), send.local_block_ids[-1])
                target = Stream(lanes(theirs, True), groups[-1])
                parts.append([*copy_between(source, max(shift, 0), target, max(-shift, 0), size)])
        joined = (
            np.concatenate([x.astype(np.uint64) for x in xs]) for xs in zip(*parts, strict=True)
        )
        return *joined, failed, error
