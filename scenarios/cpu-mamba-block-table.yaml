# On a GPU this is an illegal memory access. Here the reply is HTTP 200, and only the sanitizer sees it.
name: cpu-mamba-block-table
description: A cache hit of a GDN hybrid with a sliding-window draft reads past the block table, by prompt length
issue: https://github.com/vllm-project/vllm/issues/55600
tags: [gpu-paths]
known: {kind: out-of-bounds, kernel: precopy_mamba_align_fused_kernel}
needs: {architecture: x86_64}
server:
  vllm: 0.29.0
  gpu_paths: true
  sanitize: true
  model: ${CRASHLADDER_CACHE}/cpu/models/qwen3-next  # one GDN layer, and one of full attention
  max_model_len: 640
  prefix_caching: true
  speculative:
    method: dflash
    model: ${CRASHLADDER_CACHE}/cpu/models/qwen3-next-dflash  # its window is 64 tokens
    num_speculative_tokens: 3
  args:
    load-format: dummy
    block-size: 32
    mamba-cache-mode: align
    kv-cache-memory-bytes: 64M
    max-num-seqs: 1
    max-num-batched-tokens: 256
  env:
    VLLM_HOST_IP: 127.0.0.1
    GLOO_SOCKET_IFNAME: lo
    VLLM_CPU_OMP_THREADS_BIND: nobind
    OMP_NUM_THREADS: "1"
    HF_HUB_OFFLINE: "1"
request: {max_tokens: 2, repeat_prompt: true}
workload: {requests: 2}
ladder:
  # Whether a prompt's state is cached depends on its last block. So 481 to 511 fail too, and 512 passes.
  prompt_tokens: [512, 620]
