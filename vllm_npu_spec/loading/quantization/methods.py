"""Layers with int8 activations: hold the checkpoint's tensors, then hand them to the device."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase, RowParallelLinear

from vllm_npu_spec.layers.moe import RoutesOnDevice, first_local_expert
from vllm_npu_spec.ops.int8 import Int8Weight, Quantized, StaticInput, unpack
from vllm_npu_spec.ops.kernels import Experts, Int8Norm, Kernels, Linear
from vllm_npu_spec.ops.packed import Packed

SHARDS: dict[Any, int] = {"q": 0, "k": 1, "v": 2}


class Scheme(NamedTuple):
    bits: int  # of a weight. With 4, a byte holds two outputs.
    vectors: tuple[str, ...]  # the tensors that come with it


def add_parameter(layer: nn.Module, name: str, data: Tensor, **attributes: Any) -> None:
    parameter = nn.Parameter(data, requires_grad=False)
    vars(parameter).update(attributes)
    setattr(layer, name, parameter)


def take(layer: nn.Module, name: str) -> Tensor:
    """Remove a parameter, so that a device that repacks it does not hold it twice."""
    data = getattr(layer, name).data
    delattr(layer, name)
    return data


def refuse_nans(layer: Any) -> None:
    for name, data in layer.named_parameters(recurse=False):
        if name != "bias" and data.is_floating_point() and data.isnan().any():
            where = getattr(layer, "prefix", None) or layer.layer_name
            raise ValueError(f"There is NaN in the {name} of {where}. Make these weights again.")


def take_values(layer: nn.Module, name: str, bits: int) -> Tensor:
    return take(layer, name).view(torch.uint8 if bits == 4 else torch.int8)


def sum_over_ranks(x: Tensor) -> Tensor:
    """Over the host network: the cards' collectives would time out on a rank that loads slowly."""
    total = x.to("cpu", copy=True)
    torch.distributed.all_reduce(total, group=get_tp_group().cpu_group)
    return total.to(x.device)


