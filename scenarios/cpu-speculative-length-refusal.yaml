# Run it with `crashladder demo cpu-speculative-length-refusal`, which sets up vLLM and the tiny models.
name: cpu-speculative-length-refusal
description: A speculative length larger than the target's is refused at boot, on the CPU
tags: [cpu]
known: true  # vLLM refuses on purpose
needs: {architecture: x86_64}
server:
  vllm: 0.29.0
  model: ${CRASHLADDER_CACHE}/cpu/models/target
  max_model_len: 256
  speculative:
    method: draft_model
    model: ${CRASHLADDER_CACHE}/cpu/models/draft-512
    num_speculative_tokens: 3
  args:
    enforce-eager: true
    kv-cache-memory-bytes: 256M
  env:
    VLLM_TARGET_DEVICE: cpu
    VLLM_HOST_IP: 127.0.0.1
    GLOO_SOCKET_IFNAME: lo
    VLLM_CPU_OMP_THREADS_BIND: nobind
    OMP_NUM_THREADS: "1"
    VLLM_ENABLE_V1_MULTIPROCESSING: "0"
    HF_HUB_OFFLINE: "1"
request:
  prompt_tokens: 32
  max_tokens: 4
ladder:
  server.speculative.max_model_len: [128, 512]
look_for: {kind: config-error, message: cannot be larger than}
