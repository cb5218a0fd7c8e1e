"""A hunt's generator and its triggers, without a server."""

from itertools import combinations, islice

import pytest

from harness.commands.hunt import generator, triggers
from harness.commands.hunt.edges import Limits
from harness.commands.hunt.space import Space
from harness.records.hunt import Span, Trigger
from harness.scenario.schema import Point

LIMITS = Limits(2048, k=3, block=128, draft=1024, budget=512, largest_graph=64, pool=8192, most_running=16)


def space(limits=LIMITS, *, generates=True, checks=(), **request):
    point = Point(server={"model": "any"}, request=request, checks=dict(checks))
    return Space(limits, point, request, generates=generates)


def cover(within, seed=1, known=None):
    known, probes = known or generator.Known(), []
    for probe in generator.covering(within, seed, known):
        known.note_served(probe.features)
        probes.append(probe.parts)
    return probes


@pytest.fixture(scope="module")
def whole():
    return space(), cover(space())


def fields(part):
    return set(part.get("extra_body", ()))


def test_every_limit_is_met_from_both_sides_and_every_pair_of_options_is_sent(whole):
    within, probes = whole
    parts = [part for probe in probes for part in probe]
    edges = {limit + offset for limit in (4, 8, 128, 256, 512, 1024, 1536) for offset in (-1, 0, 1)} | {1, 2047}
    names = ["top_k", "seed", "n", "presence_penalty", "stop", "logprobs", "prompt_logprobs", "response_format"]
    for name in names:
        assert edges <= {part["prompt_tokens"] for part in parts if name in fields(part)}
    for one, other in combinations(names, 2):
        assert any({one, other} <= fields(part) for part in parts)
        assert any(
            {one in fields(a), other in fields(b), a is not b} == {True} for each in probes for a in each for b in each
        )
    assert {2, 3, 5, 7, 9, 16, 17} <= {part.get("concurrency") for part in parts}
    assert all(any(key in part for part in parts) for key in ("hang_up_after", "shared_prefix", "repeat_prompt"))
    assert any(part["prompt_tokens"] < 1024 < part["prompt_tokens"] + part["max_tokens"] - 4 for part in parts)
    assert any(part.get("concurrency", 1) * (part["prompt_tokens"] + part["max_tokens"]) > 8192 for part in parts)
    assert len(probes) < len(within.goals) / 4, "many goals share a probe"


def test_every_request_is_valid_and_the_cheap_ones_come_first(whole):
    within, probes = whole
    at_random = [probe.parts for probe in islice(generator.at_random(within, "1", generator.Known()), 200)]
    for parts in [*probes, *at_random]:
        within.point(parts)
        assert all(part["prompt_tokens"] + part["max_tokens"] <= 2048 for part in parts)
        assert all(part["max_tokens"] >= part.get("extra_body", {}).get("min_tokens", 0) for part in parts)
    first = [
        next(n for n, (part, *_) in enumerate(probes) if part["prompt_tokens"] == each) for each in (127, 513, 2047)
    ]
    assert first == sorted(first)


def test_the_seed_decides_the_traffic():
    small = space(Limits(64, most_running=2), temperature=0, api="completions")
    assert cover(small, 1) == cover(small, 1) != cover(small, 2)


@pytest.mark.parametrize(
    ("settings", "holds"),
    [
        ({"max_tokens": 2}, lambda part: part["max_tokens"] == 2),
        ({"prompt": "Hi"}, lambda part: part["prompt"] == "Hi" and "prompt_tokens" not in part),
        ({"messages": [{"role": "user", "content": "Hi"}]}, lambda part: part["api"] == "chat"),
        ({"api": "chat"}, lambda part: part["api"] == "chat" and part["prompt_tokens"] > 64),
        ({"extra_body": {"top_k": 9}}, lambda part: part["extra_body"]["top_k"] == 9),
        ({"checks": {"needle": True}}, lambda part: part["max_tokens"] >= 24 and not part.get("temperature")),
        ({"generates": False}, lambda part: part["api"] == "embeddings" and "max_tokens" not in part),
    ],
)
def test_the_scenario_constrains_every_request(settings, holds):
    within = space(Limits(300, block=128, most_running=2), **settings)
    probes = cover(within) + [probe.parts for probe in islice(generator.at_random(within, "1", generator.Known()), 20)]
    assert (len(probes) > 25, all(holds(part) for parts in probes for part in parts)) == (True, True)
    assert all(within.point(parts) for parts in probes)


def test_a_trigger_is_kept_out_and_nothing_else_is():
    trigger = Trigger(options=[["temperature", "top_k"]], sizes={"max_tokens": Span(low=2)})
    probes = cover(space(Limits(64, most_running=2)), known=generator.Known(triggers=[trigger]))
    assert {part["max_tokens"] for parts in probes for part in parts if "top_k" in fields(part)} == {1}
    assert any("top_p" in fields(part) and part["max_tokens"] > 1 for parts in probes for part in parts)


def test_a_trigger_of_two_requests_needs_both():
    trigger, a, b = Trigger(options=[["seed"], ["stop"]]), {"extra_body": {"seed": 1}}, {"extra_body": {"stop": "x"}}
    both = {"extra_body": {"seed": 1, "stop": "x"}}
    assert [triggers.matches(trigger, parts) for parts in ([a], [both], [b, a], [a, a])] == [False, False, True, False]


@pytest.mark.parametrize(
    ("hits", "kept_out", "sent"),
    [([1030], [1024, 1030, 1036], [1023, 1100]), ([2048], [2048], [1500, 3072]), ([2048, 3072], [4096], [1500, 4097])],
)
def test_a_trigger_grows_no_more_than_its_repeats_show(hits, kept_out, sent):
    trigger = Trigger(options=[[]], sizes={"prompt_tokens": Span(low=1024, high=1024)})
    for length in hits:
        trigger = triggers.widened(trigger, [{"prompt_tokens": length}])
    assert [each for each in kept_out + sent if triggers.matches(trigger, [{"prompt_tokens": each}])] == kept_out


def test_the_pairs_of_a_request_that_gets_an_error_come_last(monkeypatch):
    known = generator.Known()
    monkeypatch.setattr(known, "gets_an_error", lambda parts: any("logprobs" in fields(part) for part in parts or ()))
    has_it = [any("logprobs" in fields(part) for part in probe) for probe in cover(space(), known=known)]
    assert has_it == sorted(has_it) != [False] * len(has_it)


@pytest.mark.parametrize(
    ("lengths", "more", "ends"),
    [
        ({"min": 100, "max": 120}, {}, (100, 120)),
        ({"min": 10, "max": 1900}, {}, (10, 1900)),
        ({"min": 700, "max": "max-100"}, {"max_tokens": 48}, (700, 1900)),
        ({"min": 100, "max": 120}, {"generates": False}, (100, 120)),
    ],
)
def test_both_ends_of_a_range_of_lengths_are_covered(lengths, more, ends):
    sent = {part["prompt_tokens"] for parts in cover(space(prompt_tokens=lengths, **more)) for part in parts}
    assert (min(sent), max(sent)) == ends
