"""Time our own engine, run one way."""

import time
from collections import deque
from typing import Any

from vllm_npu_spec.tools.bench.workload import (
    BenchError,
    Case,
    Contender,
    Prompts,
    Sample,
    Workload,
)

WAYS = {
    "plain": "no drafter",
    "eager": "target and drafter both eager",
    "eager-drafter": "a graph for the target, and an eager drafter",
    "replay": "one replay a step",
    "adaptive": "one replay, with npu_spec.adaptive",
    "no-lookup": "one replay, with the drafter alone",
}
SETTINGS = {"adaptive": {"adaptive": True}, "no-lookup": {"lookup": False}}  # of npu_spec, by way
MEMORY_OPTIONS = {"kv_cache_memory_bytes", "num_gpu_blocks_override", "gpu_memory_utilization"}


def speculative_config(work: Workload, k: int | None) -> dict[str, Any]:
    spec = dict(work.spec or {})
    if k:
        spec["num_speculative_tokens"] = k
        if length := spec.get("synthetic_acceptance_length"):
            spec["synthetic_acceptance_length"] = min(length, k + 1)
    return spec


def additional_config(work: Workload, way: str) -> dict[str, Any]:
    given = work.engine_args.get("additional_config") or {}
    return given | {"npu_spec": given.get("npu_spec", {}) | SETTINGS[way]}


