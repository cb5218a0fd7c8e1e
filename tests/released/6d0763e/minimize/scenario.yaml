name: minimize
server:
  command:
  - standin
  model: tiny/model
  speculative:
    method: dflash
    model: tiny/draft
    num_speculative_tokens: 15
  args:
    needed: 1
    idle: 2
  env:
    STANDIN_FAULTS: "[{\"when\": \"'needed' in flags\"}]"
    VLLM_TARGET_DEVICE: cpu
request:
  max_tokens: 64
  temperature: 0.0
  ignore_eos: true
workload:
  requests: 1
  concurrency: 1
repeats: 2
timeouts:
  boot: 1200.0
  stall: 120.0
  linger: 8
