"""The routed experts of an MoE layer. vLLM adds the shared experts and the reduction."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.devices.kernels import Experts, Routing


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
    """For an MoE method whose `process_weights_after_loading` sets `experts`."""

    experts: Experts
    # vLLM's plain top-k router needs its compiled operators, so the method does the routing.
    is_monolithic = True

    def apply_monolithic(
        self, layer: VllmModule, x: Tensor, router_logits: Tensor, **unused: Any
    ) -> Tensor:
        weights, ids = get_device().kernels.route(router_logits, routing_of(layer))
        return self.experts(x, weights, ids)


@UnquantizedFusedMoEMethod.register_oot
class FloatExperts(RoutesOnDevice, UnquantizedFusedMoEMethod):
    def process_weights_after_loading(self, layer: VllmModule) -> None:
        self.experts = get_device().kernels.pack_experts(
            layer.w13_weight.data,
            layer.w2_weight.data,
            first_local_expert(layer),
            layer.global_num_experts,
        )
