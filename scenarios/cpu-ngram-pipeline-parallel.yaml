# Run it with `crashladder demo ngram-pipeline-parallel`, which sets up vLLM and the tiny models.
# Only the last stage of the pipeline creates a drafter. The first stage raises when it uses one, and the last waits for it.
name: cpu-ngram-pipeline-parallel
description: With two pipeline stages, n-gram speculation fails on the first request
issue: https://github.com/vllm-project/vllm/issues/30436
tags: [cpu-bug]
needs: {architecture: x86_64}
server:
  vllm: 0.29.0
  model: ${CRASHLADDER_CACHE}/cpu/models/target
  max_model_len: 1024
  speculative: {method: ngram, num_speculative_tokens: 4, prompt_lookup_min: 1, prompt_lookup_max: 3}
  args:
    enforce-eager: true
    kv-cache-memory-bytes: 256M
    max-num-seqs: 16
  env:
    VLLM_TARGET_DEVICE: cpu
    VLLM_HOST_IP: 127.0.0.1
    GLOO_SOCKET_IFNAME: lo
    VLLM_CPU_OMP_THREADS_BIND: nobind
    OMP_NUM_THREADS: "1"
    VLLM_ENABLE_V1_MULTIPROCESSING: "0"
    HF_HUB_OFFLINE: "1"
    TORCHDYNAMO_DISABLE: "1"  # saves 40 s of compiling in the first request
request:
  prompt_tokens: 32
  max_tokens: 8
ladder:
  pipeline_parallel_size: [1, 2]
timeouts: {stall: 20s}
expect:
  conclusion: boundary
  passes_at: 1
  fails_at: 2
  failure: {exception: AttributeError}
