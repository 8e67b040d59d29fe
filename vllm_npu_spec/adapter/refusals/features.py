"""Engine features that the plugin lacks. vLLM would accept them, and they would do nothing."""

from importlib import metadata

from vllm import envs
from vllm.config import VllmConfig

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.training.transports import RECEIVERS

VLLM_VERSION = "0.36.0"


def check_vllm_version() -> None:
    version = metadata.version("vllm")
    if version.split("+")[0] != VLLM_VERSION:
        raise RuntimeError(
            f"vLLM {version} is installed, but vllm-npu-spec is written for {VLLM_VERSION}. "
            f"Install vllm=={VLLM_VERSION}."
        )


def check_features(config: VllmConfig, device: Device) -> None:
    model, parallel, cache = config.model_config, config.parallel_config, config.cache_config
    offload, load, attention = config.offload_config, config.load_config, config.attention_config
    transfer = config.weight_transfer_config
    kv_dtypes = ("auto", str(model.dtype).removeprefix("torch."))
    # What is asked for, the flag that asks for it, and whether it is set.
    features = [
        ("KV offloading", "--kv-offloading-size", cache.kv_offloading_size),
        ("encoder cache connectors", "--ec-transfer-config", config.ec_transfer_config),
        ("weights from a peer", "--model-share-config", config.model_share_config),
        ("weights from a peer", "--load-format model_share", load.load_format == "model_share"),
        ("releasing the page cache", "--release-weight-page-cache", load.release_weight_page_cache),
        ("vLLM's fused decode kernel", "--monokernel", config.kernel_config.monokernel),
        ("skipping prefill layers", "--kv-sharing-fast-prefill", cache.kv_sharing_fast_prefill),
        ("watermarking", "--watermark-config", config.watermark_config),
        ("diffusion", "--diffusion-config", config.diffusion_config),
        (
            "routed experts as shared objects",
            "object_key_prefix in --aux-output-config",
            config.aux_output_config.object_key_prefix,
        ),
        ("weight offloading", "--cpu-offload-gb", offload.uva.cpu_offload_gb),
        ("weight offloading", "--offload-group-size", offload.prefetch.offload_group_size),
        (
            f"a KV cache of dtype {cache.cache_dtype}",
            "--kv-cache-dtype",
            cache.cache_dtype not in kv_dtypes,
        ),
        (
            f"indexer keys of dtype {attention.indexer_kv_dtype}",
            "indexer_kv_dtype in --attention-config",
            attention.indexer_kv_dtype not in ("auto", "bf16"),
        ),
        ("pipeline parallelism", "--pipeline-parallel-size", parallel.pipeline_parallel_size > 1),
        (
            "prefill context parallelism",
            "--prefill-context-parallel-size",
            parallel.prefill_context_parallel_size > 1,
        ),
        (
            "a KV interleave other than 1",
            "--cp-kv-cache-interleave-size or --dcp-kv-cache-interleave-size",
            max(parallel.cp_kv_cache_interleave_size or 1, parallel.dcp_kv_cache_interleave_size)
            > 1,
        ),
        ("replicated queries", "--dcp-q-replicate", parallel.dcp_q_replicate),
        ("expert load balancing", "--enable-eplb", parallel.enable_eplb),
        ("elastic expert parallelism", "--enable-elastic-ep", parallel.enable_elastic_ep),
        (
            "this expert placement",
            "--expert-placement-strategy",
            parallel.expert_placement_strategy != "linear",
        ),
        (
            f"the all-to-all backend {parallel.all2all_backend}",
            "--all2all-backend",
            parallel.all2all_backend != "allgather_reducescatter",
        ),
        ("micro-batching", "--enable-dbo or --ubatch-size", parallel.use_ubatching),
        (
            "sampling a share of the batch on each rank",
            "--enable-batch-sharded-sampling",
            parallel.enable_batch_sharded_sampling,
        ),
        ("transformers' model code", "--model-impl", model.model_impl not in ("auto", "vllm")),
        ("prompt embeddings", "--enable-prompt-embeds", model.enable_prompt_embeds),
        ("custom logits processors", "--logits-processors", model.logits_processors),
        ("masked token ids", "--masked-token-ids", model.masked_token_ids),
        ("sampling masks", "--return-sampling-mask", model.return_sampling_mask),
        ("float64 noise", "--use-fp64-gumbel", model.use_fp64_gumbel),
        ("trace replay", "--enable-trace-replay", model.enable_trace_replay),
        (
            "process checkpoints",
            "--checkpoint-prepare-on-startup",
            model.checkpoint_prepare_on_startup,
        ),
        ("fault tolerance", "--enable-fault-tolerance", parallel.enable_fault_tolerance),
        ("batch invariance", "VLLM_BATCH_INVARIANT", envs.VLLM_BATCH_INVARIANT),
        ("non-causal attention", "use_non_causal in --attention-config", attention.use_non_causal),
    ]
    if config.kv_transfer_config:
        features += [
            ("sleep beside a KV connector", "--enable-sleep-mode", model.enable_sleep_mode),
            ("weight updates beside a KV connector", "--weight-transfer-config", transfer),
            (
                "routed experts beside a KV connector",
                "--enable-return-routed-experts",
                config.aux_output_config.enabled,
            ),
        ]
    if lora := config.lora_config:
        features += [
            (
                "adapters on embeddings",
                "--enable-lora-embedding-modules",
                lora.enable_embedding_modules,
            ),
            (
                "adapters on a tower",
                "--enable-tower-connector-lora",
                lora.enable_tower_connector_lora,
            ),
            ("an adapter for each modality", "--default-mm-loras", lora.default_mm_loras),
            (
                "adapters in another dtype",
                "--lora-dtype",
                lora.lora_dtype not in ("auto", model.dtype),
            ),
        ]
    for feature, flag, is_set in features:
        if is_set:
            raise ValueError(f"vllm-npu-spec does not support {feature}. Start without {flag}.")
    if transfer and transfer.backend not in RECEIVERS:
        raise ValueError(
            f"vllm-npu-spec has no weight transfer by {transfer.backend}. Set the backend of "
            f"--weight-transfer-config to one of {', '.join(RECEIVERS)}."
        )
    if cache.block_size not in device.block_sizes:
        raise ValueError(
            f"The {device.name} device has no block size {cache.block_size}. Drop --block-size, "
            f"or set it to one of {list(device.block_sizes)}."
        )
