# Run it with `crashladder demo prefix-lm-budget-hang`, which sets up vLLM and the tiny models.
# vLLM turns chunked prefill off for this model, but still accepts prompts that do not fit in one step.
name: cpu-prefix-lm-budget-hang
description: A prefix-LM server hangs on a prompt that exceeds max-num-batched-tokens
issue: https://github.com/vllm-project/vllm/pull/55130
tags: [cpu-bug]
needs: {architecture: x86_64}
server:
  vllm: 0.29.0
  model: ${CRASHLADDER_CACHE}/cpu/models/prefix-lm
  max_model_len: 4096
  args:
    enforce-eager: true
    kv-cache-memory-bytes: 256M
    load-format: dummy
    max-num-batched-tokens: 2048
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
  max_tokens: 2
ladder:
  prompt_tokens: [1k, 3k]
timeouts: {stall: 10s}
expect:
  conclusion: boundary
  passes_at: 2048
  fails_at: 2049
  failure: {symptom: hang}
