# The launch is the reporter's. crashladder has not run it on a DGX Spark.
# The report mounted local copies of the two models; here they come from the Hub.
# The draft is gated: accept its terms, then `hf auth login`. Its weights were once replaced under the
# same name, so add a `revision` to it to pin them.
name: spark-gdn-gather
description: The GDN gather assert on DGX Spark, by k, with a first request of k + 1 tokens and with the reporter's
issue: https://github.com/vllm-project/vllm/issues/42084
tags: [gpu, spark]
known: true
needs: {gpus: 1, architecture: [aarch64, sm_121]}
server:
  # The tag qwen36-v3, a patched vLLM 0.20.1.dev0.
  image: ghcr.io/aeon-7/vllm-aeon-ultimate-dflash@sha256:6506ebcb79b1bd0d48f8afca127984791f32345333be1be0fef334eaa5a9e23a
  container:
    gpus: all  # the report left this to the engine's default runtime
    restart: unless-stopped
    network_mode: host
    ipc: host
    ulimits: {memlock: -1}
  model: AEON-7/Qwen3.6-27B-AEON-Ultimate-Uncensored-Multimodal-NVFP4-MTP-XS
  tensor_parallel_size: 1
  max_model_len: 200000
  prefix_caching: true
  speculative:
    method: dflash
    model: z-lab/Qwen3.6-27B-DFlash
    num_speculative_tokens: 15
  args:
    served-model-name: aeon-ultimate
    quantization: modelopt
    attention-backend: flash_attn
    max-num-seqs: 16
    max-num-batched-tokens: 32768
    gpu-memory-utilization: 0.85
    enable-chunked-prefill: true
    load-format: safetensors
    trust-remote-code: true
    enable-auto-tool-choice: true
    tool-call-parser: qwen3_coder
    reasoning-parser: qwen3
    limit-mm-per-prompt: {image: 4, video: 2}
    mm-encoder-tp-mode: data
    mm-processor-cache-type: shm
  env:
    VLLM_ALLOW_LONG_MAX_MODEL_LEN: "1"
    TORCH_CUDA_ARCH_LIST: 12.1a
    PYTORCH_CUDA_ALLOC_CONF: expandable_segments:True
    TORCH_MATMUL_PRECISION: high
    NVIDIA_FORWARD_COMPAT: "1"
    NVIDIA_DISABLE_REQUIRE: "1"
    ENABLE_NVFP4_SM100: "0"
    VLLM_USE_FLASHINFER_MOE_FP4: "0"
    VLLM_TEST_FORCE_FP8_MARLIN: "0"
    VLLM_USE_FLASHINFER_SAMPLER: "1"
    VLLM_NVFP4_GEMM_BACKEND: flashinfer-cutlass
request:
  max_tokens: 256  # the reported crash came about 33 tokens in
  temperature: null  # the server's default sampling
ladder:
  # Reported: 5 is stable and 15 dies. If the cause is that of docs/two-bugs.md, 5 dies too, of a prompt of 6.
  num_speculative_tokens: [5, 15]
matrix:
  variant:
    k-plus-1: {prompt_tokens: k+1}
    reported: {messages: [{role: user, content: Hello}]}
  prefix_caching: [true, false]
look_for: {kind: device-side-assert}
timeouts: {boot: 30m}  # the reporter's first boot took about 10 minutes
