"""The probes, in the order they run. Each is in `probes/<group>.py` or `probes/trials.py`."""

from dataclasses import dataclass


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
NO_HYBRID = "Serve no hybrid model."
NO_DCP = "Serve without --decode-context-parallel-size."
DROPPED = "An engine finds this at start-up, and takes another way."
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
        DROPPED,
        ("rope",),
    ),
    Probe("kernels", "linear", "linear layer"),
    Probe("kernels", "route", "MoE routing: softmax, sigmoid and grouped", DROPPED),
    Probe("kernels", "experts", "MoE experts", DROPPED, ("swiglu",)),
    Probe(
        "kernels",
        "remote_experts",
        "experts of other ranks add nothing",
        DROPPED,
        ("experts", "swiglu"),
    ),
    Probe(
        "kernels",
        "masked_experts",
        "the same, with their rows zeroed",
        DROPPED,
        ("experts", "swiglu"),
    ),
    Probe("kernels", "biased_experts", "gpt-oss's experts, with biases and a clamp", DROPPED),
    Probe("kernels", "side_stream", "shared experts on a second stream", DROPPED),
    Probe("int8", "int8_linear", "W8A8 linear layer, dynamic and static", DROPPED),
    Probe("int8", "int8_experts", "W8A8 experts", DROPPED, ("experts", "int8_linear")),
    Probe("int8", "int4_linear", "W4A8 linear layer", DROPPED, ("int8_linear",)),
    Probe("int8", "int4_experts", "W4A8 experts", DROPPED, ("int8_experts", "int4_linear")),
    Probe("kernels", "top_k_top_p", "top-k and top-p"),
    Probe("kernels", "noise", "the sampler's int64 hash is exact", "Use temperature 0."),
    Probe("kernels", "draw", "tokens are drawn by that hash", "Use temperature 0."),
    Probe("cache", "write_kv", "KV write, for GQA and MLA"),
    Probe("cache", "padding_slot", "slot -1 writes nothing", needs=("write_kv",)),
    Probe("attention", "paged_attention", "paged attention: prefill, chunk and decode"),
    Probe("attention", "dense_attention", "attention with no cache", needs=PAGED),
    Probe("attention", "encoder_attention", "a vision tower's attention", needs=PAGED),
    Probe("attention", "small_heads", "grouped heads of size 64", needs=PAGED),
    Probe("attention", "window", "sliding window", needs=PAGED),
    Probe("attention", "mla", "MLA decode", DROPPED, PAGED),
    Probe("attention", "slack_rows", "slack rows see exact lengths", DROPPED, PAGED),
    Probe("attention", "slack_window", "slack rows with a window", DROPPED, PAGED),
    Probe(
        "block",
        "block_attention",
        "a block of drafts sees itself and exactly its context",
        "Use another speculative method than dflash or dspark.",
        (*PAGED, "dense_attention", "slack_rows"),
    ),
    Probe("attention", "masked_attention", "attention under a mask that the graph fills", DROPPED),
    Probe("attention", "sparse_mla", "MLA on the sparse operator, with all blocks", DROPPED),
    Probe("attention", "slack_mla", "slack rows with MLA", DROPPED, PAGED),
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
    Probe("sparse", "indexer", "the indexer selects the best keys, and pads with -1", DROPPED),
    Probe("sparse", "sparse_attention", "MLA over selected keys", DROPPED, ("indexer",)),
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
        DROPPED,
        ("indexer", "sparse_attention"),
    ),
    Probe("sparse", "quantize", "rounding to int8, for the cache", DROPPED),
    Probe("sparse", "int8_indexer", "the indexer, on int8 keys", DROPPED),
    Probe("sparse", "int8_attention", "MLA over selected int8 keys", DROPPED),
    Probe("delta", "delta_prefill", "hybrid models' state after a prompt", NO_HYBRID),
    Probe("delta", "delta_rollback", "their state after accepted drafts", NO_HYBRID),
    Probe("delta", "delta_half_state", "the same, if it is asked for in 16 bits", DROPPED),
    Probe(
        "delta",
        "large_states",
        "the last of states that have over 2^31 elements",
        "Lower --max-num-seqs, until the log gives recurrent state under 4 GiB.",
        ("delta_rollback", "delta_half_state"),
    ),
    Probe("delta", "wide_heads", "grouped heads of size 256", NO_HYBRID, PAGED),
    Probe("fused", "attention_output", "attention fills the layer's output", DROPPED, PAGED),
    Probe("fused", "absorbed_mla", "MLA decode with its matmuls by head", DROPPED, ("mla",)),
    Probe("fused", "latent_rope", "MLA's interleaved rope", DROPPED),
    Probe("fused", "latent_store", "MLA's norm, rope and KV write in one", DROPPED),
    Probe("fused", "attention_merge", "the merge of a prefill with its history", DROPPED),
    Probe("fused", "swiglu_experts", "W8A8 experts with SwiGLU in their matmul", DROPPED),
    Probe("fused", "static_norm", "RMS norm with static int8 output", DROPPED),
    Probe("fused", "dynamic_norm", "RMS norm with dynamic int8 output", DROPPED),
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
