name: cpu-short-draft
issue: https://github.com/vllm-project/vllm/issues/57941
description: "The draft's context is shorter than the target's, on the CPU, by prompt length"
server:
  vllm: "0.29.0"
  command:
  - vllm
  - serve
  model: /var/cache/crashladder/cpu/models/target
  speculative:
    method: dflash
    model: /var/cache/crashladder/cpu/models/dflash-512
    num_speculative_tokens: 15
  args:
    enforce-eager: true
    kv-cache-memory-bytes: 268435456
    max-num-seqs: 2
    max-num-batched-tokens: 1024
    compilation-config:
      custom_ops:
      - all
      - "-rotary_embedding"
  env:
    VLLM_USE_V2_MODEL_RUNNER: "1"
    TRITON_INTERPRET: "1"
    CUDA_VISIBLE_DEVICES: ""
    VLLM_TARGET_DEVICE: cpu
    VLLM_HOST_IP: "127.0.0.1"
    GLOO_SOCKET_IFNAME: lo
    VLLM_CPU_OMP_THREADS_BIND: nobind
    OMP_NUM_THREADS: "1"
    VLLM_ENABLE_V1_MULTIPROCESSING: "0"
    HF_HUB_OFFLINE: "1"
request:
  max_tokens: 1
  temperature: 0.0
  ignore_eos: true
workload:
  requests: 1
  concurrency: 1
tags:
- cpu
needs:
  architecture:
  - x86_64
ladder:
  prompt_tokens:
  - 256
  - 1024
repeats: 2
known:
  exception: IndexError
  function: forward_static
timeouts:
  boot: 1200.0
  stall: 120.0
  linger: 8
