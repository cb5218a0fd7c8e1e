# The workaround of the report: the draft's position table made as long as the target's, with the same weights.
# It held for this sliding-window draft, and is not safe for every draft. crashladder has not run it on an H200.
name: h200-short-draft-workaround
description: The same with the draft's position table raised, on 2 x H200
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
    model: z-lab/Muse-Glimmer-30B-DFlash2
    num_speculative_tokens: 15
  draft_config: {max_position_embeddings: 393216}  # it is 131072
  args:
    hf-overrides: {text_config: {max_position_embeddings: 393216}}
request: {api: chat, max_tokens: 2048, ignore_eos: false}  # the model reasons before it answers
checks: {needle: true}
ladder:
  # Reported: no restart, 32 to 44% acceptance, and the needle found, at every rung.
  prompt_tokens: [8k, 120k, 150k, 260k, 350k]
expect: {conclusion: no-failure}
