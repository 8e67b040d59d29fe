"""vLLM's `MooncakeConnector`, in which the prefiller writes into the decoder's blocks."""

import copy
from typing import Annotated, Any

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as stock
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.transfer.backend import MemoryRegion
from vllm.v1.request import Request, RequestStatus

from vllm_npu_spec.connectors.params import CheckedParams
from vllm_npu_spec.devices import get_device

Name = Annotated[str, msgspec.Meta(min_length=1)]


class RemoteDecode(msgspec.Struct):
    """From the router, for the prefiller."""

    transfer_id: Name


class RemotePrefill(RemoteDecode):
    """From the router, for the decoder."""

    remote_engine_id: Name
    remote_bootstrap_addr: Name


class MooncakeWorker(stock.MooncakeConnectorWorker):
    @staticmethod
    def _memory_regions(base_addrs: list[int], lengths: list[int]) -> list[MemoryRegion]:
        """Register from where the pages begin, which is aligned; their allocation need not be."""
        skips = [-base % get_device().transfer_alignment for base in base_addrs]
        return [
            MemoryRegion(base_addr=base + skip, length=length - skip)
            for base, length, skip in zip(base_addrs, lengths, skips, strict=True)
        ]

    def receive_kv(self, remote_engine_id: str, pull_metas: dict[str, Any]) -> None:
        """vLLM asserts this in a task that nobody awaits, so the requests would wait forever."""
        smaller, larger = sorted((self.tp_size, self._tp_size[remote_engine_id]))
        if larger % smaller == 0:
            return super().receive_kv(remote_engine_id, pull_metas)
        reason = f"--tensor-parallel-size {smaller} on one server must divide {larger} on the other"
        self._handle_failed_recv(pull_metas, list(pull_metas), reason)


class MooncakeConnector(CheckedParams, stock.MooncakeBaseConnector):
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
