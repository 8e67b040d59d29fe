"""vLLM's `NixlConnector`, in which the decoder reads the prefiller's blocks."""

from concurrent.futures import Future
from typing import Annotated, Any
from weakref import WeakKeyDictionary

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlBaseConnector
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import ReqMeta
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_scheduler import (
    NixlPullConnectorScheduler,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_worker import NixlPullConnectorWorker
from vllm.v1.request import Request

from vllm_npu_spec.adapter.connectors.params import CheckedParams
from vllm_npu_spec.adapter.connectors.verified import VerifiedLoads

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Size = Annotated[int, msgspec.Meta(ge=1, lt=2**16)]


class RemotePrefill(msgspec.Struct):
    """From the prefiller's answer.

    Without `remote_registration_generation`: our cache is registered once, and a higher number
    would make the decoder drop a connection that other requests use.
    """

    remote_engine_id: str
    remote_request_id: str
    remote_host: str
    remote_port: Size
    remote_block_ids: list[list[Count]]
    remote_num_tokens: Count | None = None
    remote_blocks_expiry_time: float | None = None
    remote_lease_extension: float | None = None
    tp_size: Size = 1
    dcp_size: Size = 1
    pp_size: Size = 1


def ranks_suffix(tp_size: int, dcp_size: int, pp_size: int) -> str:
    """An engine's id ends with this, so that a handshake, which checks the id, checks them too.

    A decoder keeps the sizes that its first request for an id has named.
    """
    return f"-tp{tp_size}-dcp{dcp_size}-pp{pp_size}"


class Handshakes(dict[tuple[int, int], bytes]):
    """What the prefiller answers for each of its ranks."""

    def __missing__(self, rank: tuple[int, int]) -> bytes:
        """The asker cannot decode this. A KeyError would end the thread that answers everyone."""
        return b""


class NixlWorker(NixlPullConnectorWorker):
    """vLLM makes one handshake at a time with an engine, and fails all who wait if it fails.

    Here a request that names another address waits for its own turn.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._addresses: WeakKeyDictionary[Future, tuple[str, int]] = WeakKeyDictionary()
        self._next_in_turn: list[tuple[str, ReqMeta]] = []

    def start_load_kv(self, metadata: Any) -> None:
        waiting, self._next_in_turn = self._next_in_turn, []
        for request_id, meta in waiting:
            self._read_blocks_for_req(request_id, meta)
        super().start_load_kv(metadata)

    def _ensure_handshake(self, engine_id: str, host: str, port: int, *sizes: int) -> Future | None:
        if handshake := super()._ensure_handshake(engine_id, host, port, *sizes):
            self._addresses.setdefault(handshake, (host, port))
        return handshake

    def _background_nixl_handshake(self, request_id: str, engine_id: str, meta: ReqMeta) -> None:
        address = meta.remote.host, meta.remote.port
        sizes = meta.tp_size, meta.dcp_size, meta.pp_size
        handshake = self._ensure_handshake(engine_id, *address, *sizes)
        if handshake and self._addresses[handshake] != address:
            self._next_in_turn.append((request_id, meta))
        else:
            super()._background_nixl_handshake(request_id, engine_id, meta)


class NixlConnector(CheckedParams, VerifiedLoads, NixlBaseConnector):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        parallel = vllm_config.parallel_config
        sizes = parallel.tensor_parallel_size, parallel.decode_context_parallel_size, 1
        arguments = vllm_config, self.engine_id + ranks_suffix(*sizes), kv_cache_config
        if role == KVConnectorRole.WORKER:
            self.connector_worker = NixlWorker(*arguments)
        else:
            self.connector_scheduler = NixlPullConnectorScheduler(*arguments)
            self.connector_scheduler._handshake_data = Handshakes()

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        self.connector_worker.start_load_kv(self._connector_metadata)

    def checked(self, params: dict[str, Any], request: Request) -> dict[str, Any]:
        if not params.get("do_remote_prefill"):
            return {"do_remote_decode": bool(params.get("do_remote_decode"))}
        remote = msgspec.convert(params, RemotePrefill)
        sizes = remote.tp_size, remote.dcp_size, remote.pp_size
        if not remote.remote_engine_id.endswith(ranks_suffix(*sizes)):
            raise ValueError(
                f"tp_size, dcp_size and pp_size are {sizes}, which are not those of the engine "
                f"{remote.remote_engine_id!r}"
            )
        # The connector pairs the two sides' blocks from the last one backwards.
        prompt, blocks = request.num_prompt_tokens, list(map(len, remote.remote_block_ids))
        tokens = remote.remote_num_tokens or prompt
        whole = -(-tokens // self.block_tokens)
        expected = [min(whole, most or whole) for most in self.connector_scheduler.blocks_per_sw]
        if self.snapshots:
            expected[-1] = self.snapshots.parts * (tokens > 1)
        fits = tokens <= prompt and blocks == expected
        if not fits and not request.abort_immediately:  # That one only frees the blocks.
            raise ValueError(
                f"they name {tokens} tokens in {' + '.join(map(str, blocks))} blocks, but the "
                f"prompt has {prompt} tokens and a block here has {self.block_tokens}"
            )
        self.claim((remote.remote_engine_id, remote.remote_request_id))
        return {"do_remote_prefill": True, **msgspec.structs.asdict(remote)}
