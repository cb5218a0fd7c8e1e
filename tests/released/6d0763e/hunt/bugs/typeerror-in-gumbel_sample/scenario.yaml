name: hunted-typeerror-in-gumbel_sample
server:
  command:
  - standin
  model: tiny/model
  max_model_len: 64
  env:
    STANDIN_FAULTS: "[{\"when\": \"'top_k' in body\", \"log\": \"type\"}]"
    VLLM_TARGET_DEVICE: cpu
request:
  max_tokens: 4
  temperature: 0.0
  ignore_eos: true
  prompt_tokens: 32
  extra_body:
    top_k: 5
workload:
  requests: 1
  concurrency: 1
ladder:
  prompt_tokens:
  - 1
  - 32
repeats: 2
look_for:
  exception: TypeError
  function: gumbel_sample
timeouts:
  boot: 1200.0
  stall: 120.0
  linger: 0
