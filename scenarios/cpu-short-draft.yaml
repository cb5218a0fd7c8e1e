# `crashladder demo` installs the CPU build of vLLM and generates the tiny models, then runs this file.
name: cpu-short-draft
description: The draft's context is shorter than the target's, on the CPU, by prompt length
issue: https://github.com/vllm-project/vllm/issues/57941
tags: [cpu]
known: {exception: IndexError, function: forward_static}  # on this release; 0.33.0 has the fix
needs: {architecture: x86_64}
server:
  vllm: 0.29.0
  model: ${CRASHLADDER_CACHE}/cpu/models/target  # 8192 positions
  speculative:
    method: dflash
    model: ${CRASHLADDER_CACHE}/cpu/models/dflash-512  # 512 positions
    num_speculative_tokens: 15
  args:
    enforce-eager: true
    kv-cache-memory-bytes: 256M
    max-num-seqs: 2
    max-num-batched-tokens: 1024
    # The native rotary embedding checks its bounds. The custom op reads past the table in silence.
    compilation-config: {custom_ops: [all, -rotary_embedding]}
  env:
    # The V2 model runner, with its Triton kernels interpreted on the CPU.
    VLLM_USE_V2_MODEL_RUNNER: "1"
    TRITON_INTERPRET: "1"
    CUDA_VISIBLE_DEVICES: ""
    VLLM_TARGET_DEVICE: cpu
    VLLM_HOST_IP: 127.0.0.1
    GLOO_SOCKET_IFNAME: lo
    VLLM_CPU_OMP_THREADS_BIND: nobind
    OMP_NUM_THREADS: "1"
    VLLM_ENABLE_V1_MULTIPROCESSING: "0"
    HF_HUB_OFFLINE: "1"
request:
  max_tokens: 1  # with more, an accepted draft token can move the boundary
ladder:
  prompt_tokens: [256, 1024]
