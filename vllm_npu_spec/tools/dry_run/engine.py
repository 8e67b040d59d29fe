"""vLLM's own parser, config, engine core and scheduler, around one worker on the dry device."""

import contextlib
import functools
import gc
import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch_npu
from vllm import AsyncEngineArgs, SamplingParams
from vllm.config import VllmConfig
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from vllm_npu_spec.devices import get_device
from vllm_npu_spec.tools.dry_run import checkpoint, holders, report
from vllm_npu_spec.tools.dry_run.card import Card
from vllm_npu_spec.tools.dry_run.dispatch import DryDevice
from vllm_npu_spec.tools.dry_run.options import CHIP_NAMES, UsageError
from vllm_npu_spec.tools.dry_run.ranks import first_rank
from vllm_npu_spec.tools.dry_run.tape import CountingTape
from vllm_npu_spec.tools.sim import graphs
from vllm_npu_spec.tools.sim.device import memory_functions

DECODE_STEPS = 3


def dry_run(options: Namespace) -> dict:
    """Returns the report. The process must be under npu-sim, with the dry run's `VARIABLES`."""
    card = {"NPU_SIM_MEMORY_MB": str(round(options.card_gib * 1024))}
    card |= {"NPU_SIM_CHIP": CHIP_NAMES[options.chip]} if options.chip else {}
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, card):
        config, notes = _configure(options, Path(folder))
        batch, context = _workload(options, config)
        params = SamplingParams(
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            logprobs=options.logprobs,
            max_tokens=config.model_config.max_model_len - context,
            ignore_eos=True,
        )
        with first_rank(config), dry_device() as device, contextlib.ExitStack() as cleanup:
            device.meter.context = context
            core = EngineCore(config, functools.partial(_Executor, device, cleanup), False)
            try:
                _serve(core, params, batch, context)
                return report.build(options, notes, config, core.model_executor, batch, context)
            finally:
                core.shutdown()


@contextlib.contextmanager
def dry_device() -> Iterator[DryDevice]:
    """An empty card of NPU_SIM_MEMORY_MB."""
    device = DryDevice(Card())
    npu, accelerator = memory_functions(device.card)
    # What the plugin and vLLM keep for the life of a process would be on no card.
    vars(get_device()).clear()
    type(get_device()).__init__(get_device())
    rotary_embedding._ROPE_DICT.clear()
    gc.freeze()  # A start-up collects a dozen times, and each would walk all of vLLM.
    with (
        patch.multiple(torch_npu.npu, **npu),
        patch.multiple(torch.accelerator, **accelerator),
        patch.object(graphs, "Tape", functools.partial(CountingTape, device)),
        patch.object(DefaultModelLoader, "load_weights", lambda *args, **kwargs: None),
        # vLLM keeps a meta copy of each weight, which here would be the weight itself.
        patch.object(layerwise, "capture_layer_to_meta", lambda layer: ({}, {})),
        device,
    ):
        yield device


@functools.cache
def _parser() -> FlexibleArgumentParser:
    parser = FlexibleArgumentParser(prog="vllm")
    ServeSubcommand().subparser_init(parser.add_subparsers(required=True, dest="subparser"))
    return parser


def parse_line(line: list[str]) -> Namespace:
    args = _parser().parse_args(line[1:])
    ServeSubcommand().validate(args)
    return args


def _configure(options: Namespace, folder: Path) -> tuple[VllmConfig, list[str]]:
    args = parse_line(options.line)
    source = args.model_tag or args.model
    args.model, notes = checkpoint.prepare_target(
        source, folder / "target", options.layers, args.quantization == "ascend"
    )
    spec = args.speculative_config or {}
    if spec.get("model") == source and spec.get("method") != "draft_model":
        spec["model"] = args.model
    elif spec.get("model") not in (None, "ngram", "[ngram]"):
        spec["model"] = checkpoint.prepare_drafter(
            spec["model"], folder / "drafter", options.layers
        )
    sees = "vision_config" in checkpoint.read_config(args.model)
    has_processor = any(Path(args.model).glob("*processor_config.json"))
    args.skip_tokenizer_init, args.use_tqdm_on_load = not (sees and has_processor), False
    # These need a tokenizer, and act only on requests with a thinking budget or a grammar.
    args.reasoning_parser = args.structured_outputs_config.reasoning_parser = ""
    args.reasoning_config = None
    engine_args = AsyncEngineArgs.from_cli_args(args)
    config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER, args.headless)
    if sees and not (config.model_config.supports_multimodal_inputs or args.language_model_only):
        notes.append(
            "The vision tower does not count. It needs the processor's and tokenizer's files."
        )
    if config.kv_transfer_config:
        config.kv_transfer_config = None
        notes.append(
            "The connector's flags are checked, but its transfers and buffers do not count."
        )
    return config, notes


