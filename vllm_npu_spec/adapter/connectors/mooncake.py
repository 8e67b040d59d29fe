"""vLLM's `MooncakeConnector`, in which the prefiller writes into the decoder's blocks.

vllm-router names a transfer to both sides. vllm-ascend's proxy names none, and hands the decoder
whatever the prefiller answers.
"""

import copy
import hashlib
from array import array
from typing import Annotated, Any

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as stock
from vllm.utils import random_uuid
from vllm.utils.network_utils import join_host_port
from vllm.v1.request import Request, RequestStatus

from vllm_npu_spec.adapter.connectors.marks import Marks, Prompt
from vllm_npu_spec.adapter.connectors.mooncake_worker import MooncakeWorker, bootstrap_address
from vllm_npu_spec.adapter.connectors.params import CheckedParams
from vllm_npu_spec.adapter.connectors.resharding import sort_heads
from vllm_npu_spec.adapter.connectors.verified import VerifiedLoads
from vllm_npu_spec.cache.pool import Cache

Name = Annotated[str, msgspec.Meta(min_length=1)]


class RemoteDecode(msgspec.Struct):
    """For the prefiller."""

    transfer_id: Name


class RemotePrefill(RemoteDecode):
    """For the decoder."""

    remote_engine_id: Name
    remote_bootstrap_addr: Name


class Offer(msgspec.Struct):
    """In a prefiller's answer. vLLM would add each prompt's number to a `transfer_id` there."""

    id: Name
    prompt: Name  # a digest


def _digest(request: Request) -> str:
    return hashlib.blake2b(array("q", request.prompt_token_ids), digest_size=8).hexdigest()


class MooncakeConnector(CheckedParams, VerifiedLoads, stock.MooncakeBaseConnector):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._kv_role = vllm_config.kv_transfer_config.kv_role
        if role == KVConnectorRole.WORKER:
            self.connector_worker = MooncakeWorker(vllm_config, self.engine_id, kv_cache_config)
        else:
            self._address = f"http://{join_host_port(*bootstrap_address(vllm_config))}"

    def checked(self, params: dict[str, Any], request: Request) -> dict[str, Any]:
        if params.get("do_remote_decode") and params.get("transfer_id") is None:
            params["transfer_id"] = random_uuid()
            params["offer"] = {"id": params["transfer_id"], "prompt": _digest(request)}
        elif "offer" in params:
            offer = msgspec.convert(params["offer"], Offer)
            if offer.prompt != _digest(request):
                raise ValueError("they are for another prompt, or another of this call's prompts")
            params["transfer_id"] = offer.id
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
        is_offered, answer = super().request_finished_all_groups(request, block_ids)
        if is_offered and "offer" in (params := request.kv_transfer_params):
            answer = {
                "offer": params["offer"],
                "do_remote_prefill": True,
                "remote_engine_id": self.engine_id,
                "remote_bootstrap_addr": self._address,
                "needs": "a decoder that runs vllm-npu-spec",  # Another logs what it cannot use.
            }
        return is_offered, answer

    def attach(self, cache: Cache, marks: Marks) -> None:
        super().attach(cache, marks)
        self._cache, marks.snapshot_parts = cache, 1  # The rest may differ in number.
        self.connector_worker.snapshot_bytes = cache.snapshots.nbytes if cache.snapshots else 0

    def on_loaded(self, request_id: str, prompt: Prompt) -> None:
        if (senders := self.connector_worker.senders.pop(request_id, 1)) > 1:
            sort_heads(self._cache, prompt, senders)
