"""The arguments of `vllm serve` and `vllm.LLM` that are not settings of ours, and what becomes of each.

A name is written as it is typed. `name` is a switch, `name=` takes a value and `name=...` takes several. A refused one
is accepted when it is empty or off, or has a value that follows its `=`. `table.key` is one key of a JSON table.
"""

RENAMED = {
    "device_memory_utilization": "gpu_memory_utilization",
    "kv_cache_memory": "kv_cache_memory_bytes",  # as vLLM's log spells it when it suggests a size
    "max_num_queued_reqs": "max_queue",
    "logging_config.log_level": "log_level",
}

SHORT = {
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dc": "diffusion_config",
    "-dcp": "decode_context_parallel_size",
    "-dp": "data_parallel_size",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-O": "optimization_level",
    "-pcp": "prefill_context_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-q": "quantization",
    "-r": "node_rank",
    "-tp": "tensor_parallel_size",
}

# These change no answer here. Each group is under the reason why it has no effect.
HARMLESS = {
    "no code from a checkpoint is ever run, so the permission is not used": "trust_remote_code code_revision=",
    "no quantised format that forerun reads needs a permission": "allow_deprecated_quantization",
    "this is always on": """
        enable_request_id_headers enable_prompt_tokens_details enable_tokenizer_info_endpoint
        per_request_spec_decode_metrics= language_model_only enable_auto_tool_choice enable_reasoning""",
    "it tunes vLLM's scheduler or cache, and forerun's have no such choice": """
        enable_chunked_prefill block_size= prefix_caching_hash_algo= prefix_cache_retention_interval=
        prefix_match_unit= enable_extensible_kv_cache max_num_scheduled_tokens= max_num_active_seqs=
        long_prefill_token_threshold= long_prefill_token_threshold_adaptive scheduler_reserve_full_isl watermark=
        prefill_schedule_interval= enable_prefill_hold prefill_hold_ttft_weight= prefill_hold_max_wait=
        cache_aware_admission_window= cache_aware_admission_threshold= disable_hybrid_kv_cache_manager
        async_scheduling async_scheduling_depth= stream_interval= swa_bounded_replay performance_mode=
        renderer_num_workers= enable_cumem_allocator swap_space= num_scheduler_steps= max_num_partial_prefills=
        max_long_partial_prefills= use_v2_block_manager kv_sharing_fast_prefill mamba_block_size=
        enable_mamba_shared_prefix_checkpoint replayssm_buffer_len= use_replayssm""",
    "recurrent state is always kept in float32, and a convolution's inputs as they were computed": """
        mamba_cache_dtype= mamba_ssm_cache_dtype= enable_mamba_cache_stochastic_rounding mamba_cache_philox_rounds=""",
    "it chooses among vLLM's kernels and compilers, and forerun has its own": """
        optimization_level= compilation_config= kernel_config= attention_config= attention_backend= model_impl=
        cudagraph_capture_sizes=... max_cudagraph_capture_size= ir_op_priority= enable_flashinfer_autotune monokernel
        moe_backend= linear_backend= sparse_indexer_topk_backend= gdn_prefill_backend= kda_prefill_backend=
        kda_decode_backend= mamba_backend= mamba_prefill_backend= mamba_ssu_algorithm= mamba_config= use_fp64_gumbel
        structured_outputs_config.backend= guided_decoding_backend= max_seq_len_to_capture= disable_cascade_attn""",
    "it tunes how vLLM reads weights, and not which": """
        safetensors_load_strategy= safetensors_prefetch_num_threads= safetensors_prefetch_block_size=
        ignore_patterns=... use_tqdm_on_load release_weight_page_cache pt_load_map_location= shuffle_safetensors_files
        max_parallel_loading_workers=""",
    "an engine starts its own ranks, or uses those of torchrun, which is then given the address": """
        distributed_executor_backend= master_addr= master_port=""",
    "it tunes how vLLM's processes work together, and forerun's ranks have no such choice": """
        distributed_timeout_seconds=
        cpu_distributed_timeout_seconds= disable_custom_all_reduce dcp_comm_backend= dcp_q_replicate
        dcp_kv_cache_interleave_size= cp_kv_cache_interleave_size= data_parallel_address= data_parallel_rpc_port=
        data_parallel_backend= data_parallel_coordinator_startup_timeout_seconds= data_parallel_supervisor_port=
        dp_supervisor_probe_interval_s= dp_supervisor_probe_timeout_s= dp_supervisor_probe_failure_threshold=
        dp_sync_interval= disable_nccl_for_dp_synchronization enable_hc_sp enable_expert_parallel
        enable_batch_sharded_sampling enable_ep_weight_filter all2all_backend= all2all_timeout_seconds= enable_dbo
        ubatch_size= dbo_decode_token_threshold= dbo_prefill_token_threshold= dbo_schedule= elastic_ep_max_dp_size=
        enable_eplb eplb_config= expert_placement_strategy= pp_microbatch_min_tokens= enable_shm_tensor_arena
        ray_workers_use_nsight numa_bind numa_bind_nodes=... numa_bind_cpus=... api_server_count=
        headless_client_handshake_address= disable_frontend_multiprocessing""",
    "it matters only for images, sound or video, and forerun loads only a model's text part": """
        allowed_local_media_path= allowed_media_domains=... limit_mm_per_prompt= enable_mm_embeds interleave_mm_strings
        media_io_kwargs= mm_processor_kwargs= mm_processor_cache_gb= mm_processor_cache_type= mm_hasher_algorithm=
        mm_shm_cache_max_object_size_mb= mm_shm_cache_buffer_name= mm_encoder_tp_mode= mm_encoder_attn_backend=
        mm_encoder_attn_dtype= mm_encoder_fp8_scale_path= mm_encoder_fp8_scale_save_path=
        mm_encoder_fp8_scale_save_margin= mm_encoder_fp8_scale_save_every_wrap skip_mm_profiling video_pruning_rate=
        video_pruning_method= mm_tensor_ipc= mm_processor_device= mm_ipc_gpu_memory_gb= mm_device_do_normalize
        disable_chunked_mm_input encoder_cache_size= enable_mm_processor_stats trust_request_mm_kwargs""",
    "it matters only for a kind of model or a feature that forerun refuses": """
        kv_cache_dtype_skip_layers=... engram_config= max_loras=
        max_lora_rank= max_expert_lora_rank= fully_sharded_loras lora_split_k_reduction= max_cpu_loras= lora_dtype=
        lora_target_modules=... enable_lora_embedding_modules enable_tower_connector_lora specialize_active_lora
        enable_mixed_moe_lora_format enable_moe_shared_loras max_lora_cls_labels= offload_backend=
        cpu_offload_params=... offload_num_in_group= offload_prefetch_step= offload_params=... kv_offloading_backend=
        max_num_inflight_kv_loads= max_async_kv_loads_per_step= sleep_mode_backend= sleep_mode_offload_cudagraph
        sleep_preserve_parameter_names=... enable_nccl_comm_suspend fault_tolerance_config= collect_detailed_traces=...
        cohere_is_reasoning_model cohere_format= enable_flash_late_interaction endpoint_plugin_stop_timeout=""",
    "the log never holds users' text": """
        enable_log_requests disable_log_requests enable_log_outputs enable_log_deltas max_log_len=""",
    "it chooses among vLLM's diagnostics, and forerun's log and metrics are fixed": """
        disable_log_stats aggregate_engine_logging log_error_stack enable_logging_iteration_details
        show_hidden_metrics_for_version= kv_cache_metrics kv_cache_metrics_sample= custom_histogram_buckets=
        cudagraph_metrics enable_mfu_metrics enable_per_request_metrics enable_server_load_tracking
        enable_layerwise_nvtx_tracing jit_monitor_mode= jit_monitor_verbose watchdog_config=
        fail_on_environ_validation""",
    "it tunes vLLM's HTTP server, and forerun's has no such choice": """
        h11_max_incomplete_event_size= h11_max_header_count= enable_offline_docs sse_keep_alive_interval=
        fingerprint_mode= fingerprint_value=""",
}

