# crashladder has not run this on a GPU.
# Reported for any GDN hybrid under any speculation with full CUDA graphs; this checkpoint and k are ours.
# A prompt of exactly k + 1 tokens is taken for a decode step, and gives garbage with no error.
name: gdn-prompt-of-k-plus-1
description: A prompt of exactly k + 1 tokens gives garbage, against a control
issue: https://github.com/vllm-project/vllm/issues/49918
tags: [gpu, output]
known: true
needs: {gpus: 1, gpu_memory: 48g}
server:
  image: vllm/vllm-openai:v0.25.1
  container: {ipc: host}
  model: Qwen/Qwen3.6-27B-FP8
  max_model_len: 8K
  speculative: {method: mtp, num_speculative_tokens: 5}
  args:
    compilation-config: {cudagraph_mode: FULL_AND_PIECEWISE}
request: {text: natural, max_tokens: 32}
checks: {control: true}
ladder:
  prompt_tokens: [2, 12]
scan: true
look_for: {symptom: wrong-output}
