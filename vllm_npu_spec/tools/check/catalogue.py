"""The probes, in the order they run. Each is the function of its name in `probes/<group>.py`."""

from dataclasses import dataclass


class NotApplicable(Exception):
    """Raised by a probe that can show nothing on this host. Its row neither passes nor fails."""


@dataclass(frozen=True)
class Probe:
    group: str
    name: str
    claim: str
    way_out: str = ""
    needs: tuple[str, ...] = ()  # If one of these hangs or crashes, this one would too.

    @property
    def is_slow(self) -> bool:
        """It pays for imports, or for the start of an engine."""
        return self.group in ("install", "collectives", "engine")


PAGED = ("paged_attention",)
DENSE = ("rms_norm", "add_rms_norm", "swiglu", "rope", "linear", "write_kv", *PAGED)
NO_MLA = "MLA models such as DeepSeek cannot run here."
NO_SPARSE = "DeepSeek-V3.2 and GLM-5 cannot run here."
NO_MOE = "MoE models cannot run here."
NO_INT8 = "Use a checkpoint that is not quantized."
NO_INT4 = "Use a checkpoint in W8A8 or in floats."
NO_HYBRID = "Serve no hybrid model."
NO_DRAFTS = "Serve without --speculative-config."
NO_DCP = "Serve without --decode-context-parallel-size."
NO_FUSED = (
    """Set npu_spec.fused: false, with --additional-config '{"npu_spec": {"fused": false}}'."""
)
NO_GRAPHS = "Serve with --enforce-eager."

