"""What the Atlas A2 and A3 operators accept."""

import re

from vllm_npu_spec.devices.interface import ModelShape

BLOCK_SIZE = 128  # the one value that every page of the vendor's docs allows
MAX_DECODE_ROWS = 16
MAX_CONTEXT = 262_144
MAX_LEN = MAX_CONTEXT - 3 * MAX_DECODE_ROWS  # which leaves room for drafts and slack
MLA_SIZES = (512, 64, 128, 128)  # latent, rotary, query without rotary, value
INDEXER_COUNTS = {*range(1, 2049), *range(3072, 8193, 1024)}
ENCODER_HEAD_SIZES = (64, 128)  # of attention without grouped heads
MAX_REQUESTS = 4096  # in one attention call
MAX_FUSED_GATE_UP = 10_240  # an expert's outputs, for the matmul that includes SwiGLU
HEADROOM = 192  # keys that masked attention declares beyond a request's own, when it renews them


def check_chip(name: str) -> None:
    if not re.match(r"Ascend910(B[1-4]|_93)", name):
        raise RuntimeError(
            f"The NPU is an {name}, but the plugin's operators exist only on Atlas A2 "
            "(Ascend910B1 to B4) and A3 (Ascend910_93xx). Use vllm-ascend on this chip."
        )


def check_model(shape: ModelShape) -> None:
    for fault, fix in _faults(shape):
        raise ValueError(f"Ascend's operators cannot serve {shape.name}: {fault}. {fix}.")


def latent_heads(heads: int) -> int:
    """MLA decode takes a power of two."""
    return 1 << (heads - 1).bit_length()


def overlap_obstacle(shape: ModelShape, rows: int, slack: int) -> str | None:
    if shape.indexer:  # Sparse attention takes its lengths on the device.
        return None
    if shape.context_shards > 1:
        return "context parallelism needs exact lengths"
    if shape.latent_size and rows + slack > MAX_DECODE_ROWS:  # GQA takes any number
        return f"so many drafts would need {rows + slack} of {MAX_DECODE_ROWS} query rows"
    return None


def _faults(shape: ModelShape) -> list[tuple[str, str]]:
    shard, other = "Raise --tensor-parallel-size", "Use another model"
    mla, indexer, sparse = shape.latent_size > 0, shape.indexer, shape.indexer is not None
    sizes = shape.latent_size, shape.rotary_size, shape.head_size, shape.value_size
    grouped = shape.heads != shape.kv_heads
    head_sizes = (32, 64, 96, 128, 160, 224, 256) if grouped else (64, 128)
    max_heads = 128 if mla else 256
    checks = [
        (shape.heads <= max_heads, f"{shape.heads} heads a rank, above {max_heads}", shard),
        (
            mla or shape.heads <= 64 * shape.kv_heads,
            f"{shape.heads // shape.kv_heads} query heads for each KV head, above 64",
            shard,
        ),
        (
            mla or shape.head_size in head_sizes,
            f"head size {shape.head_size} is not one of {head_sizes}",
            other,
        ),
        (
            not mla or sparse or sizes == MLA_SIZES,
            f"MLA sizes {sizes} are not {MLA_SIZES}",
            other,
        ),
        (
            not sparse or (sizes[:2] == MLA_SIZES[:2] and sizes[2] % 16 == sizes[3] % 16 == 0),
            f"MLA sizes {sizes} are not {MLA_SIZES[:2]} and two multiples of 16",
            other,
        ),
        (
            not indexer or (indexer.heads <= 64 and indexer.head_size == 128),
            "its indexer does not have up to 64 heads of size 128",
            other,
        ),
        (
            not indexer or indexer.count in INDEXER_COUNTS,
            "its index_topk is neither up to 2048 nor a multiple of 1024 up to 8192",
            other,
        ),
        (
            shape.rotary_size % 32 == 0,
            f"rotary size {shape.rotary_size} is no multiple of 32",
            other,
        ),
        (
            sparse or shape.max_len <= MAX_LEN,
            f"{shape.max_len} tokens and their drafts exceed {MAX_CONTEXT} keys",
            f"Set --max-model-len to at most {MAX_LEN}",
        ),
        (
            not shape.experts or (shape.experts <= 2048 and 2 <= shape.local_experts <= 1024),
            f"{shape.local_experts} of {shape.experts} experts a rank (2 to 1024, of at most 2048)",
            "Change the parallel sizes or --enable-expert-parallel",
        ),
    ]
    return [(fault, fix) for holds, fault, fix in checks if not holds]
