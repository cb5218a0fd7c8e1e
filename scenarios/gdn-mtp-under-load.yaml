# crashladder has not run this on its hardware, which is two GPUs under WSL2.
# The model, TP, backend and k are the reporter's. The lengths and the image are ours: the report used a nightly
# between v0.17.1 and v0.18.0. It died with about 500 requests waiting and the KV cache over 63% full.
name: gdn-mtp-under-load
description: MTP on a GDN hybrid dies under a long queue, by concurrency
issue: https://github.com/vllm-project/vllm/issues/37035
tags: [gpu, load]
known: true
needs: {gpus: 2}
server:
  image: vllm/vllm-openai:v0.17.1
  container: {ipc: host}
  model: cyankiwi/Qwen3.5-27B-AWQ-BF16-INT4
  tensor_parallel_size: 2
  speculative: {method: qwen3_next_mtp, num_speculative_tokens: 5}
  args: {attention-backend: FLASHINFER}
request: {api: chat, text: natural, prompt_tokens: 4k, max_tokens: 512, temperature: null}
workload: {duration: 7m}
ladder:
  concurrency: [16, 128, 600]
look_for: {kind: illegal-memory-access}
timeouts: {stall: 15m}  # on sm_90 this version builds FlashInfer's GDN kernel in its first request
