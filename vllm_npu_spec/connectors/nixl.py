"""vLLM's `NixlConnector`, in which the decoder reads the prefiller's blocks."""

import socket
from typing import Annotated, Any

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlPullConnector
from vllm.v1.request import Request

from vllm_npu_spec.connectors.params import CheckedParams

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Size = Annotated[int, msgspec.Meta(ge=1, lt=2**16)]


class RemotePrefill(msgspec.Struct):
    """From the prefiller's answer."""

    remote_engine_id: str
    remote_request_id: str
    remote_host: str
    remote_port: Size
    remote_block_ids: tuple[list[Count]]
    remote_num_tokens: Count | None = None
    remote_blocks_expiry_time: float | None = None
    remote_lease_extension: float | None = None
    remote_registration_generation: Count = 0
    tp_size: Size = 1
    dcp_size: Size = 1
    pp_size: Size = 1


class NixlConnector(CheckedParams, NixlPullConnector):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        shards = vllm_config.parallel_config.decode_context_parallel_size
        self._block_tokens = vllm_config.cache_config.block_size * shards
        if scheduler := self.connector_scheduler:
            check_port(scheduler.side_channel_host, scheduler.side_channel_port)

    def checked(self, params: dict[str, Any], request: Request) -> dict[str, Any]:
        if not params.get("do_remote_prefill"):
            return {"do_remote_decode": bool(params.get("do_remote_decode"))}
        remote = msgspec.convert(params, RemotePrefill)
        # The connector pairs the two sides' blocks from the last one backwards.
        prompt, blocks = request.num_prompt_tokens, len(remote.remote_block_ids[0])
        tokens = remote.remote_num_tokens or prompt
        fits = tokens <= prompt and blocks == -(-tokens // self._block_tokens)
        if not fits and not request.abort_immediately:  # That one only frees the blocks.
            raise ValueError(
                f"they name {tokens} tokens in {blocks} blocks, but the prompt has {prompt} "
                f"tokens and a block here has {self._block_tokens}"
            )
        self.claim((remote.remote_engine_id, remote.remote_request_id))
        return params


def check_port(host: str, port: int) -> None:
    """vLLM would wait forever for a listener that failed to bind."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise ValueError(
            f"NIXL cannot listen on {host}:{port} ({error.strerror}). Set "
            "VLLM_NIXL_SIDE_CHANNEL_HOST to an address of this host, and give each server on it "
            "its own VLLM_NIXL_SIDE_CHANNEL_PORT."
        ) from error
