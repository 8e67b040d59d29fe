"""What a device offers: kernels, memory, copies and graphs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from vllm_npu_spec.devices.graph import Graph
from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.ops.kernels import Kernels
from vllm_npu_spec.ops.ways import Offers


@dataclass(frozen=True)
class Binding:
    """The names by which torch knows a device."""

    device_type: str
    dispatch_key: str
    dist_backend: str
    check_torch_build: Callable[[], None] = lambda: None
    group_name: Callable[[Any], str] = str  # by which the device's operators know a process group
    more_dtypes: tuple[torch.dtype, ...] = ()  # beyond those of the device's own operators
    facts: tuple[tuple[str, str], ...] = ()  # that a bug report should give beside the versions
    stopwatch: str = "vllm_npu_spec.proof.timing:measure"  # the function that times a way
    holds_values: bool = True  # If not, a way can be timed but never proved.


@dataclass(frozen=True)
class IndexerShape:
    heads: int
    head_size: int
    count: int  # the keys that it selects for a query


@dataclass(frozen=True)
class ModelShape:
    """What one rank's kernels see of a model."""

    name: str
    max_len: int
    heads: int  # in one attention call, so with those that context parallelism gathers
    kv_heads: int
    head_size: int  # of queries and keys; for MLA without the rotary part
    value_size: int
    rotary_size: int
    latent_size: int  # 0 without MLA
    experts: int  # over all ranks; 0 without MoE
    local_experts: int
    context_shards: int  # the decode context parallel size
    indexer: IndexerShape | None = None  # of sparse attention


class Device(ABC):
    name: str
    binding: Binding
    dtypes: tuple[torch.dtype, ...]
    visible_devices_variable = "VLLM_NPU_SPEC_VISIBLE_DEVICES"
    ray_resource = "GPU"  # Ray numbers only accelerators, so CPU workers use logical GPUs.
    offers: Offers = MappingProxyType({})  # the ways that start-up proves and picks among
    block_size: int  # tokens a page, unless the user picks another of `block_sizes`
    block_sizes: tuple[int, ...]
    # By default, the largest graph has this many segments or this many tokens, whichever is more.
    max_graph_requests: int
    max_graph_tokens = 0
    max_decode_rows: int  # the longest query that attention takes as a decode
    # The KV connectors that can reach its memory, each with the defaults of its extra config.
    connectors: ClassVar[dict[str, dict[str, str]]] = {"NixlConnector": {}}
    transfer_alignment = 1  # bytes, of the address of memory that a connector registers

    # Set by `open`.
    torch_device: torch.device
    kernels: Kernels

    @property
    def auto_dtypes(self) -> tuple[torch.dtype, ...]:
        """What `--dtype auto` may pick: the model's own if it is listed, else the first."""
        return self.dtypes

    def load(self) -> None:  # noqa: B027
        """Import the device's software stack, or say what is wrong with it. Opens no hardware."""

    def versions(self) -> dict[str, str]:
        """Of what lies below torch, for a bug report. Works even if `load` does not."""
        return {}

    def total_memory(self, index: int) -> int:
        """Of the card with this physical index, without opening it in this process."""
        raise NotImplementedError(f"The {self.name} device has no memory of its own.")

    def usable_length(self, max_len: int) -> int:
        """`max_len`, or a little less if only the room for drafts keeps it from being served."""
        return max_len

    def check_model(self, shape: ModelShape) -> None:  # noqa: B027
        """Raise ValueError for a model that the kernels cannot serve."""

    def overlap_obstacle(self, shape: ModelShape, rows: int, slack: int) -> str | None:
        """Why a decode of so many `rows` cannot run on lengths that are up to `slack` too long."""
        return None

    def bind_cpus(self) -> None:  # noqa: B027
        """Before `open`: keep this process to the host's cores beside its card."""

    def spare_blocks(self, segments: int, reread: int) -> int:
        """How many blocks a cache tensor must show beyond those that the scheduler hands out.

        A batch has at most so many `segments`, which read `reread` blocks more than once.
        """
        return 0

    @abstractmethod
    def open(self, index: int) -> None:
        """Bind the calling thread to a device. Must precede every allocation."""

    def card_index(self) -> int:
        """The one that `open` was given."""
        return 0

    @abstractmethod
    def chip_name(self) -> str:
        """The chip's name."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def kv_cache_bytes(self, profile_run: Callable[[], object], share: float, need: range) -> int:
        """Memory for the KV cache, once the weights are loaded.

        `profile_run` runs the largest steps and returns what must stay allocated beside the cache.
        `share` is the part of the device that the engine may use. `need` runs from what one
        request of full length takes to what a full batch of them takes.
        """

    @abstractmethod
    def used_bytes(self) -> int:
        """Memory in use now."""

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.torch_device)

    def restorer(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """A function that gives a plain tensor the layout which this weight has in memory."""
        if weight.is_contiguous():
            return lambda plain: plain
        like = torch.empty_like(weight, device="meta")
        return lambda plain: torch.empty_like(like, device=plain.device).copy_(plain)

    @abstractmethod
    def copy_in(self, target: Tensor, source: np.ndarray) -> None:
        """Queue a copy to the device. `source` may be changed as soon as this returns."""

    def upload(self, source: np.ndarray) -> Tensor:
        dtype = getattr(torch, source.dtype.name)
        target = torch.empty(source.shape, dtype=dtype, device=self.torch_device)
        self.copy_in(target, source)
        return target

    @abstractmethod
    def copy_out(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        """Queue copies to the host. Only the returned function waits for them."""

    @abstractmethod
    def start_timer(self) -> Callable[[], Callable[[], float]]:
        """Time queued work. Call the result to stop, and its result, later, for the seconds."""

    @abstractmethod
    def new_graph(self, params: RoleParams) -> Graph: ...

    def profiler(self, config: Any, name: str, rank: int, options: dict[str, Any] | None) -> Any:
        """A `WorkerProfiler` for vLLM's `ProfilerConfig`."""
        from vllm.profiler.wrapper import create_worker_profiler

        return create_worker_profiler(
            config, worker_name=name, local_rank=rank, profiler_kwargs=options
        )

    def release_graphs(self) -> None:  # noqa: B027
        """Give back the graphs' memory, once every graph has been dropped."""
