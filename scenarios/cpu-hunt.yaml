# Run it with `crashladder demo hunt`, which sets up vLLM and the tiny models.
# Nothing here says what breaks. The hunt finds the request by itself, then reduces and bisects it.
name: cpu-hunt
description: A short hunt on a server whose max_model_len is above its model's limit
tags: [cpu-hunt]
needs: {architecture: x86_64}
server:
  vllm: 0.29.0
  model: ${CRASHLADDER_CACHE}/cpu/models/draft-512
  max_model_len: 2048
  args:
    enforce-eager: true
    kv-cache-memory-bytes: 256M
    max-num-seqs: 4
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
hunt: {max_time: 270s, seed: 1}
