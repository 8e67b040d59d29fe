"""Quantized checkpoints in both formats, each with a reference that dequantizes its tensors.

compressed-tensors writes its own format. The ModelSlim writer follows that tool's AscendV1 format.
"""

import copy
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from torch import nn

from tests.helpers.models.targets import EOS
from tests.helpers.models.zoo import Checkpoint


class Expert(nn.Module):
    def __init__(self, gate_up, down):
        super().__init__()
        for name, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
            layer = nn.Linear(*weight.shape[::-1], bias=False)
            layer.weight.data.copy_(weight)
            self.add_module(f"{name}_proj", layer)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Experts(nn.ModuleList):
    """One module for each expert, as quantization tools make them."""

    def forward(self, x, ids, weights):
        shares = ((weights * (ids == i)).sum(-1, keepdim=True) for i in range(len(self)))
        return sum(share * expert(x) for share, expert in zip(shares, self, strict=True))


def one_rank(name):
    return 1


def rounding_linear(name, weight, bias, step, offset, ranks=one_rank):
    """A float layer that rounds its input to int8 steps. A `step` of None is dynamic."""

    def rounded(x):
        if step is not None:
            return ((x / step + offset).round().clamp(-128, 127) - offset) * step
        own = x.abs().amax(-1, keepdim=True) / 127
        return (x / own).round() * own

    def forward(x):
        if name.endswith("kv_b_proj"):  # Absorbed attention multiplies by it in float.
            return F.linear(x, weight)
        # Each rank sees only its own columns of a row-parallel layer's input.
        parts = x.chunk(ranks(name) if name.endswith(("o_proj", "down_proj")) else 1, -1)
        return F.linear(torch.cat([rounded(part) for part in parts], -1), weight, bias)

    return forward


def split_experts(layers):
    for layer in layers:
        if stacked := getattr(layer.mlp, "experts", None):
            layer.mlp.experts = Experts(map(Expert, stacked.gate_up_proj, stacked.down_proj))


