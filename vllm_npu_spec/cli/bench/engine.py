"""Time our own engine, one way of running at a time."""

import time
from functools import partial
from typing import Any

from vllm_npu_spec.cli.bench.workload import BenchError, Prompts, Run, Sample, Workload
from vllm_npu_spec.cli.shutdown import shut_down

WAYS = {
    "plain": "no drafter",
    "eager": "target and drafter both eager",
    "eager-drafter": "a graph for the target, and an eager drafter",
    "replay": "one replay a step",
    "adaptive": "one replay, with npu_spec.adaptive",
}


def engine_options(work: Workload, way: str) -> dict[str, Any]:
    spec = None if way == "plain" or work.spec is None else dict(work.spec)
    longest = max(len(prompt) for pool in work.prompts.values() for prompt in pool)
    # Early requests decode while later ones are read in, and none may run into the limit.
    headroom = 16 * (max(work.batch_sizes) + 3)
    options = {
        "model": work.model,
        "speculative_config": spec,
        "max_model_len": longest + work.tokens + headroom,
        "max_num_seqs": max(work.batch_sizes),
        "compilation_config": {"decode_cudagraph_capture_request_sizes": work.batch_sizes},
        "enable_prefix_caching": False,
        "skip_tokenizer_init": None not in work.prompts,
        "use_tqdm_on_load": False,
        "worker_cls": "vllm_npu_spec.cli.bench.worker.TimedWorker",
    } | work.engine_args
    if way == "eager":
        options["enforce_eager"] = True
    elif way == "eager-drafter" and spec:
        spec["enforce_eager"] = True
    elif way == "adaptive":
        options["additional_config"] = {"npu_spec": {"adaptive": True}}
    return options


def time_engine(work: Workload, way: str) -> list[Run]:
    from vllm import LLM
    from vllm.platforms import current_platform

    if not type(current_platform).__module__.startswith("vllm_npu_spec"):
        raise BenchError("vLLM is not using the plugin here. Set VLLM_NPU_SPEC_DEVICE=cuda or cpu.")
    llm, runs = LLM(**engine_options(work, way)), []
    try:
        for batch, context in work.cases():
            runs.append(work.measure(way, batch, context, partial(decode, llm, work)))
            runs[-1].facts = llm.collective_rpc("facts")[0]
    finally:
        shut_down(llm)
    return runs


def decode(llm: Any, work: Workload, prompts: Prompts, tokens: int) -> Sample:
    """Time the steps from when every request has a token until the first is done.

    Requests are cut off, not given a limit: the engine runs a step ahead, and would spare the last
    tokens their step if it saw the end coming.
    """
    from vllm import SamplingParams
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind

    engine, names = llm.llm_engine, []
    params = SamplingParams(
        temperature=work.temperature,
        max_tokens=None,
        ignore_eos=not work.stops_at_eos,
        output_kind=RequestOutputKind.DELTA,
    )
    lengths, sample, ended = {}, Sample(), False
    for prompt in prompts:
        name = str(next(llm.request_counter))
        names.append(engine.add_request(name, tokens_input(prompt), params))
        lengths[name] = len(prompt)

    def step() -> dict[str, int]:
        nonlocal ended
        outputs = engine.step()
        ended = ended or any(output.finished for output in outputs)
        yields = {output.request_id: len(output.outputs[0].token_ids) for output in outputs}
        for name, count in yields.items():
            lengths[name] += count
        return yields

    waiting = set(lengths)
    while waiting and not ended:
        waiting -= step().keys()
    left = dict.fromkeys(lengths, tokens - 1)
    before, started = llm.collective_rpc("clocks")[0], time.perf_counter()
    while not ended and min(left.values()) > 0:
        for name, count in step().items():
            left[name] -= count
            sample.step_yields.append(count)
            sample.kv_tokens += lengths[name]
    sample.seconds = time.perf_counter() - started
    after = llm.collective_rpc("clocks")[0]

    engine.abort_request(names, internal=True)
    for _ in range(2):  # Collect the step that is in flight.
        engine.step()
    if waiting or after["prefill_steps"] > before["prefill_steps"]:
        raise BenchError(
            f"A batch of {len(prompts)} did not decode together, so the KV cache is likely too "
            "small. Lower --batch-sizes, or raise kv_cache_memory_bytes in --engine-args."
        )
    sample.tokens, sample.steps = sum(sample.step_yields), len(sample.step_yields) // len(prompts)
    sample.host_seconds = after["host_seconds"] - before["host_seconds"]
    sample.launch_seconds = after["launch_seconds"] - before["launch_seconds"]
    return sample
