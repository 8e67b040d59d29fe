"""Check a request's `kv_transfer_params` before a connector's scheduler acts on them."""

from typing import Any

from cachetools import LRUCache
from msgspec import ValidationError
from vllm.v1.request import Request

from vllm_npu_spec.log import logger

REMEMBERED_TRANSFERS = 1 << 14


class CheckedParams:
    """Goes before one of vLLM's connectors, which crash or wait forever on bad parameters.

    The front end cannot refuse them: vLLM still hands a refused request's parameters to the
    connector, to free the prefiller's blocks. So the request goes on without a transfer.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._transfers: LRUCache[object, bool] = LRUCache(REMEMBERED_TRANSFERS)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: object) -> None:
        """The kernels fix the layout."""

    def on_new_request(self, request: Request) -> None:
        if params := request.kv_transfer_params:
            try:
                if params.get("do_remote_prefill") and params.get("do_remote_decode"):
                    raise ValueError("do_remote_prefill and do_remote_decode are both set")
                request.kv_transfer_params = self.checked(dict(params), request)
            except (ValueError, ValidationError) as error:  # two kinds before msgspec 0.21
                if not request.abort_immediately:  # That one only stands for a client that left.
                    logger.warning(
                        "Request %s runs without a KV transfer, as its kv_transfer_params cannot "
                        "be used: %s. If that holds for all requests, check the router's "
                        "connector, and which server has which role.",
                        request.request_id,
                        error,
                    )
                request.kv_transfer_params = None
        super().on_new_request(request)  # type: ignore[misc]

    def checked(self, params: dict[str, Any], request: Request) -> dict[str, Any]:
        """The parameters to go on with. Raises ValueError if there are none."""
        raise NotImplementedError

    def claim(self, transfer: object) -> None:
        """The prefiller frees its blocks after one transfer, but `n` choices all name it."""
        if transfer in self._transfers:
            raise ValueError("another request, or another of the n choices, has used them")
        self._transfers[transfer] = True
