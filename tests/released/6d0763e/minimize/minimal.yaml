name: minimize-minimal
server:
  command:
  - standin
  model: tiny/model
  args:
    needed: 1
  env:
    STANDIN_FAULTS: "[{\"when\": \"'needed' in flags\"}]"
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
