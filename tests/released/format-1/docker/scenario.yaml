name: docker
server:
  image: planted
  container:
    ipc: host
    restart: on-failure
    init: true
  command:
  - vllm
  - serve
  model: tiny/model
  env:
    STANDIN_FAULTS: "[{\"when\": \"prompt >= 113\"}]"
    MY_TOKEN: "${MY_TOKEN}"
request:
  max_tokens: 64
  temperature: 0.0
  ignore_eos: true
workload:
  requests: 1
  concurrency: 1
ladder:
  prompt_tokens:
  - 112
  - 113
repeats: 2
timeouts:
  boot: 1200.0
  stall: 120.0
