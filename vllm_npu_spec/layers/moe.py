"""The routed experts of an MoE layer. vLLM adds the shared experts and the reduction."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.ops.kernels import Experts, Kernels, Routing

# Routers that `Routing` can express. The method routes by itself, so vLLM's router never runs.
ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")


def missing_in_experts(runner: VllmModule) -> Iterator[str]:
    """The options of an MoE layer that `Routing` and the kernels' SwiGLU would drop."""
    layer, moe, router = runner.routed_experts, runner.moe_config, type(runner.router).__name__
    options = {
        "a custom routing function": layer.custom_routing_function,
        "routing by token id": moe.has_hash_routing,
        f"the router {router}": router not in ROUTERS,
        f"{layer.scoring_func} scores": layer.scoring_func not in ("softmax", "sigmoid"),
        "routing weights on their input": layer.apply_router_weight_on_input,
        f"the activation {moe.activation.value}": moe.activation.value != "silu",
        "a clamped or shifted SwiGLU": any((moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta)),
        "biases": moe.has_bias,
        "quantization-aware activations": moe.qat_activation_key,
        "substituted experts": moe.require_decomposed_backend,
    }
    return (f"experts with {option}" for option, is_set in options.items() if is_set)


def routing_of(layer: VllmModule) -> Routing:
    grouped = layer.use_grouped_topk
    return Routing(
        top_k=layer.top_k,
        renormalize=layer.renormalize,
        scoring=layer.scoring_func,
        num_groups=layer.num_expert_group if grouped else 1,
        top_groups=layer.topk_group if grouped else 1,
        scale=layer.routed_scaling_factor,
        bias=layer.e_score_correction_bias,
    )


def first_local_expert(layer: VllmModule) -> int:
    return 0 if layer.expert_map is None else int(torch.nonzero(layer.expert_map >= 0)[0])


class RoutesOnDevice:
    """For an MoE method whose `pack` returns the experts."""

    # vLLM's plain top-k router needs its compiled operators, so the method does the routing.
    is_monolithic = True

    def apply_monolithic(
        self, layer: VllmModule, x: Tensor, router_logits: Tensor, **unused: Any
    ) -> Tensor:
        weights, ids = get_device().kernels.route(router_logits, routing_of(layer))
        return layer.packed(x, weights, ids)


@UnquantizedFusedMoEMethod.register_oot
class FloatExperts(RoutesOnDevice, UnquantizedFusedMoEMethod):
    def process_weights_after_loading(self, layer: VllmModule) -> None:
        """vLLM's own would pick a GPU kernel."""

    def pack(self, kernels: Kernels, layer: VllmModule) -> Experts:
        return kernels.pack_experts(
            layer.w13_weight.data,
            layer.w2_weight.data,
            first_local_expert(layer),
            layer.global_num_experts,
        )
