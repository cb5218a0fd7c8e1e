# Run it with `crashladder demo dynamic-k-medusa`, which sets up vLLM and the tiny models.
# Medusa always proposes one token for each of its heads, and asserts when the scheduler asks for fewer.
# vLLM 0.34 and later have no Medusa.
name: cpu-dynamic-k-medusa
description: Medusa dies when a larger batch switches to a smaller k
issue: https://github.com/vllm-project/vllm/pull/46399
tags: [cpu-bug]
needs: {architecture: x86_64}
server:
  vllm: 0.29.0
  model: ${CRASHLADDER_CACHE}/cpu/models/target
  max_model_len: 1024
  speculative:
    method: medusa
    model: ${CRASHLADDER_CACHE}/cpu/models/medusa
    num_speculative_tokens: 3
    num_speculative_tokens_per_batch_size: [[1, 5, 3], [6, 16, 1]]  # k is 3 for up to 5 requests, and then 1
  args:
    enforce-eager: true
    kv-cache-memory-bytes: 256M
    load-format: dummy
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
  max_tokens: 64  # long enough for all the requests to be in one batch
ladder:
  concurrency: [1, 16]
expect:
  conclusion: boundary
  passes_at: 5
  fails_at: 6
  failure: {exception: AssertionError, function: propose}
