# vLLM refuses to start when the speculative max_model_len exceeds the draft's or the target's limit.
# The report names no models, so these are two public ones; the draft has 32768 positions, as reported.
# crashladder has not run this file on a GPU. cpu-speculative-length-refusal shows the same on the CPU.
name: speculative-length-refusal
description: A speculative length larger than the draft's is refused at boot, on one GPU
tags: [gpu]
known: true  # vLLM refuses on purpose
needs: {gpus: 1}
server:
  image: vllm/vllm-openai:v0.29.0
  container: {gpus: all, ipc: host}
  model: Qwen/Qwen2.5-3B-Instruct
  max_model_len: 65536
  speculative:
    method: draft_model
    model: Qwen/Qwen2.5-0.5B-Instruct
    num_speculative_tokens: 3
  args:
    hf-overrides: {max_position_embeddings: 65536}  # reaches the target only
ladder:
  server.speculative.max_model_len: [16384, 65536]
look_for: {kind: config-error, message: max_model_len}
