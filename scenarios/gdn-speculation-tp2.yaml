# crashladder has not run this on its hardware, which is 2 x RTX 6000 Ada.
# The model, limits and variables are the reporter's. The image and k are ours: the report used a build after v0.19.1.
# The first chat request died at TP 2, with MTP and with DFlash.
name: gdn-speculation-tp2
description: Speculation on a GDN hybrid dies only at TP 2
issue: https://github.com/vllm-project/vllm/issues/41190
tags: [gpu]
known: true
needs: {gpus: 2, gpu_memory: 48g}
server:
  image: vllm/vllm-openai:v0.19.1
  container: {ipc: host}
  model: QuantTrio/Qwen3.6-35B-A3B-AWQ
  max_model_len: 65536
  speculative: {method: qwen3_next_mtp, num_speculative_tokens: 2}
  args: {gpu-memory-utilization: 0.85, max-num-batched-tokens: 16384}
  env: {NCCL_P2P_DISABLE: "1", NCCL_SHM_DISABLE: "0", NCCL_IB_DISABLE: "1"}
request:
  messages: [{role: user, content: Hello}]
  max_tokens: 256
ladder:
  tensor_parallel_size: [1, 2]
matrix:
  num_speculative_tokens: [2, 0]
look_for: {kind: illegal-memory-access}