# Each group is under the reason why it is refused, with the way out if there is one besides dropping it.
REFUSED = {
    "a model is split only with tensor_parallel_size": """
        pipeline_parallel_size=1 decode_context_parallel_size=1 prefill_context_parallel_size=1""",
    "several machines are joined by starting the same command under torchrun on each": "nnodes=1 node_rank=0 headless",
    "replicas run under Ray Serve, with ray_replicas": """
        data_parallel_size=1 data_parallel_size_local=1 data_parallel_rank=0 data_parallel_start_rank=0
        data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb enable_elastic_ep
        enable_fault_tolerance""",
    "GPUs are chosen with device, as cuda:N, or with CUDA_VISIBLE_DEVICES": "device_ids=",
    "weights are rounded at load only as the setting quantization does it": "quantization_config=",
    "the KV cache's precision follows the model's": "kv_cache_dtype=auto",
    "weights and the KV cache stay on the model's device": """
        cpu_offload_gb=0 offload_group_size=0 kv_offloading_size=0 enable_sleep_mode checkpoint_prepare_on_startup""",
    "the cache is sized with kv_cache_tokens or kv_cache_memory_bytes": "num_gpu_blocks_override=",
    "the client runs every tool": "tool_server=",
    "a reply's format is chosen with tool_call_parser and reasoning_parser": """
        tool_parser_plugin= reasoning_parser_plugin= reasoning_config=""",
    "reasoning_effort goes to the chat template as it is": "reasoning_effort_map=",
    "LoRA adapters must be merged into the model's weights first": "enable_lora lora_modules=... default_mm_loras=",
    "forerun only generates text, a token after another": """
        runner=auto|generate convert=auto task=auto|generate pooler_config= diffusion_config= mm_encoder_only""",
    "a model is read in Hugging Face's format, from the one place that model names": """
        tokenizer_mode=auto|hf|slow config_format=auto|hf hf_config_path= model_weights= model_loader_extra_config=
        model_share_config= weight_transfer_config=""",
    "a model runs as its config.json says, which hf_overrides can change": """
        disable_sliding_window rope_scaling= rope_theta=""",
    "a chat template gets each message's content as a string, and the reply is the assistant's": """
        chat_template_content_format=auto|string chat_template_config= response_role=assistant""",
    "a request cannot replace the chat template, which chat_template sets": "trust_request_chat_template",
    "sampling rules belong to each request": """
        logits_processors=... masked_token_ids=... structured_outputs_config= watermark_config= enable_trace_replay""",
    "results do not hold this": "enable_return_routed_experts return_sampling_mask aux_output_config=",
    "requests have no priority": "scheduling_policy=fcfs",
    "a server's load is limited with max_queue and max_body_bytes": "max_num_queued_tokens= max_tokenize_tokens=",
    "it names vLLM's own classes or plugins": """
        worker_cls=auto worker_extension_cls= scheduler_cls= model_class_overrides= io_processor_plugin=
        additional_config= middleware=""",
    "an engine shares no cache or work with another": """
        kv_transfer_config= kv_events_config= ec_transfer_config= ec_events_config= ec_manager_config=
        enable_prompt_token_ids tokens_only enable_scale_out mm_tensor_refs_config=""",
    "the server speaks only HTTP": "grpc grpc_port=",
    "a certificate is read once, when the server starts": "enable_ssl_refresh",
    "the log goes to standard error at log_level, and nothing else is exported but /metrics": """
        logging_config= log_config_file= otlp_traces_endpoint= profiler_config=""",
}
