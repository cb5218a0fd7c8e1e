name: control
server:
  command:
  - standin
  model: tiny/model
  speculative:
    method: dflash
    model: tiny/draft
    num_speculative_tokens: 15
  env:
    STANDIN_FAULTS: "[{\"when\": \"k and prompt >= 113 and 'CURED' not in env\", \"do\": \"diverge\"}]"
    VLLM_TARGET_DEVICE: cpu
request:
  max_tokens: 64
  temperature: 0.0
  ignore_eos: true
workload:
  requests: 1
  concurrency: 1
checks:
  control: true
ladder:
  prompt_tokens:
  - 111
  - 114
repeats: 2
timeouts:
  boot: 1200.0
  stall: 120.0
  linger: 8