class Source:
    """A copy of a float model, with the range of each linear layer's input."""

    @torch.no_grad()
    def __init__(self, zoo, checkpoint, mtp=None, texts=None):
        self.target, self.mtp = copy.deepcopy((checkpoint.module, mtp))
        self.folder = shutil.copytree(checkpoint.path, zoo.folder(), dirs_exist_ok=True)
        self.tensors = load_file(self.folder / "model.safetensors")
        (self.folder / "model.safetensors").unlink()
        # The layers under their names on disk, where an MTP module is one more layer.
        layers = nn.ModuleList([*self.target.model.layers, *(self.mtp.body.layers if mtp else [])])
        self.tree = nn.ModuleDict({"model": nn.ModuleDict({"layers": layers})})
        split_experts(layers)
        self.linears = {n: m for n, m in self.tree.named_modules() if isinstance(m, nn.Linear)}
        self.ranges = self._calibrate(texts)

    def _calibrate(self, texts):
        ranges = {}

        def watch(name, x):
            seen = torch.cat([x.flatten(), *ranges.get(name, [x.new_zeros(1)])])
            ranges[name] = seen.min()[None], seen.max()[None]

        hooks = [
            layer.register_forward_pre_hook(lambda _, args, name=name: watch(name, args[0]))
            for name, layer in self.linears.items()
        ]
        random = torch.randint(EOS, (4, 24), generator=torch.Generator().manual_seed(0))
        for text in random.tolist() if texts is None else texts:
            if self.mtp:
                self.mtp.drafts(self.target, text, 1)
            else:
                self.target(torch.tensor([text]))
        for hook in hooks:
            hook.remove()
        return ranges

    @torch.no_grad()
    def shift_norms(self):
        """What asymmetric outlier suppression leaves: a bias on norms and on the next layers."""
        generator = torch.Generator().manual_seed(2)
        shifted = ("layernorm", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
        for name, module in self.tree.named_modules():
            if name.endswith(shifted):
                bias = 0.2 * torch.randn(len(module.weight), generator=generator)
                module.bias, self.tensors[f"{name}.bias"] = nn.Parameter(bias), bias
                if not isinstance(module, nn.Linear):
                    module.register_forward_hook(lambda norm, _, out: out + norm.bias)
        return self

    def dequantize(self, name, weight, bias, step, offset, ranks):
        """Turn a layer of the copy into the reference."""
        self.linears[name].forward = rounding_linear(name, weight, bias, step, offset, ranks)

    def result(self):
        return Quantized(str(self.folder), self.target, self.mtp)


@dataclass(frozen=True)
class Quantized(Checkpoint):
    mtp: nn.Module | None


def integers_of(values, scale):
    """A stored weight as [out, in] floats. In W4A8, row i holds outputs 2 i (low) and 2 i + 1."""
    if scale.numel() != 2 * len(values):
        return values.float()
    byte, rows = values.int() % 256, torch.empty(len(scale), values.shape[1])
    rows[0::2], rows[1::2] = byte % 16, byte // 16
    return torch.where(rows < 8, rows, rows - 16)


def int4_tensors(weight):
    column = weight.abs().amax(1, keepdim=True) / 7.5
    values = (weight / column).round().clamp(-8, 7)
    return {
        "weight": (values[0::2] % 16 + 16 * values[1::2]).to(torch.int8),
        "weight_scale": column,
        "weight_offset": column * 0,
        "scale_bias": 8 * (values * column).sum(1, keepdim=True),
    }


def modelslim_tensors(layer, kind, low, high, bits_in_int64):
    weight = layer.weight.data
    if kind == "W4A8_DYNAMIC":
        return int4_tensors(weight)
    scale = weight.abs().amax(1) / 127
    values = (weight / scale[:, None]).round().to(torch.int8)
    if kind == "W8A8_DYNAMIC":
        column = scale[:, None]
        return {"weight": values, "weight_scale": column, "weight_offset": column * 0}
    step = (high - low) / 255
    offset = (-low / step).round() - 128
    deq_scale, bias = step * scale, 0 if layer.bias is None else layer.bias.data
    return {
        "weight": values,
        "input_scale": step,
        "input_offset": offset,
        "deq_scale": deq_scale.view(torch.int32).long() if bits_in_int64 else deq_scale,
        "quant_bias": (bias / deq_scale - values.sum(1) * offset).round().int(),
    }


def mixed(name):
    """The mix of ModelSlim's own recipes."""
    if name.endswith(("kv_b_proj", "layers.0.mlp.down_proj")):
        return "FLOAT"
    return "W8A8" if "self_attn" in name else "W8A8_DYNAMIC"


def modelslim(source, kind_of, bits_in_int64=False, old_exporter=False, ranks=one_rank, **extra):
    """`kind_of(name)` gives a linear layer's scheme, and `extra` joins the description."""
    tensors, kinds = source.tensors, {}
    for name, layer in source.linears.items():
        if (kind := kind_of(name)) == "FLOAT":
            continue
        saved = modelslim_tensors(layer, kind, *source.ranges[name], bits_in_int64)
        values, step, offset = saved["weight"], saved.get("input_scale"), saved.get("input_offset")
        if step is None:
            scale = saved["weight_scale"]
            weight, bias = integers_of(values, scale) * scale, layer.bias
        else:
            scale = saved["deq_scale"]
            scale = scale.int().view(torch.float32) if bits_in_int64 else scale
            weight = values * (scale / step)[:, None]
            bias = (saved["quant_bias"] + values.sum(1) * offset) * scale
            if old_exporter:
                column = (scale / step)[:, None]
                saved |= {"weight_scale": column, "weight_offset": column * 0}
        source.dequantize(name, weight, bias, step, offset, ranks)
        tensors |= {f"{name}.{key}": tensor for key, tensor in saved.items()}
        kinds |= {f"{name}.{key}": kind for key in saved}

    folder = source.folder
    if old_exporter:
        for name in [name for name in tensors if "layernorm." in name]:
            twin = name.replace("layernorm.", "layernorm.module.")
            tensors[twin], kinds[twin] = tensors[name].clone(), "W8A8"
        files = dict.fromkeys(tensors, "quant_model_weight_w8a8.safetensors")
    else:
        pattern = "quant_model_weights-0000{}-of-00002.safetensors"
        files = {name: pattern.format(1 + i % 2) for i, name in enumerate(tensors)}
        index = json.dumps({"metadata": {}, "weight_map": files})
        (folder / "quant_model_weights.safetensors.index.json").write_text(index)
        extra = {"version": "1.0.0", "metadata": {}, "group_size": 0, "optional": {}} | extra
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    description = dict.fromkeys(tensors, "FLOAT") | kinds | {"model_quant_type": "W8A8"} | extra
    suffix = "_w8a8" if old_exporter else ""
    (folder / f"quant_model_description{suffix}.json").write_text(json.dumps(description))
    return source.result()


def group(targets, weights="channel", dynamic=True, symmetric=True):
    inputs = {"strategy": "token" if dynamic else "tensor", "dynamic": dynamic}
    return {
        "targets": targets,
        "weights": {"num_bits": 8, "type": "int", "strategy": weights},
        "input_activations": {"num_bits": 8, "type": "int", "symmetric": symmetric, **inputs},
    }


@torch.no_grad()
def compressed_tensors(source, *groups, ignore=(), ranks=one_rank):
    tree = copy.deepcopy(source.tree)
    named = {f"group_{i}": each for i, each in enumerate(groups)}
    apply_quantization_config(tree, QuantizationConfig(config_groups=named, ignore=list(ignore)))
    layers = {n: m for n, m in tree.named_modules() if hasattr(m, "quantization_scheme")}
    for index, (name, layer) in enumerate(layers.items()):
        scheme, weight = layer.quantization_scheme, layer.weight
        rows = weight if scheme.weights.strategy == "channel" else weight.reshape(1, -1)
        scale, _ = calculate_qparams(*rows.aminmax(dim=1), scheme.weights)
        layer.weight_scale.copy_(scale.view_as(layer.weight_scale))
        if not scheme.input_activations.dynamic:
            # A little headroom, unequal so that the parts of a fused layer differ.
            low, high = (end * (1 + index % 3 / 10) for end in source.ranges[name])
            step, offset = calculate_qparams(low, high, scheme.input_activations)
            layer.input_scale.copy_(step)
            if not scheme.input_activations.symmetric:
                layer.input_zero_point.copy_(offset)
    compressor = ModelCompressor.from_pretrained_model(tree, quantization_format="int-quantized")
    compressor.compress_model(tree)
    compressor.update_config(source.folder)

    for name, layer in layers.items():
        saved = layer.state_dict()
        weight, bias = saved["weight"] * saved["weight_scale"], saved.get("bias")
        static = saved.get("input_scale"), saved.get("input_zero_point", 0)
        source.dequantize(name, weight, bias, *static, ranks)
        source.tensors |= {f"{name}.{key}": tensor for key, tensor in saved.items()}
    save_file(source.tensors, source.folder / "model.safetensors")
    return source.result()


def edit_json(checkpoint, file, **changes):
    path = Path(checkpoint.path) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