def _workload(options: Namespace, config: VllmConfig) -> tuple[int, int]:
    most, longest = config.scheduler_config.max_num_seqs, config.model_config.max_model_len
    batch, context = options.batch or min(16, most), options.context or min(2048, longest // 2)
    if batch > most:
        raise UsageError(f"--batch {batch} is above the line's --max-num-seqs of {most}.")
    if context >= longest:
        raise UsageError(f"--context {context} must be below --max-model-len, {longest}.")
    return batch, context


def _serve(core: EngineCore, params: SamplingParams, batch: int, context: int) -> None:
    """Prefills every prompt, and stops after a few steps in which all requests decode."""
    for number in range(batch):
        request = EngineCoreRequest(
            request_id=str(number),
            prompt_token_ids=[1] * context,
            mm_features=None,
            sampling_params=params.clone(),
            pooling_params=None,
            arrival_time=0.0,
            lora_request=None,
            cache_salt=str(number),  # The prompts are equal, and must not share their blocks.
            data_parallel_rank=None,
        )
        core.add_request(*core.preprocess_add_request(request))
    steps = core.model_executor.steps
    while sum(not step.prompt_tokens for step in steps[-DECODE_STEPS:]) < DECODE_STEPS:
        core.post_step(core.step_fn()[1])
        if core.scheduler.get_num_unfinished_requests() < batch:
            raise UsageError("A request reached --max-model-len too early. Lower --context.")
    if steps[-1].requests < batch:
        raise UsageError(
            f"Only {steps[-1].requests} of {batch} requests of {context} tokens run at once, in a "
            f"cache of {report.cache_tokens(core.vllm_config)} tokens. Lower --batch or --context."
        )


class _Executor(UniProcExecutor):
    """Notes the memory after each stage of the start-up, and the launches of each step."""

    def __init__(
        self, device: DryDevice, cleanup: contextlib.ExitStack, config: VllmConfig
    ) -> None:
        self.device = device
        self.steps: list[report.Step] = []
        self.peaks: dict[str, int] = {}
        self._prompt_left: dict[str, int] = {}
        with self._stage("loading", holders.WEIGHTS):
            super().__init__(config)
            worker = self.driver_worker.worker
            # vLLM builds a tower that it skips on the meta device, which here is the card.
            for layer in worker.runner.step.target.model.modules():
                if isinstance(layer, StageMissingLayer) and layer.module:
                    for parameter in layer.module.parameters():
                        parameter.data = parameter.new_empty(0)
        device.card.label(holders.expert_storages(worker), holders.EXPERTS)
        device.card.label(holders.request_storages(worker), holders.REQUESTS)
        cleanup.enter_context(device.parts.following(worker.runner.step, get_device().kernels))

    @contextlib.contextmanager
    def _stage(self, name: str, purpose: str) -> Iterator[None]:
        card = self.device.card
        card.purpose, card.high_water = purpose, card.reserved()
        yield
        self.peaks[name] = max(self.peaks.get(name, 0), card.high_water)

    def determine_available_memory(self) -> Any:
        with self._stage("profiling", holders.REQUESTS):
            return super().determine_available_memory()

    def initialize_from_config(self, kv_cache_configs: Any) -> Any:
        with self._stage("capture", "KV cache"):
            return super().initialize_from_config(kv_cache_configs)

    def compile_or_warm_up_model(self) -> Any:
        with self._stage("capture", "graphs"):
            result = super().compile_or_warm_up_model()
        self.split = self.device.card.split()
        return result

    def execute_model(self, scheduler_output: SchedulerOutput, non_block: bool = False) -> Any:
        scheduled, left = scheduler_output.num_scheduled_tokens, self._prompt_left
        for new in scheduler_output.scheduled_new_reqs:
            left[new.req_id] = new.prompt_len - new.num_computed_tokens
        chunks = {name: min(tokens, left[name]) for name, tokens in scheduled.items()}
        left |= {name: left[name] - chunk for name, chunk in chunks.items()}
        if scheduled:
            step = report.Step(len(scheduled), sum(scheduled.values()), sum(chunks.values()), [])
            self.steps.append(step)
            self.device.launches = step.launches
        with self._stage("serving", "activations"):
            return super().execute_model(scheduler_output, non_block)

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        with self._stage("serving", "activations"):
            output = super().sample_tokens(grammar_output, non_block)
        self.device.launches = None
        return output
