"""Tiny transformers models with real head sizes, and a byte-level tokenizer for them."""

import copy
import os

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 259  # No multiple of 32 or 64, so that every padded vocabulary shows.
EOS = 256
EXTRA_TOKEN = "<extra>"  # for a tokenizer that is larger than its model
MAX_POSITIONS = 1024
COMMON = dict(
    vocab_size=VOCAB,
    hidden_size=128,
    intermediate_size=192,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=MAX_POSITIONS,
    tie_word_embeddings=False,
    bos_token_id=None,
    eos_token_id=EOS,
    pad_token_id=None,
)
MOE = dict(moe_intermediate_size=64, num_experts_per_tok=2, norm_topk_prob=True)
GROUPED_MOE = dict(
    MOE,
    n_routed_experts=8,
    n_group=2,
    topk_group=1,
    n_shared_experts=1,
    first_k_dense_replace=1,
    routed_scaling_factor=2.5,
)
MLA = dict(
    num_key_value_heads=4,
    q_lora_rank=64,
    kv_lora_rank=512,
    qk_rope_head_dim=64,
    qk_nope_head_dim=128,
    v_head_dim=128,
)
DEEPSEEK = dict(GROUPED_MOE, **MLA, topk_method="noaux_tc", scoring_func="sigmoid")
YARN = dict(
    rope_type="yarn",
    rope_theta=50000.0,
    factor=32.0,
    original_max_position_embeddings=MAX_POSITIONS // 32,
    mscale=1.0,
    mscale_all_dim=1.0,
)
GEMMA_ROPES = {
    "sliding_attention": dict(rope_type="default", rope_theta=1e4),
    "full_attention": dict(rope_type="linear", rope_theta=1e6, factor=8.0),
}
# Half precision settles near ties between keys either way, and a random indexer's last key can
# weigh as much as its first. So there the models select all keys, except in one test of their own.
FEW_KEYS, ALL_KEYS = 16, 512
TOP_K = FEW_KEYS if os.environ.get("TEST_DTYPE", "float32") == "float32" else ALL_KEYS
# With 16 heads, ReLU seldom leaves two keys with a score of exactly 0.
SPARSE = dict(GROUPED_MOE, **MLA, index_topk=TOP_K, index_n_heads=16, rms_norm_eps=1e-6)
FAMILIES = {
    "llama": ("LlamaConfig", dict(head_dim=64)),
    "qwen2": ("Qwen2Config", dict(num_attention_heads=2, num_key_value_heads=1)),
    "qwen3": ("Qwen3Config", dict(head_dim=64, tie_word_embeddings=True)),
    "mistral": ("MistralConfig", dict(head_dim=64, sliding_window=12)),
    "deepseek_v32": ("DeepseekV32Config", SPARSE),
    "glm5": (
        "GlmMoeDsaConfig",
        dict(
            SPARSE,
            n_group=1,
            qk_nope_head_dim=192,
            v_head_dim=256,
            num_hidden_layers=3,
            indexer_types=["full", "full", "shared"],
        ),
    ),
    "qwen3_moe": ("Qwen3MoeConfig", dict(MOE, head_dim=64, num_experts=8)),
    "glm4_moe": (
        "Glm4MoeConfig",
        dict(GROUPED_MOE, head_dim=64, attention_bias=True, use_qk_norm=True),
    ),
    "deepseek": ("DeepseekV3Config", DEEPSEEK),
    "deepseek_v2": (
        "DeepseekV2Config",
        dict(GROUPED_MOE, **MLA, topk_method="group_limited_greedy", norm_topk_prob=False),
    ),
    "kimi_k2": ("DeepseekV3Config", dict(DEEPSEEK, n_group=1, rope_parameters=YARN)),
    "minimax_m2": (
        "MiniMaxM2Config",
        dict(head_dim=128, rotary_dim=64, num_local_experts=8, num_experts_per_tok=2),
    ),
    "hy3": ("HYV3Config", dict(head_dim=64, num_experts=8, **MOE)),
    "gpt_oss": (
        "GptOssConfig",
        dict(head_dim=64, num_local_experts=8, num_experts_per_tok=2, sliding_window=12),
    ),
    "mixtral": ("MixtralConfig", dict(head_dim=64, num_local_experts=8, num_experts_per_tok=2)),
    "glm4": ("Glm4Config", dict(head_dim=128)),
    "granite": (
        "GraniteConfig",
        dict(
            num_attention_heads=2,
            num_key_value_heads=1,
            embedding_multiplier=12.0,
            attention_multiplier=0.2,
            residual_multiplier=0.6,
            logits_scaling=1.5,
        ),
    ),
    "gemma3": (
        "Gemma3TextConfig",
        dict(
            head_dim=256,
            query_pre_attn_scalar=2048,
            layer_types=list(GEMMA_ROPES),
            sliding_window=12,
            rope_parameters=GEMMA_ROPES,
            final_logit_softcapping=9.0,
        ),
    ),
}
TOWER = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
# Checkpoints that also hold a vision tower: the config's class, the text model, other settings.
WITH_TOWER = {
    "kimi_k25": (
        "Kimi_K25Config",
        "kimi_k2",
        dict(
            vision_config=dict(TOWER, pos_emb_height=2, pos_emb_width=2), projection_hidden_size=32
        ),
    ),
    "gemma3_vision": (
        "Gemma3Config",
        "gemma3",
        dict(vision_config=dict(TOWER, image_size=32), mm_tokens_per_image=4),
    ),
}


def make_config(family, **changes):
    if family in WITH_TOWER:
        name, text, settings = WITH_TOWER[family]
        config = make_config(text, **changes)
        if family == "gemma3_vision":  # transformers applies none beside a tower.
            config.final_logit_softcapping = None
        settings = dict(
            settings, text_config=config, tie_word_embeddings=config.tie_word_embeddings
        )
        return getattr(transformers, name)(**settings)
    name, settings = FAMILIES[family]
    return getattr(transformers, name)(**copy.deepcopy(COMMON | settings | changes))


@torch.no_grad()
def randomise(module, seed):
    """Weights large enough that every layer, norm, bias and position changes the next token.

    They are exact in bfloat16, so a half-precision run differs from the reference only in its
    arithmetic.
    """
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.dim() > 1:
            values = noise * tensor.shape[-1] ** -0.5 * (3 if "lm_head" in name else 1)
        else:
            values = noise * 0.1 + ("bias" not in name)
        tensor.copy_(values.bfloat16())
    return module.eval()


def make_target(family, seed=0, **changes):
    config = make_config(family, **changes)
    kind = "AutoModelForImageTextToText" if family in WITH_TOWER else "AutoModelForCausalLM"
    return randomise(getattr(transformers, kind).from_config(config), seed)


def make_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", "<user>", "<model>"])
    template = "{% for m in messages %}<user>{{ m.content }}<end>{% endfor %}<model>"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    )
