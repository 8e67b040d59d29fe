"""Graph mode and capture sizes. As in vLLM, a size counts tokens."""

from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.config.utils import is_runtime_default

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.log import logger

DEFAULT_BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
ARRIVAL_TOKENS, ARRIVALS = 64, 4  # A full batch leaves room in its graphs for so many new prompts.


def configure_graphs(config: VllmConfig, device: Device) -> None:
    """Runs before vLLM fills in its own defaults, and again on a config that it has filled in."""
    compilation = config.compilation_config
    if not is_runtime_default(compilation.mode) and compilation.mode != CompilationMode.NONE:
        logger.info("vllm-npu-spec captures whole steps and does not use torch.compile.")
    compilation.mode = CompilationMode.NONE

    mode = compilation.cudagraph_mode
    if config.model_config.enforce_eager or mode is CUDAGraphMode.NONE:
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        return
    if not is_runtime_default(mode) and mode is not CUDAGraphMode.FULL_DECODE_ONLY:
        logger.info("cudagraph_mode %s becomes FULL_DECODE_ONLY: prefills run eagerly.", mode.name)
    compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY

    width, limits = config.num_speculative_tokens + 1, config.scheduler_config
    most = max(1, min(limits.max_num_seqs, limits.max_num_batched_tokens // width))
    requested = _requested_batch_sizes(config, device, width)
    sizes = sorted({min(size, most) for size in requested})
    segments = sizes[-1]
    if compilation.decode_cudagraph_capture_request_sizes or compilation.cudagraph_capture_sizes:
        segments = max(segments, (compilation.max_decode_cudagraph_capture_tokens or 0) // width)
    else:
        room = ARRIVAL_TOKENS * min(ARRIVALS, most - 1) // width
        segments = max(
            segments, min(max(requested), most + room, limits.max_num_batched_tokens // width)
        )
    if config.model_config.is_hybrid:  # With recurrent state, a request takes one segment at most.
        segments = sizes[-1]
    # vLLM has several ways to give sizes. Leave the one that counts requests; it derives the rest.
    compilation.cudagraph_capture_sizes = compilation.max_cudagraph_capture_size = None
    compilation.decode_cudagraph_capture_request_sizes = sizes
    compilation.max_decode_cudagraph_capture_requests = sizes[-1]
    compilation.max_decode_cudagraph_capture_tokens = segments * width


def _requested_batch_sizes(config: VllmConfig, device: Device, width: int) -> list[int]:
    compilation = config.compilation_config
    if compilation.decode_cudagraph_capture_request_sizes:
        return compilation.decode_cudagraph_capture_request_sizes
    if sizes := compilation.cudagraph_capture_sizes:
        if min(sizes) < 1:
            raise ValueError(f"cudagraph_capture_sizes must be positive, not {sizes}.")
        return [-(-tokens // width) for tokens in sizes]
    tokens = (
        compilation.max_decode_cudagraph_capture_tokens or compilation.max_cudagraph_capture_size
    )
    largest = compilation.max_decode_cudagraph_capture_requests or -(-(tokens or 0) // width)
    largest = largest or max(device.max_graph_requests, device.max_graph_tokens // width)
    return [*(size for size in DEFAULT_BATCH_SIZES if size < largest), largest]


def captured_batch_sizes(config: VllmConfig) -> list[int]:
    """In segments. vLLM's list ends at `max_num_seqs`; the larger ones have room for prompts."""
    compilation = config.compilation_config
    if compilation.cudagraph_mode is CUDAGraphMode.NONE:
        return []
    sizes = compilation.decode_cudagraph_capture_request_sizes
    segments = compilation.max_decode_cudagraph_capture_tokens // (
        config.num_speculative_tokens + 1
    )
    return sorted(
        {*sizes, *(n for n in (*DEFAULT_BATCH_SIZES, segments) if sizes[-1] < n <= segments)}
    )
