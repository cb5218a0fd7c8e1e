# Run it with `crashladder demo sanitize-hunt`, which sets up vLLM and the tiny models. It needs no GPU.
# A bad access usually needs a particular launch, so this varies the launch. Nothing here says what breaks.
name: cpu-sanitize-hunt
description: Hunts under the sanitizer on many launches, for a nightly run
tags: [cpu-nightly-hunt]
needs: {architecture: x86_64}
server:
  vllm: 0.32.0
  sanitize: true
  model: ${CRASHLADDER_CACHE}/cpu/models/target
  max_model_len: 640
  args:
    enforce-eager: true
    kv-cache-memory-bytes: 256M
    block-size: 32
    max-num-seqs: 4
    max-num-batched-tokens: 256  # below max_model_len, so that long prompts are split
  env:
    # The V2 model runner, with its Triton kernels interpreted, and so checked.
    VLLM_USE_V2_MODEL_RUNNER: "1"
    TRITON_INTERPRET: "1"
    CUDA_VISIBLE_DEVICES: ""
    VLLM_TARGET_DEVICE: cpu
    VLLM_HOST_IP: 127.0.0.1
    GLOO_SOCKET_IFNAME: lo
    VLLM_CPU_OMP_THREADS_BIND: nobind
    OMP_NUM_THREADS: "1"
    VLLM_ENABLE_V1_MULTIPROCESSING: "0"
    HF_HUB_OFFLINE: "1"
    TORCHDYNAMO_DISABLE: "1"  # saves 40 s of compiling in the first request
    ONEDNN_MAX_CPU_ISA: AVX2  # with AVX-512, some models do not load their dummy weights
matrix:
  variant:
    plain: {}
    no-prefix-caching: {prefix_caching: false, args.block-size: 128, args.max-num-seqs: 1}
    small-cache: {args.num-gpu-blocks-override: 24}  # requests are preempted
    tp2: {tensor_parallel_size: 2}
    pp2: {pipeline_parallel_size: 2}
    dp2: {data_parallel_size: 2}
    pooling: {args.runner: pooling}
    learned-positions:
      args.load-format: dummy
      target_config: {architectures: [GPT2LMHeadModel], model_type: gpt2, n_embd: 128, n_head: 2, n_layer: 2, n_positions: 640}
    sliding-window:
      args.load-format: dummy
      target_config: {architectures: [Gemma2ForCausalLM], model_type: gemma2, sliding_window: 64, hidden_activation: gelu_pytorch_tanh, hidden_act: gelu_pytorch_tanh}
    experts:
      args.load-format: dummy
      target_config: {architectures: [Qwen3MoeForCausalLM], model_type: qwen3_moe, num_experts: 2, num_experts_per_tok: 1, moe_intermediate_size: 128}
    dflash: &dflash
      speculative: {method: dflash, model: "${CRASHLADDER_CACHE}/cpu/models/dflash-512", num_speculative_tokens: 3}
      draft_config: {max_position_embeddings: 8192}
    dflash-short-draft: {<<: *dflash, draft_config: {}}
    dflash-long-block:
      <<: *dflash
      speculative: {method: dflash, model: "${CRASHLADDER_CACHE}/cpu/models/dflash-512", num_speculative_tokens: 15}
    dflash-sampled:
      <<: *dflash
      speculative:
        method: dflash
        model: ${CRASHLADDER_CACHE}/cpu/models/dflash-512
        num_speculative_tokens: 3
        draft_sample_method: probabilistic
        rejection_sample_method: block
    dflash-v1-runner: {<<: *dflash, env.VLLM_USE_V2_MODEL_RUNNER: "0"}
    eagle: &eagle
      args.load-format: dummy
      speculative: {method: eagle, model: "${CRASHLADDER_CACHE}/cpu/models/draft-512", num_speculative_tokens: 3}
      draft_config: {architectures: [LlamaForCausalLM], model_type: llama, max_position_embeddings: 8192}
    eagle-short-draft: {<<: *eagle, draft_config: {architectures: [LlamaForCausalLM], model_type: llama}}
    eagle-sampled:
      <<: *eagle
      speculative:
        method: eagle
        model: ${CRASHLADDER_CACHE}/cpu/models/draft-512
        num_speculative_tokens: 3
        draft_sample_method: probabilistic
        rejection_sample_method: block
    eagle-dynamic-k:
      <<: *eagle
      speculative:
        method: eagle
        model: ${CRASHLADDER_CACHE}/cpu/models/draft-512
        num_speculative_tokens: 3
        num_speculative_tokens_per_batch_size: [[1, 1, 3], [2, 4, 1]]
    eagle-v1-runner: {<<: *eagle, env.VLLM_USE_V2_MODEL_RUNNER: "0"}
    eagle3:
      <<: *eagle
      target_config: {num_hidden_layers: 8}  # it reads three of them
      speculative: {method: eagle3, model: "${CRASHLADDER_CACHE}/cpu/models/draft-512", num_speculative_tokens: 3}
    mtp: &mtp
      args.load-format: dummy
      target_config: {architectures: [MiMoForCausalLM], model_type: qwen2, num_nextn_predict_layers: 1}
      speculative: {method: mtp, num_speculative_tokens: 2}
    mtp-at-the-models-limit:
      <<: *mtp
      target_config: {architectures: [MiMoForCausalLM], model_type: qwen2, num_nextn_predict_layers: 1, max_position_embeddings: 640}
    draft-model: &draft-model
      speculative: {method: draft_model, model: "${CRASHLADDER_CACHE}/cpu/models/target", num_speculative_tokens: 3}
    draft-model-v1-runner: {<<: *draft-model, env.VLLM_USE_V2_MODEL_RUNNER: "0"}
    ngram: &ngram
      speculative: {method: ngram, num_speculative_tokens: 4, prompt_lookup_min: 1, prompt_lookup_max: 3}
    ngram-v1-runner: {<<: *ngram, env.VLLM_USE_V2_MODEL_RUNNER: "0"}
    v1-runner: {env.VLLM_USE_V2_MODEL_RUNNER: "0"}
hunt: {max_time: 4h}
