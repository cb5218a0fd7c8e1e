# The launch is the reporter's. crashladder has not run it on an H200.
# vLLM 0.33.0 has the fix, so the bug is not `known`: on a nightly image, a failure here is a regression.
name: h200-short-draft
description: The draft's context is shorter than the target's, on 2 x H200
issue: https://github.com/vllm-project/vllm/issues/57941
tags: [gpu, h200]
needs: {gpus: 2, gpu_memory: 141g}
server:
  image: vllm/vllm-openai:v0.29.0
  container: {gpus: all, ipc: host}
  model: RedHatAI/Muse-Glimmer-30B-FP8-block
  tensor_parallel_size: 2
  max_model_len: 393216
  prefix_caching: true
  speculative:
    method: dflash
    model: z-lab/Muse-Glimmer-30B-DFlash2  # 131072 positions
    num_speculative_tokens: 15
  args:
    hf-overrides: {text_config: {max_position_embeddings: 393216}}
ladder:
  # Reported: about 120k works and about 150k dies.
  prompt_tokens: [8k, 120k, 150k, 260k, 350k]
look_for: {kind: illegal-memory-access}
