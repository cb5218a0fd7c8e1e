"""The settings that are read from vLLM's start-up log."""

from pathlib import Path

import pytest

from harness.logs.resolved import resolved_settings

ENGINE = "INFO [core.py:123] Initializing a V1 LLM engine (v0.29.0) with config: "
SIZES = "'cudagraph_capture_sizes': [1, 2, 4, 512]"


def test_a_real_log_gives_the_token_budget_and_the_pool():
    assert resolved_settings(Path(__file__).parent / "real" / "healthy.log") == {
        "prefix_caching": True,
        "max_num_batched_tokens": 2048,
        "kv_cache_tokens": 131_072,
        "model_runner": "V1",
    }


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("Chunked prefill is enabled with max_num_batched_tokens=8192.", "max_num_batched_tokens", 8192),
        (ENGINE + "{'compile_ranges_endpoints': [170, 8192]}", "max_num_batched_tokens", 8192),
        ("non-default args: {'compile_ranges_endpoints': [170]}", "max_num_batched_tokens", None),
        (ENGINE + f"'cudagraph_mode': <CUDAGraphMode.PIECEWISE: 1>, {SIZES}", "max_cudagraph_capture_size", 512),
        (ENGINE + f"'cudagraph_mode': <CUDAGraphMode.NONE: 0>, {SIZES}", "max_cudagraph_capture_size", None),
        ("Setting kv cache block size to 64 for X.\nSetting attention block size to 528 tokens", "block_size", 528),
        ("GPU KV cache size: 1,024 tokens\nGPU KV cache size: 2,048 tokens", "kv_cache_tokens", 1024),
        ("CPU KV cache size: 1,024 tokens", "kv_cache_tokens", 1024),
        (ENGINE + "\nUsing V2 Model Runner", "model_runner", "V2"),
        (ENGINE.replace("0.29.0", "0.33.0"), "model_runner", "V1"),
        (ENGINE.replace("0.29.0", "0.34.0"), "model_runner", "V2"),
        (ENGINE.replace("0.29.0", "0.35.1rc1.dev7+g1a2b3c"), "model_runner", "V2"),
        (ENGINE.replace("0.29.0", "0.33.1rc1.dev7+g1a2b3c"), "model_runner", None),
        (ENGINE.replace("0.29.0", "0.1.dev1+g1a2b3c"), "model_runner", None),
    ],
)
def test_each_size_is_read_from_its_line(tmp_path, text, name, value):
    (log := tmp_path / "server.log").write_text(text)
    assert resolved_settings(log).get(name) == value
