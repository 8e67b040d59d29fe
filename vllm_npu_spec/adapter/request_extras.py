"""The scheduler's part in LoRA and in saving hidden states."""

from itertools import count
from typing import Any

import msgspec
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from vllm_npu_spec.adapter.hidden_states import PATH, StateFiles

ANSWERED = (
    RequestStatus.FINISHED_STOPPED,
    RequestStatus.FINISHED_LENGTH_CAPPED,
    RequestStatus.FINISHED_REPETITION,
)


class RequestExtras(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._adapter_ids: dict[tuple[str, str], int] = {}

    def add_request(self, request: Request) -> None:
        """vLLM counts adapters by id, and slots go by files. An id can come to name others."""
        if lora := request.lora_request:
            key, ids = (lora.lora_name, lora.lora_path), self._adapter_ids
            if key not in ids:
                taken = set(ids.values())
                spare = (n for n in count(1 << 30) if n not in taken)
                ids[key] = next(spare) if lora.lora_int_id in taken else lora.lora_int_id
            request.lora_request = msgspec.structs.replace(lora, lora_int_id=ids[key])
        super().add_request(request)

    def update_from_output(self, *args: Any, **kwargs: Any) -> Any:
        if (files := StateFiles.of(self.vllm_config)) is None:
            return super().update_from_output(*args, **kwargs)
        before = dict(self.requests)
        by_client = super().update_from_output(*args, **kwargs)
        for output in (each for outputs in by_client.values() for each in outputs.outputs):
            if (request := before[output.request_id]).status in ANSWERED:
                path = files.path(request.request_id, request.sampling_params.extra_args)
                output.kv_transfer_params = {PATH: str(path)}
        return by_client
