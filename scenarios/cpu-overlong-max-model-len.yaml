# Run it with `crashladder demo overlong-max-model-len`, which sets up vLLM and the tiny models.
# The variable lets the server accept 2048 tokens, but the rotary table keeps the model's 512 rows.
name: cpu-overlong-max-model-len
description: A max_model_len above the model's own limit lets a long request kill the engine
issue: https://github.com/vllm-project/vllm/issues/17924
tags: [cpu-bug]
needs: {architecture: x86_64}
server:
  vllm: 0.29.0
  model: ${CRASHLADDER_CACHE}/cpu/models/draft-512  # as the target
  max_model_len: 2048
  args:
    enforce-eager: true
    kv-cache-memory-bytes: 256M
    max-num-seqs: 4
    # The native rotary embedding checks its bounds. The custom op reads past the table in silence.
    compilation-config: {custom_ops: [all, -rotary_embedding]}
  env:
    VLLM_TARGET_DEVICE: cpu
    VLLM_HOST_IP: 127.0.0.1
    GLOO_SOCKET_IFNAME: lo
    VLLM_CPU_OMP_THREADS_BIND: nobind
    OMP_NUM_THREADS: "1"
    VLLM_ENABLE_V1_MULTIPROCESSING: "0"
    HF_HUB_OFFLINE: "1"
    TORCHDYNAMO_DISABLE: "1"  # saves 40 s of compiling in the first request
    VLLM_ALLOW_LONG_MAX_MODEL_LEN: "1"
request:
  max_tokens: 4
ladder:
  prompt_tokens: [256, 1024]
expect:
  conclusion: boundary
  passes_at: 509
  fails_at: 510
  failure: {exception: IndexError}
