# Run it with `crashladder demo embedding-at-max-length-hang`, which sets up vLLM and the tiny models.
# The scheduler keeps one position free for an output token, so the input's last token is never scheduled.
# With `--vllm 0.32.0`, which has the fix, nothing fails.
name: cpu-embedding-at-max-length-hang
description: An embedding request hangs if it is prefilled in chunks and fills max_model_len
issue: https://github.com/vllm-project/vllm/issues/55427
tags: [cpu-bug]
needs: {architecture: x86_64}
server:
  vllm: 0.29.0
  model: ${CRASHLADDER_CACHE}/cpu/models/target
  max_model_len: 512
  args:
    enforce-eager: true
    kv-cache-memory-bytes: 256M
    runner: pooling
    convert: embed
    max-num-batched-tokens: 256  # so that the input needs two chunks
    max-num-seqs: 8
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
  api: embeddings
ladder:
  prompt_tokens: [128, max]
timeouts: {stall: 10s}
expect:
  conclusion: boundary
  passes_at: 511
  fails_at: 512
  failure: {symptom: hang}
