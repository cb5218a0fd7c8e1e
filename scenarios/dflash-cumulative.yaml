# crashladder has not run this on its hardware, which is one CMP 170HX (sm_80).
# The flags, draft and requests are the reporter's, who ran a patched v0.27.1 and another 4-bit copy of the target.
# The image is ours: v0.28.0 is the first release that can load a DFlash2 draft without patches.
# A round of 12 requests passed and the second died; greedy sampling never did.
name: dflash-cumulative
description: DFlash dies after about 11k sampled decode steps, by request count
issue: https://github.com/vllm-project/vllm/issues/55279
tags: [gpu, load]
known: true
needs: {gpus: 1, gpu_memory: 64g}
server:
  image: vllm/vllm-openai:v0.28.0
  container: {ipc: host}
  model: cyankiwi/Qwen3.8-27B-AWQ-INT4
  max_model_len: 256K
  speculative: {method: dflash, model: syvai/Qwen3.8-27B-DFlash2-W4A16, num_speculative_tokens: 7}
  args: {attention-backend: FLASH_ATTN, kv-cache-dtype: bfloat16, max-num-seqs: 1}
request: {api: chat, prompt_tokens: 8K, max_tokens: 512}
workload: {concurrency: 4}
ladder:
  requests: [12, 36]
matrix:
  temperature: [1, 0]
look_for: {kind: illegal-memory-access}
