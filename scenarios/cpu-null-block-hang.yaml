# Run it with `crashladder demo null-block-hang`, which sets up vLLM and the tiny models.
# vLLM keeps one block of the pool as its null block, which its check at start-up forgets. 0.29.0 refuses to start.
name: cpu-null-block-hang
description: A request hangs when it needs every block of the KV pool
issue: https://github.com/vllm-project/vllm/pull/47272
tags: [cpu-bug]
needs: {architecture: x86_64}
server:
  vllm: 0.27.1
  model: ${CRASHLADDER_CACHE}/cpu/models/target
  max_model_len: 1024
  args:
    enforce-eager: true
    kv-cache-memory-bytes: 256M
    block-size: 128
    num-gpu-blocks-override: 8  # 1024 tokens, of which requests can use 896
    max-num-seqs: 4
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
  max_tokens: 4
ladder:
  prompt_tokens: [512, max]
timeouts: {stall: 10s}
expect:
  conclusion: boundary
  passes_at: 893
  fails_at: 894
  failure: {symptom: hang}
