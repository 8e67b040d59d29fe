"""Encode the requests' pictures, and give each prefill its share. Decodes never come here."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.v1.worker.gpu.mm.encoder_cache import EncoderCache
from vllm.v1.worker.gpu.mm.encoder_runner import EncoderRunner

from vllm_npu_spec.log import logger
from vllm_npu_spec.models.checks import is_listed
from vllm_npu_spec.ops.span import Layout
from vllm_npu_spec.runner.schedule import EncoderWork
from vllm_npu_spec.runner.step import Step
from vllm_npu_spec.state.media import Embedded, LaterKeys, Media
from vllm_npu_spec.state.rows import Request


@dataclass
class Seeing:
    """A request with pictures."""

    request: Request
    features: list[Any]  # vLLM's, each with its place in the prompt
    rotary: np.ndarray | None  # [3, prefill + 1], under M-RoPE
    offset: int = 0  # that its row holds


class Pictures:
    def __init__(self, config: VllmConfig, step: Step) -> None:
        self.config, self.rows, self.model = config, step.rows, step.target.model
        self.device, self.cache, model = step.rows.device, EncoderCache(), config.model_config
        self.encoder = EncoderRunner(
            self.model,
            0,
            model.get_hidden_size(),
            self.cache,
            model.dtype,
            self.device.torch_device,
        )
        self._head_reads = getattr(step.proposer and step.proposer.model, "reads_pictures", False)
        self._seeing: dict[str, Seeing] = {}
        self._failures: dict[str, str] = {}  # by picture: its cached keys are not its own
        self._placeholders: set[int] = set()

    def reset(self) -> None:
        """With the prefix cache, as new weights encode differently."""
        self.cache.reset_encoder_cache()
        self._failures.clear()

    def admit(self, name: str, request: Request, features: list[Any]) -> None:
        """After a ValueError, the request counts as text."""
        if self.rows.rotary_offset is not None:
            self.rows.rotary_offset[request.row].zero_()
        self.cache.add_request(name, features)
        if not features:
            return
        failures = (self._failures.get(feature.identifier) for feature in features)
        if fault := getattr(self.model, "tower_fault", None) or next(filter(None, failures), None):
            raise ValueError(fault)
        rotary = None
        if self.rows.rotary_offset is not None:
            axes, delta = self.model.get_mrope_input_positions(request.prefill.tolist(), features)
            rotary = np.pad(axes.numpy(), ((0, 0), (0, 1)), constant_values=axes.shape[1] + delta)
        self._seeing[name] = Seeing(request, features, rotary)
        assert self.rows.is_placeholder is not None
        ids = {int(request.prefill[first]) for first, _ in _runs(features)}
        for token in ids - self._placeholders:
            self.rows.is_placeholder[token * (token < len(self.rows.is_placeholder))].fill_(True)
        self._placeholders |= ids

    def release(self, name: str) -> None:
        self.cache.remove_request(name)
        self._seeing.pop(name, None)

    def encode(self, work: EncoderWork) -> dict[str, str]:
        """Return why some requests cannot go on."""
        for identifier in work.freed:
            self.cache.free_encoder_cache(identifier)
        for name, updates in work.updates.items():
            self.cache.update_encoder_inputs(name, updates)
        for name in (name for name in work.inputs if name in self._seeing):
            identifiers, inputs = self.encoder.prepare_mm_inputs({name: work.inputs[name]})
            try:
                outputs = self.encoder.execute_mm_encoder(inputs)
                self.cache.encoder_outputs.update(zip(identifiers, outputs, strict=True))
            except Exception as error:
                logger.exception("The encoder failed.")
                self._failures |= dict.fromkeys(identifiers, f"Cannot encode a picture: {error}")
        refusals = {
            name: self._failures[feature.identifier]
            for name, seeing in (self._seeing.items() if self._failures else ())
            for feature in seeing.features
            if feature.identifier in self._failures
        }
        for name in refusals:
            del self._seeing[name]
        return refusals

    def touches(self, name: str, length: int) -> bool:
        """Whether the request's next tokens include a picture's, or end just before one."""
        if (seeing := self._seeing.get(name)) is None or seeing.request.prefill_left <= 0:
            return False
        start, places = seeing.request.computed_bound, (x.mm_position for x in seeing.features)
        return any(x.offset <= start + length and start < x.offset + x.length for x in places)

    def prepare(
        self, requests: dict[str, Request], chunks: dict[str, int], tokens: int
    ) -> Media | None:
        """Before a step of so many tokens, of which those of the `chunks` come last."""
        for name in self._seeing.keys() & requests.keys():
            self._set_offset(self._seeing[name], chunks.get(name, 1))
        if not any(self.touches(*chunk) for chunk in chunks.items()):
            return None
        firsts = dict(zip(chunks, tokens - np.cumsum([*chunks.values()][::-1])[::-1], strict=True))
        return Media(
            own=self._embedded(chunks, firsts, tokens, 0),
            ahead=self._embedded(chunks, firsts, tokens, 1) if self._head_reads else None,
            rotary=None if self.rows.rotary_offset is None else self._rotary(requests, chunks),
            later_keys=self._later_keys(chunks, firsts),
        )

    def profile(self) -> None:
        """Encode the largest input, and leave the encoder's cache full."""
        if self.config.model_config.multimodal_config.skip_mm_profiling:
            return
        budget = MultiModalBudget(self.config, MULTIMODAL_REGISTRY, enable_cache=False)
        try:
            self.encoder.profile_encoder_cache(budget.get_dummy_encoder_profile_inputs(), budget)
        except Exception as error:
            if is_listed(self.config.model_config) or isinstance(error, torch.OutOfMemoryError):
                raise
            fault = f"This model serves only text, as its tower fails on this device: {error!r}"
            logger.warning("%s Start with --language-model-only to save its memory.", fault)
            self.model.tower_fault = fault

    def _set_offset(self, seeing: Seeing, length: int) -> None:
        """That of the text after this step's tokens, which is also theirs if they are all text."""
        request = seeing.request
        if seeing.rotary is None or self.rows.rotary_offset is None or request.prefill_left <= 0:
            return
        end = request.computed_bound + length
        if (offset := int(seeing.rotary[:, end].max()) - end) != seeing.offset:
            seeing.offset = offset
            self.rows.rotary_offset[request.row].fill_(offset)

    def _embedded(self, chunks: dict[str, int], firsts: dict, tokens: int, ahead: int) -> Embedded:
        names = [name for name in chunks if name in self._seeing]
        requests = [self._seeing[name].request for name in names]
        columns = (
            [chunks[name] for name in names],
            [firsts[name] for name in names],
            [len(request.prefill) + ahead for request in requests],
            [request.computed_bound for request in requests],
        )
        gather = self.encoder.gather_mm_embeddings
        return Embedded(*gather(names, tokens, *map(np.array, columns), draft_lookahead=ahead))

    def _rotary(self, requests: dict[str, Request], chunks: dict[str, int]) -> torch.Tensor:
        parts = []
        for name, length in chunks.items():
            index, seeing = (
                requests[name].computed_bound + np.arange(length),
                self._seeing.get(name),
            )
            axes = None if seeing is None else seeing.rotary
            parts.append(np.tile(index, (3, 1)) if axes is None else axes[:, index])
        return self.device.upload(np.concatenate(parts, 1))

    def _later_keys(self, chunks: dict[str, int], firsts: dict) -> LaterKeys | None:
        """The scheduler ends no chunk inside such a picture, but a cached prefix may end there."""
        if not self.config.model_config.is_mm_prefix_lm:
            return None
        runs = []
        for name in (name for name in chunks if name in self._seeing):
            start = self._seeing[name].request.computed_bound
            for first, last in _runs(self._seeing[name].features):
                if max(first, start) < last < start + chunks[name]:
                    runs.append(np.arange(last, max(first, start), -1) - start + firsts[name])
        if not runs:
            return None
        keys, upload = np.concatenate(runs), self.device.upload
        return LaterKeys(upload(keys - 1), upload(keys), Layout.of([*map(len, runs)], upload))


def _runs(features: list[Any]) -> Iterator[tuple[int, int]]:
    """The first and the last position of each run of placeholders."""
    for feature in features:
        yield from feature.mm_position.extract_embeds_range()
