"""The server's sizes as hints, and as the limit that a boundary matches."""

import pytest

import harness
from harness.commands.run.plan import plan
from harness.models.matches import all_sums, match
from harness.runner.options import Job, Options
from harness.scenario import axes

GPU = {
    "max_model_len": 32_768,
    "max_num_batched_tokens": 8192,
    "max_cudagraph_capture_size": 512,
    "block_size": 16,
    "kv_cache_tokens": 160_016,
}
SMALL_POOL = {"max_model_len": 1024, "block_size": 128, "kv_cache_tokens": 1024}


def speculative(method, k, **more):
    return {"speculative": {"method": method, "model": "tiny/draft", "num_speculative_tokens": k, **more}}


@pytest.fixture
def job(rig):
    return lambda **blocks: Job(harness.load_scenario(rig.write(**blocks)), Options())


def test_a_length_has_one_hint_for_each_size_in_ascending_order(job):
    planned = plan(job(ladder={"prompt_tokens": [1, "max"]}, request={"max_tokens": 4}), 0, GPU)
    assert planned.problem.limits == (14, 513, 8193)
    assert list(planned.arithmetic.values()) == [
        "14 prompt + 3 generated before the last > one KV block of 16 tokens",
        "513 prompt > the largest CUDA graph's 512 tokens",
        "8193 prompt > the token budget of 8192 (max-num-batched-tokens)",
    ]


def test_concurrency_is_planned_again_with_the_live_servers_sizes(job):
    loaded = job(ladder={"concurrency": [1, 4096]}, server=speculative("eagle3", 3), request={"prompt_tokens": 731})
    before, after = plan(loaded, 0), plan(loaded, 0, GPU)
    assert (before.provisional, before.problem.limits, after.provisional) == (True, (), False)
    # Each request takes 731 + 63 + 3 + 3 tokens, which is 50 of the 10,000 usable blocks.
    assert after.problem.limits == (129, 201, 2049)
    assert after.arithmetic[129] == "129 decoding + 387 speculative > the largest CUDA graph's 512 tokens"
    assert "each of 201 requests" in after.arithmetic[201]


@pytest.mark.parametrize(
    ("server", "hints"),
    [({"args": {"max-num-seqs": 512}}, ()), ({"data_parallel_size": 2}, (1025,)), ({}, (513,))],
)
def test_only_the_requests_in_one_step_of_one_engine_count(job, server, hints):
    planned = plan(job(ladder={"concurrency": [1, 2000]}, server=server), 0, {"max_cudagraph_capture_size": 512})
    assert planned.problem.limits == hints


@pytest.mark.parametrize(
    ("server", "first"),
    [
        (speculative("eagle3", 7), 2049),
        (speculative("eagle3", 7, parallel_drafting=True), 2043),
        (speculative("draft_model", 7), 2048),
        (speculative("dflash", 7), 2042),
    ],
)
def test_a_draft_takes_its_slots_from_the_token_budget(job, server, first):
    planned = plan(job(ladder={"prompt_tokens": [1000, 3000]}, server=server), 0, {"max_num_batched_tokens": 2048})
    assert planned.problem.limits == (first,)


@pytest.mark.parametrize(
    ("blocks", "resolved", "hints"),
    [
        ({"ladder": {"prompt_tokens": [512, "max"]}, "request": {"max_tokens": 4}}, SMALL_POOL, (894,)),
        ({"ladder": {"max_tokens": [1, "max"]}, "request": {"prompt_tokens": 800}}, SMALL_POOL, (98,)),
        ({"ladder": {"prompt_tokens": [512, "max"]}, "request": {"api": "embeddings"}}, SMALL_POOL, (897,)),
        # Eight blocks are logged as 900 tokens when max_model_len is 900.
        ({"ladder": {"max_tokens": [50, "max"]}}, SMALL_POOL | {"max_model_len": 900, "kv_cache_tokens": 900}, (798,)),
        ({"ladder": {"prompt_tokens": [512, "max"]}}, SMALL_POOL | {"kv_cache_tokens": 1152}, ()),
        ({"ladder": {"concurrency": [1, 16]}, "request": {"repeat_prompt": True}}, SMALL_POOL, ()),
    ],
)
def test_the_pool_is_one_block_smaller_than_it_says(job, blocks, resolved, hints):
    assert plan(job(**blocks), 0, resolved).problem.limits == hints


@pytest.mark.parametrize(
    ("args", "resolved", "hints"),
    [
        ({"max-num-batched-tokens": 2048}, {}, (2049,)),
        ({"max-num-batched-tokens": 2048}, {"max_num_batched_tokens": 1500}, (1501,)),
        ({"block-size": 128, "num-gpu-blocks-override": 8}, {}, (897,)),
        ({"compilation-config": {"cudagraph_capture_sizes": [8, 300]}}, {}, (301,)),
        ({"max-cudagraph-capture-size": 300, "enforce-eager": True}, {}, ()),
    ],
)
def test_flags_give_the_sizes_that_the_server_does_not_report(job, args, resolved, hints):
    loaded = job(ladder={"prompt_tokens": [200, 3000]}, request={"max_tokens": 1}, server={"args": args})
    assert plan(loaded, 0, resolved).problem.limits == hints


def test_sizes_are_no_hints_where_each_try_costs_a_boot(job):
    server = speculative("dflash", 1) | {"args": {"max-num-batched-tokens": 105}}
    assert plan(job(ladder={"num_speculative_tokens": [1, 15]}, server=server), 0).problem.limits == ()


@pytest.mark.parametrize(
    ("fails_at", "resolved", "named"),
    [
        (4097, GPU, None),
        (257, GPU, None),
        (17, GPU, "17 prompt > one KV block of 16 tokens"),
        (32_764, GPU, "32764 prompt + 4 generated > 32767 tokens, which is one less than max_model_len"),
        (1585, {"block_size": 528}, "1585 prompt > the 1584 tokens of 3 KV blocks of 528"),
        (
            1582,
            {"block_size": 528},
            "1582 prompt + 3 generated before the last > the 1584 tokens of 3 KV blocks of 528",
        ),
        (1586, {"block_size": 528}, None),
    ],
)
def test_a_boundary_matches_only_a_limit_that_chance_would_rarely_hit(job, fails_at, resolved, named):
    loaded = job(request={"max_tokens": 4})
    points = (axes.point_at(loaded.scenario, {"prompt_tokens": value}) for value in (fails_at - 1, fails_at))
    found = match(*(all_sums(loaded.configs, point, resolved) for point in points))
    assert (found and str(found)) == named
