# Run it with `crashladder demo top-k-uninitialised`, which sets up vLLM and the tiny models.
# The first token comes from the prefill. The second is the first to be verified against a draft, which applies top_k.
# The error's message has a number from uninitialised memory, so it differs from crash to crash.
name: cpu-top-k-uninitialised
description: A request with top_k kills a CPU server that speculates
issue: https://github.com/vllm-project/vllm/pull/42638
tags: [cpu-bug]
needs: {architecture: x86_64}
server:
  vllm: 0.29.0
  model: ${CRASHLADDER_CACHE}/cpu/models/target
  max_model_len: 512
  speculative:
    method: draft_model
    model: ${CRASHLADDER_CACHE}/cpu/models/draft-512
    num_speculative_tokens: 3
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
  prompt_tokens: 64
  temperature: 0.8
  extra_body: {top_k: 5}
ladder:
  max_tokens: [1, 16]
expect:
  conclusion: boundary
  passes_at: 1
  fails_at: 2
  failure: {exception: RuntimeError, function: apply_top_k_only}