PROBES = (
    Probe("install", "stack", "the device's software loads", "docs/install.md has the recipe."),
    Probe("install", "platform", "vLLM is the right version and picks this plugin"),
    Probe("install", "device", "the device opens, and copies go both ways"),
    Probe("kernels", "rms_norm", "RMS norm"),
    Probe("kernels", "add_rms_norm", "RMS norm with a residual"),
    Probe("kernels", "swiglu", "SwiGLU"),
    Probe("kernels", "rope", "rotary embedding: both styles, whole and partial"),
    Probe(
        "kernels",
        "wide_rope",
        "rotary embedding at the head counts of large models",
        "Raise --tensor-parallel-size, or on Ascend install a later CANN.",
        ("rope",),
    ),
    Probe("kernels", "linear", "linear layer"),
    Probe("kernels", "route", "MoE routing: softmax, sigmoid and grouped", NO_MOE),
    Probe("kernels", "experts", "MoE experts", NO_MOE, ("swiglu",)),
    Probe(
        "kernels",
        "remote_experts",
        "experts of other ranks add nothing",
        NO_FUSED,
        ("experts", "swiglu"),
    ),
    Probe(
        "kernels",
        "masked_experts",
        "the same with npu_spec.fused off",
        "Serve without --enable-expert-parallel.",
        ("experts", "swiglu"),
    ),
    Probe("int8", "int8_linear", "W8A8 linear layer, dynamic and static", NO_INT8),
    Probe("int8", "int8_experts", "W8A8 experts", NO_INT8, ("experts", "int8_linear")),
    Probe("int8", "int4_linear", "W4A8 linear layer", NO_INT4, ("int8_linear",)),
    Probe("int8", "int4_experts", "W4A8 experts", NO_INT4, ("int8_experts", "int4_linear")),
    Probe("kernels", "top_k_top_p", "top-k and top-p"),
    Probe("kernels", "noise", "the sampler's int64 hash is exact", "Use temperature 0."),
    Probe("kernels", "draw", "tokens are drawn by that hash", "Use temperature 0."),
    Probe("cache", "write_kv", "KV write, for GQA and MLA"),
    Probe("cache", "padding_slot", "slot -1 writes nothing", needs=("write_kv",)),
    Probe("attention", "paged_attention", "paged attention: prefill, chunk and decode"),
    Probe("attention", "dense_attention", "attention with no cache", needs=PAGED),
    Probe("attention", "small_heads", "grouped heads of size 64", needs=PAGED),
    Probe("attention", "window", "sliding window", needs=PAGED),
    Probe("attention", "mla", "MLA decode", NO_MLA, PAGED),
    Probe("attention", "slack_rows", "slack rows see exact lengths", NO_DRAFTS, PAGED),
    Probe("attention", "slack_window", "slack rows with a window", NO_DRAFTS, PAGED),
    Probe(
        "block",
        "block_attention",
        "a block of drafts sees itself and exactly its context",
        "Use another speculative method than dflash or dspark.",
        (*PAGED, "dense_attention", "slack_rows"),
    ),
    Probe("attention", "slack_mla", "slack rows with MLA", NO_MLA, PAGED),
    Probe(
        "attention",
        "long_mask",
        "causal masks hold beyond 2048 tokens",
        "Serve with --max-model-len 2000.",
        PAGED,
    ),
    Probe("attention", "empty_lse", "log-sum-exp with an empty KV", NO_DCP, PAGED),
    Probe("attention", "mla_lse", "log-sum-exp for MLA", NO_DCP, PAGED),
    Probe(
        "attention",
        "shared_blocks",
        "requests may add up to more blocks than the cache has",
        "Serve with --no-enable-prefix-caching.",
        PAGED,
    ),
    Probe(
        "cache",
        "overlapping_views",
        "caches may be overlapping views of one pool",
        needs=("write_kv", *PAGED),
    ),
    Probe(
        "cache",
        "large_pool",
        "the last pages of a pool of over 2^31 elements",
        "Serve with --kv-cache-memory-bytes 4G, or less.",
        ("write_kv", *PAGED, "overlapping_views"),
    ),
    Probe("attention", "event_order", "back-to-back replays keep their lengths", NO_GRAPHS, PAGED),
    Probe("sparse", "indexer", "the indexer selects the best keys, and pads with -1", NO_SPARSE),
    Probe("sparse", "sparse_attention", "MLA over selected keys", NO_SPARSE, ("indexer",)),
    Probe(
        "sparse",
        "kept_selection",
        "a selection may be shorter than the keys allow",
        'Set "index_share_for_mtp_iteration": false in --speculative-config.',
        ("indexer", "sparse_attention"),
    ),
    Probe(
        "sparse",
        "sparse_lengths",
        "sparse attention reads new lengths in each replay",
        NO_GRAPHS,
        ("indexer", "sparse_attention"),
    ),
    Probe(
        "sparse",
        "sparse_absorbed",
        "sparse attention with its matmuls by head",
        NO_FUSED,
        ("indexer", "sparse_attention"),
    ),
    Probe("delta", "delta_prefill", "hybrid models' state after a prompt", NO_HYBRID),
    Probe("delta", "delta_rollback", "their state after accepted drafts", NO_HYBRID),
    Probe("delta", "delta_half_state", "the same, if it is asked for in 16 bits", NO_FUSED),
    Probe(
        "delta",
        "large_states",
        "the last of states that have over 2^31 elements",
        "Lower --max-num-seqs, until the log gives recurrent state under 4 GiB.",
        ("delta_rollback", "delta_half_state"),
    ),
    Probe("delta", "wide_heads", "grouped heads of size 256", NO_HYBRID, PAGED),
    Probe("fused", "attention_output", "attention fills the layer's output", NO_FUSED, PAGED),
    Probe("fused", "absorbed_mla", "MLA decode with its matmuls by head", NO_FUSED, ("mla",)),
    Probe("fused", "latent_rope", "MLA's interleaved rope", NO_FUSED),
    Probe("fused", "latent_store", "MLA's norm, rope and KV write in one", NO_FUSED),
    Probe("fused", "attention_merge", "the merge of a prefill with its history", NO_FUSED),
    Probe("fused", "swiglu_experts", "W8A8 experts with SwiGLU in their matmul", NO_FUSED),
    Probe("fused", "static_norm", "RMS norm with static int8 output", NO_FUSED),
    Probe("fused", "dynamic_norm", "RMS norm with dynamic int8 output", NO_FUSED),
    Probe(
        "collectives",
        "graph_collectives",
        "two cards reduce, gather and scatter inside a graph",
        "Serve on one card, or try --enforce-eager.",
    ),
    Probe("engine", "eager", "a tiny model and drafter match transformers", needs=DENSE),
    Probe("engine", "graph", "graphs match eager mode", NO_GRAPHS, (*DENSE, "event_order")),
    Probe(
        "engine",
        "defaults",
        "an engine starts and serves with no tuning flag",
        "Use a free card, or set --gpu-memory-utilization and --max-cudagraph-capture-size.",
        (*DENSE, "event_order", "graph"),
    ),
)
