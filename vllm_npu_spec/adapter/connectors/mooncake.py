"""vLLM's `MooncakeConnector`, in which the prefiller writes into the decoder's blocks."""

import asyncio
import copy
import os
import time
from typing import Annotated, Any

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as stock
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.transfer.backend import MemoryRegion
from vllm.utils.network_utils import get_ip, join_host_port
from vllm.v1.request import Request, RequestStatus

from vllm_npu_spec.adapter.connectors.listeners import listening_only_on
from vllm_npu_spec.adapter.connectors.params import CheckedParams
from vllm_npu_spec.adapter.connectors.verified import VerifiedLoads
from vllm_npu_spec.devices import get_device

Name = Annotated[str, msgspec.Meta(min_length=1)]


class RemoteDecode(msgspec.Struct):
    """From the router, for the prefiller."""

    transfer_id: Name


class RemotePrefill(RemoteDecode):
    """From the router, for the decoder."""

    remote_engine_id: Name
    remote_bootstrap_addr: Name


def outwait_rdma_retries() -> None:
    """By default RDMA retries for 30 s, and Mooncake's two timeouts fail a transfer before that."""
    exponent = int(os.environ.get("HCCL_RDMA_TIMEOUT", 20))  # A try lasts 4.096 us * 2**exponent.
    tries = 1 + int(os.environ.get("HCCL_RDMA_RETRY_CNT", 7))
    at_least = max(10_000, int(tries * 4.096e-3 * 2**exponent) + 1000)
    milliseconds = int(os.environ.setdefault("ASCEND_TRANSFER_TIMEOUT", str(at_least)))
    os.environ.setdefault("MC_TRANSFER_TIMEOUT", str(max(30, milliseconds // 1000 + 5)))  # seconds


class MooncakeWorker(stock.MooncakeConnectorWorker):
    _bootstrap: stock.MooncakeBootstrapServer | None = None

    def __init__(self, config: Any, engine_id: str, kv_cache_config: Any) -> None:
        outwait_rdma_retries()
        # vLLM's own bootstrap server would listen on every interface. Given one, it starts none.
        host, port = stock.get_mooncake_bootstrap_addr(config)
        transfer, given = config.kv_transfer_config, "bootstrap_server_address"
        if host == "127.0.0.1" and not transfer.get_from_extra_config(given, None):
            host = get_ip()  # vLLM's word for "on this host", where a decoder must reach it too
        if transfer.is_kv_producer and stock.should_launch_bootstrap_server(config):
            self._bootstrap = stock.MooncakeBootstrapServer(host, port)
            self._bootstrap.start()
        extra = transfer.kv_connector_extra_config | {given: join_host_port(host, port)}
        config = copy.copy(config)
        config.kv_transfer_config = copy.copy(transfer)
        config.kv_transfer_config.kv_connector_extra_config = extra
        with listening_only_on(get_ip()):
            super().__init__(config, engine_id, kv_cache_config)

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
        smaller, larger = sorted((self.tp_size, self._tp_size[remote_engine_id]))
        if larger % smaller == 0:
            return super().receive_kv(remote_engine_id, pull_metas)
        reason = f"--tensor-parallel-size {smaller} on one server must divide {larger} on the other"
        self._handle_failed_recv(pull_metas, list(pull_metas), reason)


class MooncakeConnector(CheckedParams, VerifiedLoads, stock.MooncakeBaseConnector):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._kv_role = vllm_config.kv_transfer_config.kv_role
        if role == KVConnectorRole.WORKER:
            self.connector_worker = MooncakeWorker(vllm_config, self.engine_id, kv_cache_config)

    def checked(self, params: dict[str, Any], request: Request) -> dict[str, Any]:
        for flag, fields, wrong_role in (
            ("do_remote_prefill", RemotePrefill, "kv_producer"),
            ("do_remote_decode", RemoteDecode, "kv_consumer"),
        ):
            if params.get(flag):
                if self._kv_role == wrong_role:
                    raise ValueError(f"{flag} is set, and this server is a {wrong_role}")
                self.claim((flag, msgspec.convert(params, fields).transfer_id))
        return params

    def request_finished_all_groups(self, request: Request, block_ids: Any) -> Any:
        """vLLM sends nothing if the first token is a stop token, and the decoder waits minutes."""
        if request.status == RequestStatus.FINISHED_STOPPED:
            request = copy.copy(request)
            request.status = RequestStatus.FINISHED_LENGTH_CAPPED
        return super().request_finished_all_groups(request, block_ids)
