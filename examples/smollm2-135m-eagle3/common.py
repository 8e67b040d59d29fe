"""Settings and tensor helpers that generation, training and evaluation share."""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerBase

FOLDER = Path(__file__).parent
DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_5", "gemma3", "glm4", "granite")
NUM_DRAFTS = 3
DRAFT_VOCAB = 8192
LONGEST_CHAT = 400  # tokens


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--target", default=DEFAULT_TARGET, help=f"a chat model: {', '.join(FAMILIES)}"
    )
    parser.add_argument("--work-dir", type=Path, help="default: .cache/<target's name>-eagle3")
    return parser


class Recipe:
    """The head for one target: a Llama layer of the same shape as the target's layers."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.target: str = args.target
        name = Path(self.target).name.lower().removesuffix("-instruct")
        self.work_dir: Path = args.work_dir or Path(f".cache/{name}-eagle3")
        self.head_dir = FOLDER if self.target == DEFAULT_TARGET else self.work_dir / "head"

        whole = AutoConfig.from_pretrained(self.target)
        self._architectures = whole.architectures
        config = whole.get_text_config()
        family = whole.model_type.removesuffix("_text")
        if family not in FAMILIES or hasattr(whole, "quantization_config"):
            raise SystemExit(
                f"{self.target} is quantized, or not one of {', '.join(FAMILIES)}. "
                "Give --target a float model of these families, or train with speculators."
            )
        self.hidden: int = config.hidden_size
        self.inner: int = config.intermediate_size
        heads = config.num_attention_heads
        self.kv_heads: int = config.num_key_value_heads
        self.head_dim: int = getattr(config, "head_dim", None) or self.hidden // heads
        # A Llama config needs a count that divides the width, which Qwen3.5-27B's does not.
        self.heads = next(n for n in range(heads, 0, -self.kv_heads) if self.hidden % n == 0)
        self.vocab: int = config.vocab_size
        self.draft_vocab = min(DRAFT_VOCAB, self.vocab)
        depth = config.num_hidden_layers
        self.aux_layers = sorted({depth * 8 // 15, depth * 4 // 5, depth - 1})
        self.logit_scale: float = 1 / getattr(config, "logits_scaling", 1)  # Granite's
        # Gemma3 has one rope for each type of layer.
        rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        self._eps, self._theta = config.rms_norm_eps, float(rope["rope_theta"])

    def rms_norm(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self._eps)

    def rope(self, x: Tensor, positions: Tensor) -> Tensor:
        """The head's, on `x` [..., head_dim]; `positions` broadcasts against its other axes."""
        exponents = torch.arange(0, self.head_dim, 2) / self.head_dim
        angles = positions[..., None] * self._theta**-exponents
        (low, high), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def head_config(self) -> dict:
        """In the speculators format."""
        proposal = {
            "proposal_type": "greedy",
            "speculative_tokens": NUM_DRAFTS,
            "verifier_accept_k": 1,
            "accept_tolerance": 0.0,
        }
        verifier = {"name_or_path": self.target, "architectures": self._architectures}
        return {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [proposal],
                "verifier": verifier,
            },
            "draft_vocab_size": self.draft_vocab,
            "eagle_aux_hidden_state_layer_ids": self.aux_layers,
            "norm_before_residual": True,
            "target_hidden_size": self.hidden,
            "dtype": "bfloat16",
            "transformer_layer_config": {
                "model_type": "llama",
                "vocab_size": self.vocab,
                "hidden_size": self.hidden,
                "intermediate_size": self.inner,
                "num_hidden_layers": 1,
                "num_attention_heads": self.heads,
                "num_key_value_heads": self.kv_heads,
                "head_dim": self.head_dim,
                "hidden_act": "silu",
                "attention_bias": False,
                "mlp_bias": False,
                "max_position_embeddings": LONGEST_CHAT,  # The engine makes this its window.
                "rms_norm_eps": self._eps,
                "rope_parameters": {"rope_type": "default", "rope_theta": self._theta},
                "tie_word_embeddings": False,
                "dtype": "bfloat16",
            },
        }


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """All that end an answer."""
    listed = model.generation_config.eos_token_id
    return {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}


def save_atomically(value: object, path: Path) -> None:
    """Leave either the old file or the whole new one, so that a killed run can resume."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    torch.save(value, partial)
    partial.replace(path)
