# The likely mechanism of the GDN gather assert, with a GPU's paths imitated: see docs/two-bugs.md.
# `crashladder demo gdn-gather` installs vLLM 0.20.0 (6 GB) and generates the tiny models, then runs this file.
name: cpu-gdn-gather
description: A first request of k + 1 tokens is taken for a decode step, on the CPU, by prompt length
issue: https://github.com/vllm-project/vllm/issues/42084
tags: [gpu-paths]
known:
  - {exception: IndexError, function: embedding}
  - {symptom: sanitizer}
needs: {architecture: x86_64}
server:
  vllm: 0.20.0
  gpu_paths: true
  model: ${CRASHLADDER_CACHE}/cpu/models/qwen3.5  # one GDN layer, and one of full attention
  max_model_len: 1024
  prefix_caching: true
  speculative:
    method: dflash
    model: ${CRASHLADDER_CACHE}/cpu/models/qwen3.5-dflash
    num_speculative_tokens: 15
  args:
    load-format: dummy
    language-model-only: true
    reasoning-parser: qwen3
    block-size: 256  # as in the report, a short request stays in its first block
    kv-cache-memory-bytes: 64M
    max-num-seqs: 2
    max-num-batched-tokens: 512
  env:
    VLLM_HOST_IP: 127.0.0.1
    GLOO_SOCKET_IFNAME: lo
    VLLM_CPU_OMP_THREADS_BIND: nobind
    OMP_NUM_THREADS: "1"
    HF_HUB_OFFLINE: "1"
request:
  max_tokens: 6
  temperature: 1  # at 0, NaN gives token 0 and no crash
ladder:
  prompt_tokens: [8, 16, 64]
