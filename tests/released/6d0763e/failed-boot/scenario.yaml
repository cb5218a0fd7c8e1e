name: failed-boot
server:
  command:
  - standin
  model: tiny/model
  speculative:
    method: dflash
    model: tiny/draft
    num_speculative_tokens: 15
  env:
    STANDIN_FAULTS: "[{\"when\": \"k == 3\", \"do\": \"die at boot\", \"log\": \"refusal\"}, {\"when\": \"k >= 4\", \"do\": \"die at boot\", \"log\": \"type\"}]"
    VLLM_TARGET_DEVICE: cpu
request:
  max_tokens: 64
  temperature: 0.0
  ignore_eos: true
workload:
  requests: 1
  concurrency: 1
ladder:
  num_speculative_tokens:
  - 2
  - 4
repeats: 2
timeouts:
  boot: 1200.0
  stall: 120.0
  linger: 8
