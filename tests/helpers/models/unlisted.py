"""Tiny checkpoints of architectures that no family lists."""

import importlib

import transformers
from vllm import ModelRegistry
from vllm.model_executor.models.registry import _VLLM_MODELS

from tests.helpers.models.targets import COMMON, TOWER, VOCAB, make_config, randomise


def import_class(architecture):
    """Given the class, vLLM need not start a process to inspect it."""
    file, name = _VLLM_MODELS[architecture.replace("Phimoe", "PhiMoE")]
    source = importlib.import_module(f"vllm.model_executor.models.{file}")
    ModelRegistry.register_model(architecture, getattr(source, name))


def unlisted(zoo, model_type, **changes):
    settings = COMMON | dict(num_attention_heads=2, num_key_value_heads=1) | changes
    config = transformers.AutoConfig.for_model(model_type, **settings)
    module = randomise(transformers.AutoModelForCausalLM.from_config(config), seed=0)
    import_class(type(module).__name__)
    return zoo.save(module)


def llava(zoo):
    tower = dict(TOWER, model_type="clip_vision_model", image_size=28, patch_size=14)
    config = transformers.LlavaConfig(
        text_config=make_config("llama"), vision_config=tower, image_token_index=VOCAB
    )
    module = randomise(transformers.LlavaForConditionalGeneration(config), seed=0)
    import_class(type(module).__name__)
    return zoo.with_larger_tokenizer(zoo.save(module))
