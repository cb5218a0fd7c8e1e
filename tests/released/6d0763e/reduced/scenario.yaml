name: replay-reduced
server:
  command:
  - standin
  model: tiny/model
  max_model_len: 512
  args:
    load-format: dummy
  env:
    STANDIN_FAULTS: "[{\"when\": \"'request 4' in text\"}]"
    VLLM_TARGET_DEVICE: cpu
request:
  max_tokens: 1
  temperature: 0.0
  ignore_eos: true
  prompt: request 4
workload:
  requests: 1
  concurrency: 1
repeats: 2
timeouts:
  boot: 1200.0
  stall: 120.0
  linger: 8