class Int8Linear(LinearMethodBase):
    """Each vector has a value for each output, so that fused parts can differ in any of them."""

    process_weights_after_loading = staticmethod(refuse_nans)

    def __init__(self, scheme: Scheme) -> None:
        self.bits, self.vectors = scheme

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *sizes: Any,
        weight_loader: Callable[..., None],
        **unused: Any,
    ) -> None:
        self.widths, outputs = output_partition_sizes, sum(output_partition_sizes)
        values = torch.empty(outputs * self.bits // 8, input_size_per_partition, dtype=torch.int8)
        layout = {"input_dim": 1, "output_dim": 0, "packed_dim": 0, "packed_factor": 8 // self.bits}
        add_parameter(layer, "weight", values, weight_loader=weight_loader, **layout)

        def load(parameter: Tensor, loaded: Tensor, shard: Any = None) -> None:
            """`shard` names a part, a tuple of parts, or with None all of them."""
            if loaded.numel() == 1:
                parts = parameter.data.split(self.widths)
                named = shard if isinstance(shard, tuple) else [SHARDS.get(shard, shard)]
                for index in range(len(parts)) if shard is None else named:
                    parts[index].fill_(loaded.item())
            else:
                weight_loader(parameter, loaded.flatten(), *([] if shard is None else [shard]))

        for name in self.vectors:
            dtype = torch.int32 if name == "quant_bias" else torch.float32
            vector = torch.zeros(outputs, dtype=dtype)
            add_parameter(layer, name, vector, output_dim=0, weight_loader=load)

    def pack(self, kernels: Kernels, layer: Any) -> Linear:
        weights = self._weights(layer)
        parts = [kernels.pack_int8_linear(weight) for weight in weights]
        self.is_whole, self.static = len(parts) == 1, weights[0].static
        return parts[0] if self.is_whole else Packed(_side_by_side, parts)

    def pack_norm(
        self, kernels: Kernels, weight: Tensor, eps: float, as_tensor: bool
    ) -> Packed[tuple[Any, Tensor]] | None:
        """A norm with a residual that returns this layer's input in int8, if there can be one."""
        if not self.is_whole or (as_tensor and self.static is None):
            return None
        norm = kernels.pack_int8_norm(weight, eps, self.static)
        return Packed(_values_only, norm) if norm and as_tensor else norm

    def _weights(self, layer: nn.Module) -> list[Int8Weight]:
        """One weight, or one for each fused part if they quantize their input differently."""
        values = take_values(layer, "weight", self.bits)
        loaded = {name: take(layer, name) for name in self.vectors}
        if "input_scale" not in loaded:
            return [Int8Weight(values, loaded["weight_scale"])]
        step = loaded["input_scale"]
        offset = loaded.get("input_offset", loaded.get("input_zero_point", step * 0)).int()
        sums = values.sum(1, dtype=torch.int32)
        bias = -offset * sums
        if "quant_bias" in loaded:
            # It holds the layer's bias and the offset's correction for whole rows. Each rank
            # corrects its own columns, or the reduction would cancel large rounded terms.
            split = isinstance(layer, RowParallelLinear) and layer.tp_size > 1
            whole = sum_over_ranks(sums) if split else sums
            if not split or layer.tp_rank == 0:
                bias += loaded["quant_bias"] + offset * whole
        scale = loaded["deq_scale"] if "deq_scale" in loaded else loaded["weight_scale"] * step
        alike = (step == step[0]).all() and (offset == offset[0]).all()
        split_up = partial(torch.split, split_size_or_sections=len(step) if alike else self.widths)
        return [
            Int8Weight(v, s.clone(), StaticInput(x[:1].clone(), o[:1].clone(), b.clone()))
            for v, s, x, o, b in zip(
                *map(split_up, (values, scale, step, offset, bias)), strict=True
            )
        ]

    def dequantize(self, layer: Any) -> Tensor:
        values = take_values(layer, "weight", self.bits)
        loaded = {name: take(layer, name) for name in self.vectors}
        scale = loaded.get("weight_scale")
        if scale is None:
            scale = loaded["deq_scale"] / loaded["input_scale"]
        return (unpack(values) * scale[:, None]).to(layer.params_dtype)

    def apply(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        """`x` is a float tensor, or what the norm from `pack_norm` returns."""
        if x.dtype == torch.int8:
            x = Quantized(x, None, layer.params_dtype)
        return layer.packed(x, bias)


def _side_by_side(parts: list[Linear], x: Tensor, bias: Tensor | None) -> Tensor:
    out = torch.cat([part(x, None) for part in parts], -1)
    return out if bias is None else out + bias


def _values_only(norm: Int8Norm, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    rows, total = norm(x, residual)
    return rows.values, total


class Int8Experts(RoutesOnDevice, FusedMoEMethodBase):
    process_weights_after_loading = staticmethod(refuse_nans)

    def __init__(self, moe: Any, bits: int) -> None:
        super().__init__(moe)
        self.bits = bits

    def create_weights(
        self,
        layer: nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        weight_loader: Callable[..., Any],
        **unused: Any,
    ) -> None:
        inner = intermediate_size_per_partition

        def load(
            param: Tensor, loaded_weight: Tensor, *args: Any, shard_id: str, **more: Any
        ) -> Any:
            outputs = hidden_size if shard_id == "w2" else inner * self.moe.tp_size
            column = loaded_weight.reshape(-1, 1).expand(outputs, 1)
            return weight_loader(param, column, *args, shard_id=shard_id, **more)

        shapes = {"w13": (2 * inner, hidden_size), "w2": (hidden_size, inner)}
        for name, (outputs, inputs) in shapes.items():
            values = torch.empty(num_experts, outputs * self.bits // 8, inputs, dtype=torch.int8)
            add_parameter(layer, f"{name}_weight", values, weight_loader=weight_loader)
            scale = torch.zeros(num_experts, outputs, 1, dtype=torch.float32)
            add_parameter(
                layer, f"{name}_weight_scale", scale, weight_loader=load, quant_method="channel"
            )

    def pack(self, kernels: Kernels, layer: Any) -> Experts:
        gate_up, down = (
            Int8Weight(take_values(layer, name, self.bits), take(layer, f"{name}_scale")[..., 0])
            for name in ("w13_weight", "w2_weight")
        )
        return kernels.pack_int8_experts(
            gate_up, down, first_local_expert(layer), layer.global_num_experts
        )

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        """Only vLLM's own kernels need one."""
