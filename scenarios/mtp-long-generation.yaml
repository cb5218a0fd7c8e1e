# crashladder has not run this on its hardware, which is four GPUs.
# The launch is the reporter's, with the model from the Hub. The requests are ours: the crash came by chance, at
# about 26k tokens in all and over 1200 generated, once with five requests running.
name: mtp-long-generation
description: MTP dies by chance in long generations, by output length
issue: https://github.com/vllm-project/vllm/issues/40756
tags: [gpu, load]
known: true
needs: {gpus: 4}
server:
  image: vllm/vllm-openai:v0.19.1-cu130
  container: {ipc: host}
  model: Qwen/Qwen3.6-27B-FP8
  tensor_parallel_size: 4
  max_model_len: 256K
  prefix_caching: true
  speculative: {method: qwen3_5_mtp, num_speculative_tokens: 5}
  args:
    gpu-memory-utilization: 0.9
    max-num-seqs: 5
    max-num-batched-tokens: 4096
    kv-cache-dtype: fp8
    limit-mm-per-prompt: {video: 0}
    trust-remote-code: true
  env: {VLLM_USE_FLASHINFER_SAMPLER: "1", PYTORCH_ALLOC_CONF: "expandable_segments:True"}
request: {api: chat, text: natural, prompt_tokens: 25k, temperature: null}
workload: {concurrency: 5}
ladder:
  max_tokens: [512, 1500, 4000]
repeats: 10
look_for: {kind: illegal-memory-access}
