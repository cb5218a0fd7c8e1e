# crashladder has not run this on a GPU. It is no reported bug: the launch is our own choice.
# It has no tag `gpu`, so that `make nightly` runs it only with HUNT=1.
name: hunt-ngram
description: Hunts for an hour on a small model, with and without ngram speculation
tags: [hunt]
needs: {gpus: 1}
server:
  image: vllm/vllm-openai:v0.29.0
  container: {ipc: host}
  model: Qwen/Qwen2.5-0.5B-Instruct
  max_model_len: 8K
  speculative: {method: ngram, num_speculative_tokens: 3, prompt_lookup_max: 4}
  args:
    max-num-batched-tokens: 2048  # below max_model_len, so that long prompts are split
matrix:
  num_speculative_tokens: [0, 3]
hunt: {max_time: 1h}
