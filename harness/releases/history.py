"""What is known of vLLM's releases, and cannot be derived from the source of any one."""

# The flags that set one key of --speculative-config.
SEPARATE_SPECULATIVE = {
    "spec-method": "method",
    "spec-model": "model",
    "spec-tokens": "num_speculative_tokens",
    "speculative-model": "model",
    "num-speculative-tokens": "num_speculative_tokens",
    "speculative-max-model-len": "max_model_len",
    "speculative-draft-tensor-parallel-size": "draft_tensor_parallel_size",
    "spec-draft-tp": "draft_tensor_parallel_size",
    "speculative-model-quantization": "quantization",
    "speculative-disable-by-batch-size": "disable_by_batch_size",
    "speculative-disable-mqa-scorer": "disable_mqa_scorer",
    "ngram-prompt-lookup-max": "prompt_lookup_max",
    "ngram-prompt-lookup-min": "prompt_lookup_min",
    "spec-decoding-acceptance-method": "acceptance_method",
    "disable-logprobs-during-spec-decoding": "disable_logprobs",
}
# The flag that has taken the place of each of these.
SUCCESSORS = {
    "rope-scaling": "hf-overrides",
    "rope-theta": "hf-overrides",
    "task": "runner",
    "guided-decoding-backend": "structured-outputs-config",
    "override-pooler-config": "pooler-config",
}
# The keys of --hf-overrides that also change the draft, in the releases where any do.
ROPE_KEYS = {"rope_parameters", "rope_theta", "original_max_position_embeddings", "partial_rotary_factor"}
# vLLM prints a whole config where one key was given. These are the values, as of 0.29.0, that it fills in as it starts.
PRINTED_DEFAULTS = {
    "compile_cache_save_format": "binary",
    "backend": "inductor",
    "compile_mm_encoder": False,
    "cudagraph_mm_encoder": False,
    "encoder_cudagraph_max_vision_items_per_batch": 0,
    "inductor_compile_config": {"enable_auto_functionalized_v2": False},
    "cudagraph_num_of_warmups": 0,
    "cudagraph_copy_inputs": False,
    "cudagraph_specialize_lora": True,
    "dynamic_shapes_config": {"type": "backed", "evaluate_guards": False, "assume_32_bit_indexing": False},
}
