"""Fill a transformers model from an export's files, with none of the plugin's code."""

import copy

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.helpers.models.mtp import Mtp
from tests.helpers.models.quantized import Quantized, integers_of, rounding_linear, split_experts


def dequantized(own):
    """An int8 layer's weight, bias, input step and input offset, from its stored tensors."""
    values, step = own["weight"].float(), own.get("input_scale")
    if "deq_scale" not in own:
        values = integers_of(values, own["weight_scale"])
        return values * own["weight_scale"], own.get("bias"), step, own.get("input_zero_point", 0)
    scale, offset = own["deq_scale"], own["input_offset"]
    if scale.dtype == torch.int64:
        scale = scale.int().view(torch.float32)
    bias = (own["quant_bias"] + values.sum(1) * offset) * scale
    return values * (scale / step)[:, None], bias, step, offset


@torch.no_grad()
def fill(model, tensors, stored_name, unrounded):
    for name, module in model.named_modules():
        prefix = stored_name(name) + "."
        own = {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
        if "weight" not in own:
            continue
        if own["weight"].dtype == torch.int8:
            weight, bias, *static = dequantized(own)
            if name not in unrounded:
                module.forward = rounding_linear(name, weight, bias, *static)
                continue
            own = {"weight": weight, "bias": bias}
        for key, tensor in module.state_dict().items():
            tensor.copy_(own.pop(key))
        if (added := own.get("bias")) is not None:  # by outlier suppression
            module.register_forward_hook(lambda _, inputs, out, added=added: out + added)


def load(folder, dynamic=False, unrounded=()):
    """`dynamic` ignores the static input scales, and `unrounded` layers take a float input."""
    tensors = {
        name: tensor.float() if tensor.is_floating_point() else tensor
        for file in folder.glob("*.safetensors")
        for name, tensor in load_file(file).items()
        if not (dynamic and name.endswith(("deq_scale", "input_scale")))
    }
    config = AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    config.dtype = torch.float32
    target = AutoModelForCausalLM.from_config(config).eval()
    split_experts(target.model.layers)
    fill(target, tensors, str, unrounded)

    extra, mtp = f"model.layers.{config.num_hidden_layers}.", None
    if f"{extra}eh_proj.weight" in tensors:
        mtp = Mtp(copy.deepcopy(config)).eval()  # The target, too, is a single MoE layer.
        split_experts(mtp.body.layers)

        def stored_name(name):
            return extra + name.removeprefix("body.layers.0.").replace("body.", "shared_head.")

        fill(mtp, tensors, stored_name, unrounded)
    return Quantized(str(folder), target, mtp)
