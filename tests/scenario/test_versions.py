"""`vllm` as users type it, and what it takes the place of."""

from pathlib import Path

import pytest

import harness
from harness.builds.mirrors import Mirrors
from harness.runner.options import Options
from harness.scenario import axes, examples
from harness.scenario.overrides import parse_assignments

SHA = "1a2b3c4d5e" * 4


def load(text, *assignments):
    Path("s.yaml").write_text(text)
    return harness.load_scenario("s.yaml", parse_assignments(assignments))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("v0.30.0", "0.30.0"),
        ("0.10.1.1", "0.10.1.1"),
        ("0.33.0rc1", "0.33.0rc1"),
        ("Nightly", "nightly"),
        (f"nightly-{SHA}", SHA),
        (SHA.upper(), SHA),
        ("0.33.1.dev45+g1a2b3c4d5.cu130", "1a2b3c4d5"),
        ("1234567", "1234567"),
        ("0123456", "0123456"),
        ("1e234567", "1e234567"),
        ("12345e10", "12345e10"),
        ("1" * 40, "1" * 40),
    ],
)
def test_a_build_means_the_same_in_a_file_a_ladder_and_a_flag(typed, meant):
    assert load(f"server: {{model: m, vllm: {typed}}}").server.vllm == meant
    assert load(f"server: {{model: m}}\nladder: {{vllm: [{typed}]}}").ladder == {"vllm": [meant]}
    assert load("server: {model: m}", f"vllm={typed}").server.vllm == meant


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("server: {model: m, vllm: 0.30}", "such as 0.30.0"),
        ("server: {model: m}\nknown: true", "any failure would then pass"),
        ("server: {model: m}\nknown: {}", "describes no failure"),
        ("server: {model: m, vllm: latest}", "expected a release"),
        ("server: {model: m, vllm: 0.30.0..0.31.0}", "under ladder.vllm"),
        ("server: {model: m, vllm: 0.30.0, image: x}", "keep one"),
        ("server: {model: m}\nladder: {vllm: [a..b, 0.30.0]}", "stands alone"),
        ("server: {model: m}\nladder: {vllm: --all..main}", "expected a release"),
        ("server: {model: m}\nladder: {vllm: [0.30.0]}\nmatrix: {image: [x]}", "vary one"),
    ],
)
def test_a_mistake_is_named(text, said):
    with pytest.raises(harness.ScenarioError, match=said):
        load(text)


def test_releases_are_put_in_order_and_commits_are_not():
    assert load("server: {model: m}", "vllm=[nightly,0.10.0,0.9.2]").ladder["vllm"] == ["0.9.2", "0.10.0", "nightly"]
    assert load("server: {model: m}", "vllm=[bbbbbbb,aaaaaaa]").ladder["vllm"] == ["bbbbbbb", "aaaaaaa"]
    assert load("server: {model: m}", "ladder.vllm=v0.9.2...HEAD~3").ladder["vllm"] == ["0.9.2..HEAD~3"]


@pytest.mark.parametrize(("sides", "length"), [(((119, 120), (199, 200)), 300), (((120, 119), (200, 199)), 100)])
def test_variants_that_fail_from_different_values_get_the_rung_at_which_all_do(sides, length):
    expect = [{"variant": {"max_tokens": n}, "passes_at": a, "fails_at": b} for n, (a, b) in enumerate(sides, 1)]
    text = (
        f"server: {{model: m}}\nladder: {{prompt_tokens: [100, 300]}}\nmatrix: {{max_tokens: [1, 2]}}\nexpect: {expect}"
    )
    assert load(text, "vllm=a..b").request.prompt_tokens == length


def test_vllm_takes_the_place_of_image_and_venv_and_they_of_it():
    def builds(scenario):
        return {(server.vllm, server.image, server.venv) for server in axes.servers(scenario)}

    assert builds(load("server: {model: m, image: x, venv: /v}", "vllm=0.30.0")) == {("0.30.0", None, None)}
    assert builds(load("server: {model: m}\nladder: {image: [x, y]}", "vllm=0.30.0")) == {("0.30.0", None, None)}
    assert builds(load("server: {model: m}\nladder: {vllm: a..b}", "image=x")) == {(None, "x", None)}
    Path("base.yaml").write_text("server: {model: m, vllm: nightly}")
    assert builds(load("extends: base.yaml\nserver: {venv: /v}")) == {(None, None, "/v")}


@pytest.mark.parametrize("name", ["vllm", "ladder.vllm"])
@pytest.mark.parametrize(
    ("example", "others", "length", "symptom"),
    [
        ("cpu-null-block-hang", [], 894, "hang"),
        ("cpu-null-block-hang", ["prompt_tokens=1000"], 1000, "hang"),
        ("cpu-short-draft", [], 1024, None),
    ],
)
def test_a_ladder_over_vllm_keeps_the_request_that_fails(name, example, others, length, symptom):
    scenario = load(examples.find(example).read_text(), f"{name}=[0.27.1,0.29.0]", *others)
    assert (scenario.ladder, scenario.request.prompt_tokens) == ({"vllm": ["0.27.1", "0.29.0"]}, length)
    assert (scenario.look_for and scenario.look_for.symptom, scenario.expect) == (symptom, ())


@pytest.mark.parametrize(
    ("settings", "runtime"),
    [
        (["vllm=0.30.0"], "docker"),
        (["vllm=[0.30.0,nightly]"], "docker"),
        ([f"vllm={SHA}"], "process"),
        (["vllm=0.30.0..0.31.0"], "process"),
        (["vllm=0.30.0", "env.VLLM_TARGET_DEVICE=cpu"], "process"),
    ],
)
def test_a_release_is_an_image_and_a_commit_is_a_wheel(settings, runtime):
    assert Options().runtime_for(load("server: {model: m, image: x}", *settings)).name == runtime


@pytest.mark.parametrize(
    ("name", "variant", "image"),
    [
        ("0.30.0", None, "vllm/vllm-openai:v0.30.0"),
        ("0.30.0", "cu129", "vllm/vllm-openai:v0.30.0-cu129"),
        ("0.30.0", "cpu", "vllm/vllm-openai-cpu:v0.30.0"),
        ("nightly", "cu130", "vllm/vllm-openai:cu130-nightly"),
        (SHA, None, f"vllm/vllm-openai:nightly-{SHA}"),
    ],
)
def test_the_official_image_of_a_build(name, variant, image):
    assert Mirrors().image(name, variant) == image
