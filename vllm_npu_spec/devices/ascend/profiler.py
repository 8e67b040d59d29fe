"""vLLM's profiler switches, on torch_npu's profiler: torch's own cannot see the card."""

from torch_npu import profiler
from vllm.config import ProfilerConfig
from vllm.profiler.wrapper import WorkerProfiler


class AscendProfiler(WorkerProfiler):
    def __init__(self, config: ProfilerConfig, name: str) -> None:
        if config.profiler != "torch":
            raise ValueError(f"Ascend has no {config.profiler} profiler. Set profiler to torch.")
        super().__init__(config)
        self._profile = profiler.profile(
            activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
            record_shapes=config.torch_profiler_record_shapes,
            profile_memory=config.torch_profiler_with_memory,
            with_stack=config.torch_profiler_with_stack,
            on_trace_ready=profiler.tensorboard_trace_handler(config.torch_profiler_dir, name),
        )

    def _start(self) -> None:
        self._profile.start()

    def _stop(self) -> None:
        self._profile.stop()
