"""Each of vLLM's engine flags is served, changes no result here, or is refused.

A new flag fails here until someone has read who acts on it. If that is vLLM's own worker, ours must
serve it or refuse it.
"""

import copy
import dataclasses
import shlex

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.helpers.models.unlisted import llava

SERVED_BY_VLLM = {
    "the model's files and config": """
        model model_weights served_model_name hf_config_path config_format revision code_revision
        hf_token hf_overrides model_class_overrides trust_remote_code disable_sliding_window
        generation_config override_generation_config""",
    "its loaders": """
        load_format download_dir ignore_patterns model_loader_extra_config pt_load_map_location
        safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size
        shuffle_safetensors_files enable_ep_weight_filter use_tqdm_on_load""",
    "the front end": """
        tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init tokens_only stream_interval
        renderer_num_workers reasoning_parser reasoning_parser_plugin structured_outputs_config
        max_num_queued_reqs max_num_queued_tokens shutdown_timeout fail_on_environ_validation
        language_model_only _api_process_count _api_process_rank""",
    "its processors of media": """
        allowed_local_media_path allowed_media_domains limit_mm_per_prompt interleave_mm_strings
        media_io_kwargs mm_processor_kwargs mm_processor_cache_gb mm_processor_cache_type
        mm_processor_device mm_hasher_algorithm mm_shm_cache_max_object_size_mb
        mm_shm_cache_buffer_name mm_encoder_tp_mode mm_device_do_normalize
        enable_mm_processor_stats disable_chunked_mm_input encoder_cache_size""",
    "the scheduler": """
        scheduler_cls scheduling_policy scheduler_reserve_full_isl watermark performance_mode
        enable_chunked_prefill max_num_scheduled_tokens max_num_active_seqs
        long_prefill_token_threshold long_prefill_token_threshold_adaptive prefill_schedule_interval
        enable_prefill_hold prefill_hold_ttft_weight prefill_hold_max_wait
        cache_aware_admission_window cache_aware_admission_threshold max_num_inflight_kv_loads
        max_async_kv_loads_per_step enable_prefix_caching prefix_caching_hash_algo prefix_match_unit
        kv_events_config""",
    "processes and hosts": """
        distributed_executor_backend master_addr master_port nnodes node_rank worker_cls
        worker_extension_cls cpu_distributed_timeout_seconds numa_bind numa_bind_nodes
        numa_bind_cpus enable_shm_tensor_arena ray_workers_use_nsight watchdog_config
        data_parallel_rank data_parallel_start_rank data_parallel_size_local data_parallel_address
        data_parallel_rpc_port data_parallel_backend data_parallel_hybrid_lb
        data_parallel_external_lb data_parallel_multi_port_external_lb dp_sync_interval
        data_parallel_coordinator_startup_timeout_seconds""",
    "logs and metrics": """
        logging_config log_level disable_log_stats enable_log_requests aggregate_engine_logging
        enable_logging_iteration_details show_hidden_metrics_for_version otlp_traces_endpoint
        collect_detailed_traces kv_cache_metrics kv_cache_metrics_sample custom_histogram_buckets
        enable_mfu_metrics""",
}
# Of some, only certain values are served; docs/settings.md has those.
SERVED_BY_US = {
    "numbers": "dtype quantization mamba_cache_dtype mamba_ssm_cache_dtype",
    "limits and memory": """
        max_model_len max_num_seqs max_num_batched_tokens block_size gpu_memory_utilization
        kv_cache_memory_bytes num_gpu_blocks_override skip_mm_profiling""",
    "graphs": "enforce_eager compilation_config cudagraph_capture_sizes max_cudagraph_capture_size",
    "steps": "async_scheduling async_scheduling_depth",
    "drafters": "speculative_config spec_method spec_model spec_tokens",
    "sampling": "seed max_logprobs logprobs_mode reasoning_config",
    "ranks": """
        tensor_parallel_size decode_context_parallel_size data_parallel_size enable_expert_parallel
        device_ids distributed_timeout_seconds kv_transfer_config""",
    "reports": "profiler_config cudagraph_metrics per_request_spec_decode_metrics",
    "adapters": "enable_lora max_loras max_lora_rank max_cpu_loras lora_target_modules",
    "training": "enable_sleep_mode sleep_preserve_parameter_names enable_return_routed_experts",
    "our own settings": "additional_config",
}
WITHOUT_EFFECT = {
    "they choose or watch vLLM's kernels and compiler, and we run our own": """
        attention_backend attention_config kernel_config ir_op_priority moe_backend linear_backend
        sparse_indexer_topk_backend gdn_prefill_backend kda_prefill_backend kda_decode_backend
        mamba_config mamba_backend mamba_prefill_backend mamba_ssu_algorithm
        enable_flashinfer_autotune optimization_level jit_monitor_mode jit_monitor_verbose
        enable_layerwise_nvtx_tracing fully_sharded_loras lora_split_k_reduction
        specialize_active_lora""",
    "they tune vLLM's way to sleep, and we have our own": """
        sleep_mode_backend sleep_mode_offload_cudagraph enable_nccl_comm_suspend""",
    "they choose among vLLM's collectives, and we make our own": """
        dcp_comm_backend disable_custom_all_reduce disable_nccl_for_dp_synchronization""",
    "all layers share one block table, and no state is kept for a prefix": """
        disable_hybrid_kv_cache_manager prefix_cache_retention_interval swa_bounded_replay
        mamba_block_size enable_mamba_shared_prefix_checkpoint""",
    "they tune the encoder's kernels and caches in ways that ours lack": """
        mm_encoder_attn_backend mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path
        mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_every_wrap video_pruning_method
        ec_events_config ec_manager_config""",
    "they tune a feature that is refused": """
        max_expert_lora_rank max_lora_cls_labels enable_mixed_moe_lora_format
        enable_moe_shared_loras offload_backend cpu_offload_params offload_num_in_group
        offload_prefetch_step offload_params kv_offloading_backend kv_cache_dtype_skip_layers
        dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule eplb_config
        elastic_ep_max_dp_size all2all_timeout_seconds pp_microbatch_min_tokens
        replayssm_buffer_len mamba_cache_philox_rounds pooler_config io_processor_plugin
        allow_deprecated_quantization fault_tolerance_config""",
    "vLLM itself ignores it, with a warning": "max_parallel_loading_workers",
}

