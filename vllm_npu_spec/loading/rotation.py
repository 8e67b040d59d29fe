"""Drafters on a target that QuaRot has rotated.

With an orthogonal Q, such a target's hidden state is h Q where the original's was h, and its
embedding is E Q. Its last norm has lost its gain g to the output layer, which is W diag(g) Q.
"""

import copy

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.layers.projection import Projection
from vllm_npu_spec.log import logger
from vllm_npu_spec.models.heads.configs import saved_config

MATCHES_KEY = "matches_rotated_target"
GAIN_FILE, GAIN_TENSOR = "rot.safetensors", "rot.weight"  # Q^T diag(g) Q, from GLM-5's recipes
CHUNK = 4096  # rows of a vocabulary held in float32 at a time


def check_rotation(config: VllmConfig) -> None:
    """Refuse a head that would misread the target's hidden states, and cannot be adapted."""
    spec, target = config.speculative_config, config.quant_config
    if not misreads(config):
        return
    if not (target.contents.rotation_file and spec.uses_aux_hidden_states):
        raise _misfit(config, "would misread its hidden states, and few drafts would be accepted")


@torch.no_grad()
def fold_rotation(config: VllmConfig, target: VllmModule, head: VllmModule) -> None:
    """Make a head that was trained on the original draft as it did there, at no cost in a step.

    For any head whose `model.fc` projects the target's inner hidden states, laid side by side.
    Call it once the head has taken the layers that it shares with the target.
    """
    if not (config.speculative_config.uses_aux_hidden_states and misreads(config)):
        return
    if not getattr(head.model, "use_aux_hidden_state", True):
        raise _misfit(config, "reads its last hidden state, which cannot be turned back")
    contents, weight = config.quant_config.contents, head.model.fc.weight
    rotation = _read(config.model_config, contents.rotation_file, "global_rotation")
    rotation = rotation.to(weight.device)

    # A state has the same length in either basis, but a norm's gain must move into `fc`.
    joint, each = (getattr(head.model, name, None) for name in ("input_norm", "fc_norm"))
    if joint and each:
        raise _misfit(config, "has two norms before its projection, which cannot be turned")
    norms = [joint] if joint else list(each or [])
    gains = torch.cat([norm.weight for norm in norms]) if norms else 1
    weight.copy_(_turn(weight.float() * gains, rotation))
    for norm in norms:
        norm.weight.fill_(1)

    theirs = set(target.modules())
    for name, layer in list(head.named_modules(remove_duplicate=False)):
        if not (isinstance(layer, VocabParallelEmbedding) and layer in theirs):
            continue
        gain: Tensor | float = 1.0
        if name.endswith("head"):
            if not contents.has_gain:
                raise _misfit(config, "needs its original output layer, which it no longer holds")
            stored = _read(config.model_config, GAIN_FILE, GAIN_TENSOR).to(weight.device)
            gain = _turn(_turn(stored, rotation.T).T, rotation.T).diagonal()
        head.set_submodule(name, _unrotated(layer, rotation, gain))
    logger.info("Folded the rotation of %s into the draft head.", config.model_config.model)


def adapt_mtp(model: VllmModule, config: ModelConfig, has_gain: bool, has_head: bool) -> None:
    """ModelSlim rotates an MTP module with its target, and moves the gains of both last norms."""
    if has_head:  # It holds the module's own gain, so the target's output layer cannot stand in.
        model.has_own_lm_head = True
    if not has_gain:
        return
    for name, norm in list(model.named_modules()):
        if name.endswith("hnorm"):
            norm.restore = Projection(_read(config, GAIN_FILE, GAIN_TENSOR).to(norm.weight))
            norm.register_forward_pre_hook(lambda norm, args: (norm.restore(args[0]),))


def misreads(config: VllmConfig) -> bool:
    spec, target = config.speculative_config, config.quant_config
    if not target or not target.contents.rotated:
        return False
    if spec.method == "mtp" and target.get_name() == "ascend":
        return False
    return not saved_config(spec.draft_model_config).get(MATCHES_KEY)


def _misfit(config: VllmConfig, fault: str) -> ValueError:
    spec = config.speculative_config
    return ValueError(
        f"{config.model_config.model} is rotated (QuaRot or the like), and the {spec.method} head "
        f"{spec.draft_model_config.model} {fault}. Use an unrotated target, a draft model or "
        "n-gram drafting. If the head was trained on or rotated for this checkpoint, add "
        f'"{MATCHES_KEY}": true to its config.json.'
    )


def _read(config: ModelConfig, file: str, tensor: str) -> Tensor:
    try:
        return load(get_hf_file_bytes(file, config.model, config.revision) or b"")[tensor].float()
    except (SafetensorError, KeyError) as error:
        raise ValueError(
            f"The drafter needs the rotation of {config.model}, but its {file} is missing or "
            "damaged. Download it again."
        ) from error


def _turn(x: Tensor, rotation: Tensor) -> Tensor:
    """Rotate each stretch of the last dimension that is as wide as the rotation."""
    return (x.float().reshape(-1, len(rotation)) @ rotation).view(x.shape)


def _unrotated(layer: VllmModule, rotation: Tensor, gain: Tensor | float) -> VllmModule:
    """A copy of the target's embedding or output layer, with the original's weight."""
    weight = torch.empty_like(layer.weight)
    for rows, source in zip(weight.split(CHUNK), layer.weight.split(CHUNK), strict=True):
        rows.copy_(_turn(source, rotation.T) / gain)
    own = copy.copy(layer)
    own._parameters = layer._parameters | {"weight": nn.Parameter(weight, requires_grad=False)}
    return own
