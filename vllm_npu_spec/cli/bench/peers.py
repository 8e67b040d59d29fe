"""Time transformers, and servers with OpenAI's completions API, on the same token ids."""

import json
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPException
from typing import Any

from vllm_npu_spec.cli.bench.workload import BenchError, Prompts, Run, Sample, Workload

TIMEOUT = 600  # seconds without a byte


def time_transformers(work: Workload, dtype: str) -> list[Run]:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from vllm_npu_spec.devices import get_device

    get_device().load()
    device = get_device().binding.device_type

    def load(name: str) -> Any:
        if not work.dummy:
            return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
        with torch.device(device):
            config = AutoConfig.from_pretrained(name)
            return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()

    model, spec = load(work.model), work.spec or {}
    # On CUDA, a static cache makes `generate` compile the step and replay it as a CUDA graph.
    static = device == "cuda"
    plain = partial(_generate, model, work, {"cache_implementation": "static"} if static else {})
    runs = [work.measure("transformers", *case, plain, static) for case in work.cases()]
    if spec.get("method") == "draft_model" and not work.dummy:
        assisted = partial(_generate, model, work, {"assistant_model": load(spec["model"])})
        singles = [case for case in work.cases() if case[0] == 1]  # It takes no batches.
        runs += [work.measure("transformers-assisted", *case, assisted) for case in singles]
    return runs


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
        _, (started, _), *later = self.arrivals
        return Sample(self.arrivals[-1][0] - started, sum(count for _, count in later))


def _generate(
    model: Any, work: Workload, options: dict[str, Any], prompts: Prompts, tokens: int
) -> Sample:
    import torch

    width = max(map(len, prompts))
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
        **options,
    )
    return stopwatch.sample()


class Server:
    def __init__(self, name: str, url: str) -> None:
        self.name, self.url = name, url.rstrip("/").removesuffix("/v1") + "/v1"
        self.model = self._talk("models", None, lambda reply: json.load(reply)["data"][0]["id"])

    def time(self, work: Workload) -> list[Run]:
        return [work.measure(self.name, *c, partial(self.decode, work)) for c in work.cases()]

    def decode(self, work: Workload, prompts: Prompts, tokens: int) -> Sample:
        """From the batch's first token to its last: a stream does not say what one step made."""
        request = {
            "model": self.model,
            "max_tokens": tokens,
            "temperature": work.temperature,
            "stream": True,
            "stream_options": {"include_usage": True},
        } | ({} if work.stops_at_eos else {"ignore_eos": True})
        bodies = [request | {"prompt": prompt} for prompt in prompts]
        with ThreadPoolExecutor(len(bodies)) as pool:
            streams = pool.map(lambda body: self._talk("completions", body, _read_stream), bodies)
            firsts, lasts, counts = zip(*streams, strict=True)
        return Sample(max(lasts) - min(firsts), sum(counts) - len(counts))

    def _talk(self, path: str, body: dict[str, Any] | None, read: Any) -> Any:
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        try:
            request = urllib.request.Request(f"{self.url}/{path}", data or None, headers)
            with urllib.request.urlopen(request, timeout=TIMEOUT) as reply:
                return read(reply)
        except urllib.error.HTTPError as error:
            problem = f"answered {error.code}: {error.read(300).decode(errors='replace')}"
        except (OSError, HTTPException) as error:
            problem = f"cannot be reached ({error}). Start it first"
        except (ValueError, LookupError, TypeError) as error:
            problem = f"does not answer as OpenAI's API does, with token counts ({error!r})"
        raise BenchError(f"The server {self.name} at {self.url}/{path} {problem}.")


def _read_stream(reply: Any) -> tuple[float, float, int]:
    """When the first and the last text came, and how many tokens there were."""
    times, usage = [], dict[str, int]()
    for line in reply:
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            chunk = json.loads(data)
            usage = chunk.get("usage") or usage
            if chunk.get("choices"):
                times.append(time.perf_counter())
    return times[0], times[-1], usage["completion_tokens"]
