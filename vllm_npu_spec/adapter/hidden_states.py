"""The files of vLLM's ExampleHiddenStatesConnector, whose own code needs CUDA streams.

A prompt's file is written before its first token is returned, so no reader has to wait.
"""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group

from vllm_npu_spec.runner.requests import Requests
from vllm_npu_spec.runner.result import StepResult
from vllm_npu_spec.spec_decode.extraction import Extractor
from vllm_npu_spec.spec_decode.fitting import EXTRACTION

CONNECTOR, PATH = "ExampleHiddenStatesConnector", "hidden_states_path"
ATTRIBUTE = "npu_spec_state_files"  # of the scheduler config, as for `Decisions`


class StateFiles(NamedTuple):
    folder: Path
    allows_any_path: bool

    @staticmethod
    def of(config: VllmConfig) -> "StateFiles | None":
        return getattr(config.scheduler_config, ATTRIBUTE, None)

    def path(self, request_id: str, extra_args: dict | None) -> Path:
        """A client may choose its request's id, so that must not be the name."""
        if asked := ((extra_args or {}).get("kv_transfer_params") or {}).get(PATH):
            return Path(asked)
        return self.folder / f"{hashlib.sha256(request_id.encode()).hexdigest()[:32]}.safetensors"

    def refusal(self, params: dict) -> str | None:
        if params.get("include_output_tokens"):
            return "Only a prompt's states are saved. Send the whole text as the prompt."
        if PATH in params and not (self.allows_any_path and isinstance(params[PATH], str)):
            return f"{PATH} must be a string, and needs the server's allow_custom_save_path."
        return None

    def writers(self, result: StepResult, requests: Requests) -> dict[str, Callable[[], None]]:
        """For the prompts that this step ends."""
        writers: dict[str, Callable[[], None]] = {}
        extractor = requests.step.proposer
        assert isinstance(extractor, Extractor)
        lengths = [1] * (len(result.request_ids) - len(result.chunks)) + result.chunks
        for name, length in zip(result.request_ids, lengths, strict=True):
            request = requests[name]
            if request.prefill_left == length and get_tp_group().is_first_rank:
                tokens = torch.from_numpy(request.prefill[: request.prompt_len]).long()
                path = self.path(name, request.sampling_params.extra_args)
                writers[name] = partial(_write, path, tokens, extractor.copy_out(request))
        return writers


def configure_extraction(config: VllmConfig) -> None:
    spec, transfer = config.speculative_config, config.kv_transfer_config
    extracts = bool(spec and spec.method == EXTRACTION)
    saves = bool(transfer and transfer.kv_connector == CONNECTOR)
    if not (extracts or saves) or StateFiles.of(config):
        return
    if extracts != saves:
        raise ValueError(
            f"The speculative method {EXTRACTION} and the KV connector {CONNECTOR} need each "
            "other. Set both, as docs/training.md shows."
        )
    extra, config.kv_transfer_config = transfer.kv_connector_extra_config, None
    folder = Path(extra.get("shared_storage_path", "/tmp")).absolute()
    files = StateFiles(folder, bool(extra.get("allow_custom_save_path")))
    setattr(config.scheduler_config, ATTRIBUTE, files)


def _write(path: Path, tokens: Tensor, states: Callable[[], Tensor]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(save({"hidden_states": states(), "token_ids": tokens}))
    path.with_name(f"{path.name}.lock").touch()  # vLLM's reader opens it.