def engine_options(work: Workload, way: str, k: int | None, block_size: int) -> dict[str, Any]:
    batch = max(work.batch_sizes)
    # Early requests of a batch decode while later ones are read in. None may run into the limit.
    length = work.longest_prompt + work.tokens + (0 if work.rates else 16 * (batch + 3))
    options: dict[str, Any] = {
        "model": work.model,
        "speculative_config": None if way == "plain" else speculative_config(work, k),
        "max_model_len": length,
        "max_num_seqs": batch,
        "enable_prefix_caching": False,
        "skip_tokenizer_init": None not in work.prompts,
        "use_tqdm_on_load": False,
        "worker_cls": "vllm_npu_spec.tools.bench.worker.TimedWorker",
    }
    if not work.rates:  # Arrivals meet the graphs that a server would have.
        options["compilation_config"] = {"decode_cudagraph_capture_request_sizes": work.batch_sizes}
    options |= work.engine_args
    # Only the engine knows the model's own length, which a limit of None or -1 asks for.
    if not MEMORY_OPTIONS & options.keys() and (options["max_model_len"] or 0) > 0:
        # Several engines share the device, so each takes only the blocks that the workload fills.
        # The count overrides the bytes, which only keep the engine from claiming its usual share.
        block = options.get("block_size") or block_size
        block *= options.get("decode_context_parallel_size", 1)
        blocks = max(batch * (length // block + 3), options["max_model_len"] // block + 3)
        options |= {"num_gpu_blocks_override": blocks + 1, "kv_cache_memory_bytes": 1}
    if way == "eager":
        options["enforce_eager"] = True
    elif way == "eager-drafter":
        options["speculative_config"] = speculative_config(work, k) | {"enforce_eager": True}
    elif way in SETTINGS:
        options["additional_config"] = additional_config(work, way)
    return options


class Engine(Contender):
    def __init__(self, work: Workload, way: str, k: int | None = None) -> None:
        from vllm import LLM
        from vllm.platforms import current_platform

        from vllm_npu_spec.devices import get_device

        if not type(current_platform).__module__.startswith("vllm_npu_spec"):
            raise BenchError(
                "vLLM is not using the plugin here. Set VLLM_NPU_SPEC_DEVICE=cuda or cpu."
            )
        super().__init__(work)
        try:
            self.llm = LLM(**engine_options(work, way, k, get_device().block_size))
        except ValueError as error:
            if "max_model_len" in work.engine_args or "derived max_model_len" not in str(error):
                raise
            raise BenchError(  # vLLM would blame a length that the user never gave.
                f"The longest prompt has {work.longest_prompt} tokens, and with its answer that is "
                "more than the model takes. Use shorter --prompts or --contexts, or fewer --tokens."
            ) from error
        self.engine = self.llm.llm_engine

    def prepare(self, cases: list[Case]) -> dict[Case, dict[str, Any]]:
        """Memory is read now, since a card's count would include the engines that start later."""
        facts = {}
        for case in cases:
            self.warm_up(case)
            facts[case] = self.llm.collective_rpc("facts")[0]
        # Reading it empties the allocator's cache. Claim that memory before another engine does.
        self.warm_up(max(cases, key=lambda case: case.batch * (case.context or 1)))
        return facts

    def close(self) -> None:
        self.engine.engine_core.shutdown()

    def decode(self, prompts: Prompts, tokens: int) -> Sample:
        """Time the steps from when every request has a token until the first is done.

        Requests are cut off, not given a limit: the engine runs a step ahead, and would spare the
        last tokens their step if it saw the end coming.
        """
        sample, sent = Sample(), time.perf_counter()
        lengths = {self._send(prompt, None): len(prompt) for prompt in prompts}
        ends: set[str] = set()

        def step() -> dict[str, int]:
            outputs = {output.request_id: output.outputs[0] for output in self.engine.step()}
            for name, output in outputs.items():
                lengths[name] += len(output.token_ids)
            ends.update(output.finish_reason for output in outputs.values() if output.finished())
            return {name: len(output.token_ids) for name, output in outputs.items()}

        waiting = set(lengths)
        while waiting and not ends:
            answered = waiting & step().keys()
            sample.first_token_seconds += [time.perf_counter() - sent] * len(answered)
            waiting -= answered
        left = dict.fromkeys(lengths, tokens - 1)
        before, started = self._clocks(), time.perf_counter()
        while not ends and min(left.values()) > 0:
            for name, count in step().items():
                left[name] -= count
                sample.step_yields.append(count)
                sample.kv_tokens += lengths[name]
            sample.seconds = time.perf_counter() - started
        spent = self._clocks(since=before)

        self.engine.abort_request(list(lengths))
        self._drain()
        if spent["prefill_steps"] or (waiting and "stop" not in ends):
            raise BenchError(
                f"A batch of {len(prompts)} did not decode together. Lower --batch-sizes, or raise "
                "max_num_batched_tokens or the KV cache's size in --engine-args."
            )
        sample.tokens = sum(sample.step_yields)
        sample.steps = len(sample.step_yields) // len(prompts)
        sample.host_seconds, sample.launch_seconds = spent["host_seconds"], spent["launch_seconds"]
        return sample

    def serve(self, prompts: Prompts, tokens: int, rate: float) -> Sample:
        """As in a server, a request that arrives during a step waits for the next one."""
        sample, before, started = Sample(), self._clocks(), time.perf_counter()
        coming = deque((started + i / rate, prompt) for i, prompt in enumerate(prompts))
        arrived: dict[str, float] = {}
        answering: set[str] = set()
        while coming or arrived:
            if not arrived:
                time.sleep(max(0, coming[0][0] - time.perf_counter()))
            while coming and coming[0][0] <= time.perf_counter():
                due, prompt = coming.popleft()
                arrived[self._send(prompt, tokens)] = due
            outputs, now = self.engine.step(), time.perf_counter()
            for output in outputs:
                name, count = output.request_id, len(output.outputs[0].token_ids)
                sample.tokens += count
                if name not in answering:
                    answering.add(name)
                    sample.first_token_seconds.append(now - arrived[name])
                elif not output.finished:  # A last step is cut short, whatever it accepted.
                    sample.step_yields.append(count)
                if output.finished:
                    sample.seconds += now - arrived.pop(name)
        self._drain()
        spent = self._clocks(since=before)
        sample.steps = spent["decode_steps"] + spent["prefill_steps"]
        sample.replays = spent["replays"] + spent["prefill_replays"]
        return sample

    def _send(self, prompt: list[int], tokens: int | None) -> str:
        from vllm import SamplingParams
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        params = SamplingParams(
            temperature=self.work.temperature,
            max_tokens=tokens,
            ignore_eos=not self.work.stops_at_eos,
            output_kind=RequestOutputKind.DELTA,
        )
        name = str(next(self.llm.request_counter))
        self.engine.add_request(name, tokens_input(prompt), params)
        return name

    def _clocks(self, since: dict[str, Any] | None = None) -> dict[str, Any]:
        now = self.llm.collective_rpc("clocks")[0]
        return {name: value - (since or {}).get(name, 0) for name, value in now.items()}

    def _drain(self) -> None:
        """Collect the steps in flight, so that the device is idle for the next contender."""
        for _ in range(1 + self.engine.vllm_config.max_concurrent_batches):
            self.engine.step()
