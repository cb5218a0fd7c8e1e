name: healthy
server:
  command:
  - standin
  model: tiny/model
  env:
    STANDIN_FAULTS: "[]"
    VLLM_TARGET_DEVICE: cpu
request:
  max_tokens: 64
  temperature: 0.0
  ignore_eos: true
workload:
  requests: 1
  concurrency: 1
ladder:
  prompt_tokens:
  - 111
  - 114
repeats: 2
timeouts:
  boot: 1200.0
  stall: 120.0
  linger: 8
