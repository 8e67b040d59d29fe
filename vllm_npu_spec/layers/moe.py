"""The routed experts of an MoE layer. vLLM adds the shared experts and the reduction."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_ep_group, get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.cache.metadata import Metadata
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.ops.kernels import Experts, Kernels, Routing

# Routers that `Routing` can express. The method routes by itself, so vLLM's router never runs.
ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")


def missing_in_experts(runner: VllmModule) -> Iterator[str]:
    """The options of an MoE layer that `Routing` and the kernels' SwiGLU would drop."""
    layer, moe, router = runner.routed_experts, runner.moe_config, type(runner.router).__name__
    activation = moe.activation.value
    as_gpt_oss = activation == "swigluoai" and moe.has_bias and type(layer) is GptOssRoutedExperts
    options = {
        "a custom routing function": layer.custom_routing_function,
        "routing by token id": moe.has_hash_routing,
        f"the router {router}": router not in ROUTERS,
        f"{layer.scoring_func} scores": layer.scoring_func not in ("softmax", "sigmoid"),
        "routing weights on their input": layer.apply_router_weight_on_input,
        f"the activation {activation}": activation != "silu" and not as_gpt_oss,
        "a clamped or shifted SwiGLU": any((moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta)),
        "biases": moe.has_bias and not as_gpt_oss,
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

    supports_internal_mk = True  # The method also takes the tokens to other ranks' experts.

    def apply_monolithic(
        self, layer: VllmModule, x: Tensor, router_logits: Tensor, **unused: Any
    ) -> Tensor:
        kernels, routing, moe = get_device().kernels, routing_of(layer), layer.moe_config
        if moe.dp_size == 1 and not moe.is_sequence_parallel:  # Each rank has every token.
            out = layer.packed(x, *_route(layer, router_logits, routing))
        elif dispatch := _plan_dispatch(layer, x):
            out = layer.packed(x, *_route(layer, router_logits, routing), dispatch)
        else:
            if getattr(layer, "reports_routes", False):  # of this rank's own tokens
                _route(layer, router_logits, routing)
            group, spread = get_ep_group(), moe.is_sequence_parallel
            x, router_logits = group.dispatch_router_logits(x, router_logits, spread)
            out = group.combine(layer.packed(x, *kernels.route(router_logits, routing)), spread)
        kernels.join()
        return out


def _route(layer: VllmModule, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    weights, ids = get_device().kernels.route(logits, routing)
    if getattr(layer, "reports_routes", False):
        get_forward_context().attn_metadata.shared("routes", list).append(ids)
    return weights, ids


def report_routes(model: VllmModule) -> None:
    for layer in model.modules():
        if isinstance(layer, MoERunner):
            layer.routed_experts.reports_routes = True


def routes_of(meta: Metadata) -> Tensor | None:
    """[T, MoE layers, top_k]: the experts that a pass took, if its layers report them."""
    if not (by_layer := meta.shared("routes", list[Tensor])):
        return None
    routes, tokens = torch.stack(by_layer, 1), len(meta.positions)
    # Each tensor-parallel rank may have routed only its share of the tokens.
    return routes if len(routes) == tokens else get_tp_group().all_gather(routes, 0)[:tokens]


def can_dispatch(layer: VllmModule) -> bool:
    """Whether each rank has tokens and experts of its own, and as many experts as any other."""
    moe = layer.moe_config
    own_tokens = moe.is_sequence_parallel or moe.ep_size == moe.dp_size
    return moe.ep_size > 1 and own_tokens and layer.global_num_experts % moe.ep_size == 0


def _plan_dispatch(layer: VllmModule, x: Tensor) -> object | None:
    kernels, meta = get_device().kernels, get_forward_context().attn_metadata
    if kernels.ways.of("travel", meta.batch.size) != "dispatch" or not can_dispatch(layer):
        return None
    if meta.span.layout.dp_tokens:  # The ranks' batches differ.
        return None
    return kernels.plan_dispatch(x, layer.top_k, layer.global_num_experts)


def fold_output_scale(runner: VllmModule) -> None:
    """The router can scale its weights at no cost. In float16, vLLM's own way avoids overflow."""
    if runner.routed_scaling_factor != 1 and runner.moe_config.in_dtype != torch.float16:
        runner.routed_experts.routed_scaling_factor *= runner.routed_scaling_factor
        runner.routed_scaling_factor = 1.0


def overlap_shared_experts(runner: VllmModule) -> None:
    """vLLM calls them just before the routed experts, and reads their result only after those."""
    kernels = get_device().kernels

    def fork(*unused: Any) -> None:
        meta = get_forward_context().attn_metadata
        in_graph = meta.span.graph_params is not None
        if in_graph and kernels.ways.of("shared_experts", meta.batch.size) == "side_stream":
            kernels.fork()

    if runner.shared_experts is not None and kernels.ways.uses("shared_experts", "side_stream"):
        runner.shared_experts.register_forward_pre_hook(fork)
        runner.shared_experts.register_forward_hook(lambda *unused: kernels.leave())


@UnquantizedFusedMoEMethod.register_oot
class FloatExperts(RoutesOnDevice, UnquantizedFusedMoEMethod):
    def process_weights_after_loading(self, layer: VllmModule) -> None:
        """vLLM's own would pick a GPU kernel."""

    def pack(self, kernels: Kernels, layer: VllmModule) -> Experts:
        matrices = layer.w13_weight.data, layer.w2_weight.data
        place = first_local_expert(layer), layer.global_num_experts
        if layer.moe_config.has_bias:
            biases = layer.w13_bias.data, layer.w2_bias.data
            return kernels.pack_biased_experts(*matrices, biases, *place)
        return kernels.pack_experts(*matrices, *place)
