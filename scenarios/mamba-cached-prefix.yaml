# crashladder has not run this on its hardware, which is one RTX 3090.
# The version, runner and block size are the reporter's. The report names a 4-bit Qwen3.8-27B; this
# checkpoint is ours. The second request over a cached prefix of about 100k tokens died.
# The reporter also set --mamba-cache-mode align. That is this model's default, and vLLM 0.35 has no such flag.
name: mamba-cached-prefix
description: A cache hit on a long prefix dies with an explicit block size, by length
issue: https://github.com/vllm-project/vllm/issues/53142
tags: [gpu]
known: true
needs: {gpus: 1}
server:
  image: vllm/vllm-openai:v0.27.1
  container: {ipc: host}
  model: cyankiwi/Qwen3.8-27B-AWQ-INT4
  max_model_len: 128K
  prefix_caching: true
  args: {block-size: 128}
  env: {VLLM_USE_V2_MODEL_RUNNER: "1"}
request: {repeat_prompt: true}
workload: {requests: 2}
ladder:
  prompt_tokens: [8k, 32k, 101k]
look_for: {kind: illegal-memory-access}