TP = "--tensor-parallel-size 2"
DCP = f"{TP} --decode-context-parallel-size 2"
EP = f"{TP} --enable-expert-parallel"
# A line that starts with the refused flag, and what the error says if it does not name that flag.
REFUSED = {
    "--runner pooling": "pooling models",
    "--convert embed --runner pooling": "pooling models",
    "--model-impl transformers": None,
    "--enable-tower-connector-lora --enable-lora": None,
    "--enable-lora-embedding-modules --enable-lora": None,
    """--default-mm-loras '{"image": "a"}' --enable-lora""": None,
    "--lora-dtype float16 --enable-lora": None,
    "--enable-prompt-embeds": None,
    "--enable-mm-embeds": None,
    "--mm-encoder-only": None,
    "--mm-encoder-attn-dtype fp8": None,
    "--mm-tensor-ipc torch_shm": None,
    "--mm-ipc-gpu-memory-gb 1": None,
    "--video-pruning-rate 0.5": "(?i)pruning",
    "--aux-output-config.object_key_prefix a": None,
    "--return-sampling-mask --logprobs-mode processed_logprobs": None,
    "--use-fp64-gumbel": None,
    "--enable-trace-replay": None,
    "--masked-token-ids 1": None,
    "--logits-processors a.b:C": None,
    "--watermark-config.key 1": None,
    "--diffusion-config.canvas_length 8": None,
    "--engram-config {}": "Engram",
    "--quantization-config.linear fp8_per_tensor": "quantization",
    "--kv-cache-dtype fp8": None,
    "--kv-offloading-size 1": None,
    "--kv-sharing-fast-prefill": None,
    "--enable-extensible-kv-cache": "enable_extensible_kv_cache",
    "--use-replayssm": None,
    "--enable-mamba-cache-stochastic-rounding --mamba-ssm-cache-dtype float16": None,
    "--cpu-offload-gb 1": None,
    "--offload-group-size 2": None,
    "--checkpoint-prepare-on-startup --enable-sleep-mode": None,
    "--enable-cumem-allocator": "cumem.allocator",
    "--monokernel": None,
    "--weight-transfer-config.backend nccl": None,
    "--model-share-config.export true": None,
    "--release-weight-page-cache": None,
    "--ec-transfer-config.ec_connector ECExampleConnector "
    "--ec-transfer-config.ec_role ec_consumer": None,
    "--pipeline-parallel-size 2": None,
    "--prefill-context-parallel-size 2": None,
    f"--cp-kv-cache-interleave-size 2 {DCP}": None,
    f"--dcp-kv-cache-interleave-size 2 {DCP}": None,
    f"--dcp-q-replicate {DCP}": None,
    f"--enable-hc-sp {TP}": None,
    f"--enable-batch-sharded-sampling {TP}": None,
    f"--all2all-backend deepep_low_latency {EP}": None,
    f"--expert-placement-strategy round_robin {EP}": None,
    f"--enable-eplb {EP}": "(?i)eplb|load balancing",
    f"--enable-elastic-ep {EP}": "(?i)elastic",
    f"--enable-dbo {TP}": None,
    f"--ubatch-size 2 {TP}": None,
    "--enable-fault-tolerance": "(?i)fault.tolerance",
}
NEED_A_TOWER = ("--enable-mm-", "--mm-", "--video-", "--default-mm-")
NEED_A_HYBRID = ("--use-replayssm", "--enable-mamba-")


