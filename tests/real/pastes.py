"""Reports of real bugs on the CPU, as a reporter would paste them."""

VARIABLES = """VLLM_USE_V2_MODEL_RUNNER=1 TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= VLLM_TARGET_DEVICE=cpu
VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1
VLLM_ENABLE_V1_MULTIPROCESSING=0 HF_HUB_OFFLINE=1""".split()  # noqa: SIM905


def _arguments(models):
    return [
        f"serve {models}/target --port 8000 --enforce-eager",
        "--kv-cache-memory-bytes $((256 * 1024 * 1024)) --max-num-seqs 2 --max-num-batched-tokens 1K",
        """--compilation-config '{"custom_ops":["all","-rotary_embedding"]}'""",
        f"""--speculative-config '{{"method":"dflash","model":"{models}/dflash-512","num_speculative_tokens":15}}'""",
    ]


def pasted_command(cpu):
    return f"{' '.join(VARIABLES)} \\\n  {cpu}/venv/bin/vllm " + " \\\n  ".join(_arguments(f"{cpu}/models"))


def pasted_compose(cpu):
    script = " \\\n          ".join(_arguments("/models")).replace("$", "$$")
    return f"""services:
  vllm:
    image: vllm
    restart: unless-stopped
    ipc: host
    ports: ["8000:8000"]
    environment: [{", ".join(VARIABLES)}]
    volumes:
      - {cpu}/models:/models:ro
      - {cpu}/venv/lib/python3.11/site-packages:/opt/site-packages:ro
    entrypoint: [bash, -c]
    command:
      - |
        exec vllm {script}
"""


def top_k_issue(cpu, traceback):
    return f"""The server dies as soon as I use top_k.

```sh
export VLLM_TARGET_DEVICE=cpu VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_CPU_OMP_THREADS_BIND=nobind
export OMP_NUM_THREADS=1 VLLM_ENABLE_V1_MULTIPROCESSING=0 HF_HUB_OFFLINE=1 TORCHDYNAMO_DISABLE=1
vllm serve {cpu}/models/target --served-model-name tiny --max-model-len 512 --enforce-eager \\
  --kv-cache-memory-bytes 256M --max-num-seqs 16 \\
  --speculative-config '{{"method": "draft_model", "model": "{cpu}/models/draft-512", "num_speculative_tokens": 3}}'
```

```sh
curl http://localhost:8000/v1/completions -H 'Content-Type: application/json' \\
  -d '{{"model": "tiny", "prompt": "Once upon a time", "max_tokens": 16, "temperature": 0.8, "top_k": 5}}'
```

```
{traceback}
```
"""
