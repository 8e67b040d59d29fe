"""Qwen's gated delta net: projections, a short convolution, the delta rule and a gated norm."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.model_executor.utils import set_weight_attrs

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.cache.recurrent import DeltaState
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.layers.projection import derive
from vllm_npu_spec.ops.delta import DeltaInputs
from vllm_npu_spec.ops.finite import finite

UNIT_EPS = 1e-6  # added to the squared length of a query or a key
OUTPUT_GATES: dict[str, Any] = {"silu": F.silu, "swish": F.silu, "sigmoid": torch.sigmoid}


def _parameter(loader: Any, *shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    parameter = nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)
    set_weight_attrs(parameter, {"weight_loader": loader})
    return parameter


@QwenGatedDeltaNetAttention.register_oot
class GatedDeltaNet(QwenGatedDeltaNetAttention):
    """Of vLLM's layer, only the projections are used: the rest of it chooses among GPU kernels."""

    def __init__(
        self,
        config: Any,
        vllm_config: VllmConfig,
        prefix: str = "",
        gqa_interleaved_layout: bool = False,
        reduce_results: bool = True,
    ) -> None:
        GatedDeltaNetAttention.__init__(self, config, vllm_config, prefix)
        self.gqa_interleaved_layout = gqa_interleaved_layout
        self.key_size, self.value_size = config.linear_key_head_dim, config.linear_value_head_dim
        all_heads, hidden, quant = (
            config.linear_num_value_heads,
            self.hidden_size,
            self.quant_config,
        )
        keys, values = config.linear_num_key_heads * self.key_size, all_heads * self.value_size
        # On this rank: the widths of queries, keys and values.
        self.widths = [size // self.tp_size for size in (keys, keys, values)]
        heads = all_heads // self.tp_size

        self.in_proj_qkvz = self.create_qkvz_proj(
            hidden, keys, values, quant, f"{prefix}.in_proj_qkvz"
        )
        self.in_proj_ba = self.create_ba_proj(hidden, all_heads, quant, f"{prefix}.in_proj_ba")
        self.conv1d: VllmModule = nn.Module()
        self.conv1d.weight = _parameter(
            self._load_taps, config.linear_conv_kernel_dim, sum(self.widths)
        )
        self.dt_bias = _parameter(sharded_weight_loader(0), heads, dtype=torch.float32)
        self.A_log = _parameter(sharded_weight_loader(0), heads, dtype=torch.float32)
        self.norm = RMSNorm(self.value_size, config.rms_norm_eps)
        self.output_gate = OUTPUT_GATES[getattr(config, "output_gate_type", "silu")]
        self.out_proj = RowParallelLinear(
            values,
            hidden,
            bias=False,
            reduce_results=reduce_results,
            quant_config=quant,
            prefix=f"{prefix}.out_proj",
        )
        # With this weight, an RMS norm gives a vector of length 1.
        self.unit = torch.full((self.key_size,), self.key_size**-0.5)

    def _load_taps(self, parameter: Tensor, stored: Tensor) -> None:
        """From [channels of all ranks, 1, taps]."""
        parts = stored[:, 0].split([width * self.tp_size for width in self.widths])
        parameter.data.copy_(torch.cat([x.chunk(self.tp_size)[self.tp_rank] for x in parts]).T)

    def process_weights_after_loading(self) -> None:
        derive(self, "decay_rate", -self.A_log.data.exp())

    def bind(self, state: DeltaState, index: int) -> None:
        """`index` counts the model's delta nets."""
        self.convolve = partial(state.convolve, layer=index)
        self.attend = partial(state.attend, layer=index)

    def forward(self, hidden_states: Tensor) -> Tensor:
        meta = get_forward_context().attn_metadata
        mixed, z, b, a = self._project(hidden_states)
        mixed = F.silu(self.convolve(meta, x=mixed, weight=self.conv1d.weight))
        both, value = finite(mixed).tensor_split([2 * self.widths[0]], 1)
        query, key = self._normalise(both).chunk(2, 1)
        inputs = DeltaInputs(
            query,
            key,
            value.unflatten(1, (-1, self.value_size)),
            g=self.decay_rate * F.softplus(a + self.dt_bias),
            beta=b.sigmoid(),
        )
        output = self.norm(self.attend(meta, inputs=inputs)).flatten(1)
        return self.out_proj(output * self.output_gate(z))[0]

    def _project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values side by side; the output's gate; the sources of beta and g."""
        qkvz, ba = self.in_proj_qkvz(hidden)[0], finite(self.in_proj_ba(hidden)[0])
        if not self.gqa_interleaved_layout:
            return *qkvz.split([sum(self.widths), self.widths[2]], 1), *ba.chunk(2, 1)
        # Qwen3-Next stores all that belongs to one key head together.
        groups = self.widths[0] // self.key_size
        widths = [width // groups for width in (*self.widths, self.widths[2])]
        *qkv, z = (x.flatten(1) for x in qkvz.unflatten(1, (groups, -1)).split(widths, 2))
        b, a = (x.flatten(1) for x in ba.unflatten(1, (groups, -1)).chunk(2, 2))
        return torch.cat(qkv, 1), z, b, a

    def _normalise(self, x: Tensor) -> Tensor:
        heads = x.unflatten(1, (-1, self.key_size))
        return get_device().kernels.rms_norm(heads, self.unit, UNIT_EPS / self.key_size)