def flag_of(line):
    return line.split()[0].split(".")[0]


@pytest.fixture(scope="module")
def configure():
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())

    def configure(checkpoint, line):
        words = parser.parse_args(["--model", checkpoint.path, *shlex.split(line)])
        # vLLM writes into the default values, which all lines share.
        return AsyncEngineArgs.from_cli_args(copy.deepcopy(words)).create_engine_config()

    return configure


def test_each_flag_is_served_without_effect_or_refused():
    groups = [*SERVED_BY_VLLM.values(), *SERVED_BY_US.values(), *WITHOUT_EFFECT.values()]
    known = " ".join(groups).split() + [flag_of(line)[2:].replace("-", "_") for line in REFUSED]
    assert sorted(known) == sorted(field.name for field in dataclasses.fields(AsyncEngineArgs))


@pytest.mark.parametrize(
    "line",  # For one, vLLM starts a process to inspect the model's class.
    [pytest.param(x, marks=pytest.mark.slow) if "--model-impl" in x else x for x in REFUSED],
    ids=flag_of,
)
def test_a_refused_flag_is_named(zoo, configure, line):
    if line.startswith(NEED_A_TOWER):
        target = llava(zoo)
    else:
        target, _ = zoo.with_mtp("qwen3_5" if line.startswith(NEED_A_HYBRID) else "deepseek")
    with pytest.raises(ValueError, match=REFUSED[line] or flag_of(line)):
        configure(target, line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--attention-config.use_non_causal true", "use_non_causal"),
        ("--attention-config.hisparse_config.device_buffer_size 4096", "(?i)hisparse"),
        ("--attention-config.indexer_kv_dtype fp8", "indexer_kv_dtype"),
        ("--kernel-config.monokernel true", "--monokernel"),
        ("--load-format model_share", "model_share"),
    ],
)
def test_a_feature_is_also_refused_as_the_value_of_another_flag(zoo, configure, line, message):
    with pytest.raises(ValueError, match=message):
        configure(zoo.target("glm5"), line)
