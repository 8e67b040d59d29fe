"""Time transformers, and servers with OpenAI's completions API, on the same token ids."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import openai

from vllm_npu_spec.tools.bench.workload import (
    BenchError,
    Case,
    Contender,
    Prompts,
    Sample,
    Workload,
)

TIMEOUT = 600  # seconds without a byte


class Transformers(Contender):
    def __init__(self, work: Workload, dtype: str, assisted: bool) -> None:
        from vllm_npu_spec.devices import get_device

        super().__init__(work)
        get_device().load()
        self.device, self.dtype = get_device().binding.device_type, dtype
        self.model, self.options = self._load(work.model), dict[str, Any]()
        if assisted:
            self.options["assistant_model"] = self._load((work.spec or {})["model"])
        elif self.device == "cuda":  # `generate` then compiles the step and replays it as a graph.
            self.options["cache_implementation"] = "static"

    def _load(self, name: str) -> Any:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        if not self.work.dummy:
            return AutoModelForCausalLM.from_pretrained(name, dtype=self.dtype).to(self.device)
        with torch.device(self.device):
            config, dtype = AutoConfig.from_pretrained(name), getattr(torch, self.dtype)
            return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    def warm_up(self, case: Case) -> None:
        if "cache_implementation" not in self.options:
            return super().warm_up(case)
        for prompts in self.work.turns(case):  # Each new shape compiles.
            self.take_turn(case, prompts)

    def decode(self, prompts: Prompts, tokens: int) -> Sample:
        import torch

        model, work, width = self.model, self.work, max(map(len, prompts))
        padded = torch.tensor([[-1] * (width - len(p)) + p for p in prompts], device=model.device)
        eos = model.generation_config.eos_token_id if work.stops_at_eos else None
        stopwatch = Stopwatch(eos if isinstance(eos, list) else [] if eos is None else [eos])
        sampling = {"temperature": work.temperature, "top_k": 0, "top_p": 1.0}
        model.generate(
            padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            max_new_tokens=tokens,
            eos_token_id=eos,
            pad_token_id=0,
            do_sample=work.temperature > 0,
            streamer=stopwatch,
            **(sampling if work.temperature else {}),
            **self.options,
        )
        return stopwatch.sample()


class Stopwatch:
    """A streamer for `generate`, which hands it the prompts and then each step's tokens."""

    def __init__(self, eos: list[int]) -> None:
        self.eos, self.ended = eos, False
        self.arrivals: list[tuple[float, int]] = []

    def put(self, tokens: Any) -> None:
        if not self.ended:
            ids = tokens.flatten().tolist()
            self.ended = bool(self.arrivals) and any(token in self.eos for token in ids)
            self.arrivals.append((time.perf_counter(), len(ids)))

    def end(self) -> None:
        self.ended = True

    def sample(self) -> Sample:
        (sent, _), (first, _), *later = self.arrivals
        tokens = sum(count for _, count in later)
        return Sample(self.arrivals[-1][0] - first, tokens, [first - sent])


class Server(Contender):
    def __init__(self, work: Workload, name: str, url: str) -> None:
        super().__init__(work)
        self.name, self.url = name, url.rstrip("/").removesuffix("/v1") + "/v1"
        with self._explained():
            self.client = openai.OpenAI(
                base_url=self.url,
                api_key="none",  # or OPENAI_API_KEY would be sent to this server
                timeout=TIMEOUT,
                max_retries=0,  # A retry would be timed as one slow answer.
                default_headers={"Connection": "close"},  # A server may drop one between turns.
            )
            self.model = self.client.models.list().data[0].id

    def decode(self, prompts: Prompts, tokens: int) -> Sample:
        """From the batch's first token to its last: a stream does not say what one step made."""
        sent, firsts, lasts, counts = zip(*self._ask(prompts, tokens, math.inf), strict=True)
        waits = [first - sent[0] for first in firsts]
        return Sample(max(lasts) - min(firsts), sum(counts) - len(counts), waits)

    def serve(self, prompts: Prompts, tokens: int, rate: float) -> Sample:
        answers = self._ask(prompts, tokens, rate)
        samples = (Sample(last - due, count, [first - due]) for due, first, last, count in answers)
        return sum(samples, Sample())

    def _ask(self, prompts: Prompts, tokens: int, rate: float) -> list[tuple[Any, ...]]:
        """For each request: when it was due, when its first and last text came, and its tokens."""
        streams, started = [], time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            for i, prompt in enumerate(prompts):
                due = started + i / rate
                time.sleep(max(0, due - time.perf_counter()))
                streams.append((due, pool.submit(self._complete, prompt, tokens)))
        with self._explained():
            return [(due, *stream.result()) for due, stream in streams]

    def _complete(self, prompt: list[int], tokens: int) -> tuple[float, float, int]:
        stream = self.client.completions.create(
            model=self.model,
            prompt="",
            max_tokens=tokens,
            temperature=self.work.temperature,
            stream=True,
            stream_options={"include_usage": True},
            # As an argument, each id would be type-checked within the time to the first token.
            extra_body={"prompt": prompt}
            | ({} if self.work.stops_at_eos else {"ignore_eos": True}),
        )
        times, counts = [], []
        with stream:
            for chunk in stream:
                if chunk.choices:
                    times.append(time.perf_counter())
                if chunk.usage:
                    counts.append(int(chunk.usage.completion_tokens))
        return times[0], times[-1], counts[-1]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
            return
        except openai.APIStatusError as error:
            problem = f"answered {error.status_code}: {error.response.text[:300]}"
        except openai.APIConnectionError as error:
            problem = f"cannot be reached ({error.__cause__}). Start it first"
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            problem = f"does not answer as OpenAI's API does, with token counts ({error!r})"
        except Exception as error:  # The client passes on its transport's errors in a stream.
            problem = f"gave no whole answer ({error!r})"
        raise BenchError(f"The server {self.name} at {self.url} {problem}.")
