"""Reading scenarios: as people type them, and with each mistake named."""

import codecs
import json
from copy import deepcopy
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from harness import ScenarioError, load_scenario
from harness.base.redact import Redactor
from harness.records.launch import Launch
from harness.scenario import axes, serve
from harness.scenario.load import to_yaml
from harness.scenario.overrides import parse_assignments
from harness.scenario.yaml_reader import parse_document

CLEAN = """\
name: clean
server:
  model: org/target
  max_model_len: 131072
  prefix_caching: false
  speculative:
    method: dflash
    model: org/draft
    num_speculative_tokens: 15
  args:
    max-num-batched-tokens: 8192
    enforce-eager: true
    hf-overrides: {max_position_embeddings: 131072}
  env:
    MODE: "off"
ladder:
  prompt_tokens: [8000, 120000, 131072]
timeouts: {boot: 1200}
"""
SPECULATIVE = CLEAN[CLEAN.index("  speculative") : CLEAN.index("  args")]


def load(text, *assignments):
    Path("s.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_scenario("s.yaml", parse_assignments(assignments))


def refusal(text, *assignments):
    with pytest.raises(ScenarioError) as caught:
        load(text, *assignments)
    return str(caught.value)


def changed(old, new):
    assert old in CLEAN
    return CLEAN.replace(old, new)


@pytest.mark.parametrize(
    "text",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        f"```yaml\n{CLEAN}```\n",
        CLEAN.replace(" ", "\xa0"),
        changed("131072", "131,072"),
        changed("131072", "128K"),
        changed("131072", "131_072"),
        changed("131072", '"131,072"'),
        changed("8192", "8,192"),
        changed("[8000, 120000, 131072]", "[8,000, 120,000, 131,072]"),
        changed("[8000, 120000, 131072]", "[128K, 8k, 120k, 8000, 0.12m]"),
        changed("caching: false", "caching: off"),
        changed("caching: false", "caching: No"),
        changed("eager: true", "eager: on"),
        changed('"off"', "off"),
        changed('    MODE: "off"', "    - MODE=off"),
        changed("{max_position_embeddings: 131072}", """'{"max_position_embeddings": 131072}'"""),
        changed(
            SPECULATIVE, """  speculative: '{"method":"dflash","model":"org/draft","num_speculative_tokens":15}'\n"""
        ),
        changed("max-num-batched-tokens", "max_num_batched_tokens"),
        changed("enforce-eager", "--enforce-eager"),
        changed("max_model_len", "max-model-len"),
        changed("num_speculative_tokens", "num-speculative-tokens"),
        changed("prompt_tokens", "request.prompt-tokens"),
        changed("boot: 1200", "boot: 20m"),
        changed("org/target", "${UNSET_IN_TESTS:-org/target}"),
    ],
    ids=range(28),
)
def test_typed_another_way_it_is_the_same_scenario(text):
    assert load(text) == load(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "line", "said"),
    [
        ("max_model_len", "max_modle_len", 4, "did you mean 'max_model_len'?"),
        ("prefix_caching", "enable_prefix_caching", 5, "did you mean 'prefix_caching'?"),
        ("prefix_caching: false", "gpu_memory_utilization: 0.9", 5, "goes under server.args"),
        ("prefix_caching: false", "prefix_caching: maybe", 5, "expected true or false"),
        ("num_speculative_tokens", "num_spec_tokens", 9, "did you mean 'num_speculative_tokens'?"),
        ("num_speculative_tokens", "speculative_max_model_len", 9, "write max_model_len inside speculative"),
        ("dflash", "dflsh", 7, "did you mean 'dflash'?"),
        ("tokens: 15", "tokens: -1", 9, "at least 0"),
        ("prompt_tokens", "promt_tokens", 17, "did you mean 'prompt_tokens'?"),
        ("120000", "lots", 17, "expected a whole number"),
        ("120000", "120.000", 17, "ambiguous"),
        *(
            ("[8000, 120000, 131072]", typed, 17, "one number or several")
            for typed in ("[8,000,120,000]", "[16, 32,768]", "[512, 32,768]", "[32,768]", "[16,32,768]", "[1, 2,500]")
        ),
        ("[8000, 120000, 131072]", "[]", 17, "needs between 1 and"),
        ("131072]", "131072]\n  max_tokens: [1]", 18, "exactly one axis"),
        ("timeouts: {boot: 1200}", "matrix: {request.prompt_tokens: [1]}", 18, "varied twice"),
        ("timeouts: {boot: 1200}", "look_for: {kind: illegal-memory}", 18, "'illegal-memory-access'?"),
        ("timeouts: {boot: 1200}", "expect:\n  conclusion: boundry", 19, "did you mean 'boundary'?"),
        ("timeouts: {boot: 1200}", "expect: {variant: {max_tokens: 1}, confirmed: true}", 18, "the matrix has no"),
        ("timeouts: {boot: 1200}", "max_tokens: 5", 18, "goes under request"),
        ("timeouts: {boot: 1200}", "scan: true", 18, "the limit is 4,096"),
        ("1200", "soon", 18, "expected seconds"),
        ("  model: org/target\n", "", 2, "server.model: this is required"),
        ("  prefix_caching: false", "  model: other", 5, "duplicate key 'model', first on line 3"),
        ("    enforce-eager: true", "    max_num_batched_tokens: 1", 12, "duplicate key"),
        ("enforce-eager: true", "enforce-eager:", 12, "`enforce-eager: true`"),
        ("enforce-eager: true", "port: 8000", 12, "chooses a free loopback port"),
        ("enforce-eager: true", "max-model-len: 5", 12, "server.max_model_len sets this too"),
        ("  model: org/target", "\tmodel: org/target", 3, "use spaces"),
        ("org/target", "${UNSET_IN_TESTS}", 3, "UNSET_IN_TESTS is not set"),
        ("org/target", "!!python/name:os.system x", 3, "not supported"),
        ("{max_position_embeddings: 131072}", """'{"a": }'""", 13, "not valid JSON"),
    ],
)
def test_a_mistake_gets_its_line_and_cause(old, new, line, said):
    message = refusal(changed(old, new))
    assert message.startswith(f"s.yaml:{line}: ")
    assert said in message


def test_k_cannot_be_varied_without_speculation():
    text = changed(SPECULATIVE, "").replace("prompt_tokens", "num_speculative_tokens")
    assert "needs a speculative config" in refusal(text)


SMALL, RUNGS = {"server": {"model": "m"}}, list(range(1, 1001))
LAUGHS = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CLEAN + "#" * 2**20, "at most 1 MiB"),
        ("a: " + "[" * 100_000, "nested more than 32"),
        ("a: &a [*a]", "alias contains itself"),
        (LAUGHS, "at most 20,000 values"),
        (CLEAN + "matrix: " + json.dumps({f"env.V{n}": [0, 1] for n in range(40)}), "the limit is 256"),
        ("", "a scenario is a mapping"),
        (b"name: caf\xe9", "save the file as UTF-8"),
        (f"a: &a {'x' * 10_000}\nb: [{', '.join(['*a'] * 500)}]", "at most 4,000,000 characters"),
        (json.dumps(SMALL | {"matrix": {"env.A": RUNGS[:256]}, "ladder": {"max_tokens": RUNGS}}), "limit of 4,096"),
        (json.dumps(SMALL | {"description": "x" * 100_000, "ladder": {"max_tokens": RUNGS}}), "over 64 MiB"),
        ("%YAML 1.3\n---\n" + CLEAN, "not valid YAML"),
        ('name: "\\U00110000"', "not valid YAML"),
        ('name: "\\ud83d"', "s.yaml:1: this has half of a character"),
        (changed("131072", "9" * 5000), "is too large"),
    ],
    ids=range(14),
)
def test_limits_refuse(text, said):
    assert said in refusal(text)


def test_short_lists_without_spaces_are_not_taken_for_thousands():
    assert load(changed("[8000, 120000, 131072]", "[256,512]")).ladder == {"prompt_tokens": [256, 512]}


def test_a_variable_keeps_its_exact_text():
    assert load(changed('"off"', "1.10"), "env.OTHER=007").server.env == {"MODE": "1.10", "OTHER": "007"}


def test_a_name_that_looks_like_a_number_keeps_its_exact_text():
    text = "server: {model: m, args: {revision: 1.10, served-model-name: 3.10, gpu-memory-utilization: 0.90}}"
    flags = " ".join(serve.flags(load(text, "args.code-revision=12e45").server))
    assert flags == "--revision 1.10 --served-model-name 3.10 --gpu-memory-utilization 0.9 --code-revision 12e45"


def test_an_emoji_as_json_writes_it_and_a_no_break_space_are_sent_as_meant():
    text = 'server: {model: m}\nrequest:\n  messages: [{role: user, content: "\\ud83d\\ude00:\xa0oui"}]'
    assert load(text).request.messages[0]["content"] == "\U0001f600:\xa0oui"


def test_the_launch_has_every_flag_in_vllms_spelling():
    server = load(CLEAN, "tensor_parallel_size=2", "args.served-model-name=[a, b]", "args.async-scheduling=off").server
    assert Launch.of(server, "127.0.0.1", 1).command == [
        *("vllm", "serve", "org/target", "--tensor-parallel-size", "2", "--max-model-len", "131072"),
        *("--no-enable-prefix-caching", "--speculative-config"),
        '{"method": "dflash", "model": "org/draft", "num_speculative_tokens": 15}',
        *("--max-num-batched-tokens", "8192", "--enforce-eager"),
        *("--hf-overrides", '{"max_position_embeddings": 131072}', "--served-model-name", "a", "b"),
        *("--no-async-scheduling", "--host", "127.0.0.1", "--port", "1"),
    ]


@pytest.mark.parametrize(
    ("assignment", "name", "value"),
    [
        ("num_speculative_tokens=5", "num_speculative_tokens", 5),
        ("image=registry:5000/vllm@sha256:ab", "image", "registry:5000/vllm@sha256:ab"),
        ("server.args.max_num_batched_tokens=1K", "args.max-num-batched-tokens", 1024),
        ("args.enforce-eager=null", "args.enforce-eager", None),
        ("args.seed=-1", "args.seed", -1),
        ("args.hf-overrides.text_config.x=1", "args.hf-overrides.text_config", {"x": 1}),
        ("command=python -m vllm serve", "command", ["python", "-m", "vllm", "serve"]),
        ("speculative=null", "speculative", None),
    ],
)
def test_set_changes_one_setting(assignment, name, value):
    assert axes.lookup(load(CLEAN, assignment), name) == value


def test_set_pins_an_axis_or_gives_it_new_values():
    assert load(CLEAN, "prompt_tokens=[2k, 1k]").ladder == {"prompt_tokens": [1000, 2000]}
    pinned = load(CLEAN, "prompt_tokens=5k")
    assert (pinned.ladder, pinned.request.prompt_tokens) == ({}, 5000)
    assert load(CLEAN, "ladder.num_speculative_tokens=[1, 4]").ladder == {"num_speculative_tokens": [1, 4]}


def test_pinning_a_matrix_axis_keeps_what_is_expected_of_that_value():
    text = CLEAN + (
        "matrix: {prefix_caching: [true, false]}\nexpect:\n"
        "- {variant: {prefix_caching: true}, conclusion: boundary}\n"
        "- {variant: {prefix_caching: false}, conclusion: no-failure}\n"
    )
    assert [item.conclusion for item in load(text, "prefix_caching=off").expect] == ["no-failure"]


@pytest.mark.parametrize(
    ("assignment", "said"),
    [("max_token=1", "did you mean 'max_tokens'?"), ("max_tokens=many", "whole number"), ("image", "NAME=VALUE")],
)
def test_a_mistake_in_set_is_put_down_to_it(assignment, said):
    message = refusal(CLEAN, assignment)
    assert message.startswith("--set ")
    assert said in message


def test_local_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "sub" / "org" / "draft").mkdir(parents=True)
    text = changed("org/target", "./target\n  container: {volumes: ['../m:/m:ro', 'named:/n']}")
    (tmp_path / "sub" / "s.yaml").write_text(text)
    server = load_scenario("sub/s.yaml").server
    assert (server.model, server.speculative["model"]) == (f"{tmp_path}/sub/target", f"{tmp_path}/sub/org/draft")
    assert [volume.source for volume in server.container.volumes] == [f"{tmp_path}/m", "named"]


def test_a_saved_scenario_loads_as_the_same():
    text = CLEAN + 'description: "costs $${NOTHING}"\nexpect: {fails_at: {min: 9k}, passes_at: null}\n'
    scenario = load(text, "env.N=1.0", "temperature=null", "container.ulimits.memlock=-1")
    assert load(to_yaml(scenario, Redactor())) == scenario


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.sampled_from(["", "max", "a", "1k", "{", "'", "/x:/y"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "min", "model"]), inner, max_size=2)
    ),
    max_leaves=4,
)
PLACES = [*axes.SHORT_NAMES, "expect", "expect.fails_at", "ladder", "matrix", "look_for", "container.volumes"]


@pytest.mark.parametrize("name", PLACES)
def test_no_value_anywhere_causes_anything_but_a_clear_error(name, monkeypatch):
    document = parse_document(CLEAN, "s.yaml", {})  # parsed once, because that takes longer than all the rest
    monkeypatch.setattr("harness.scenario.extends.read_document", lambda *arguments: deepcopy(document))

    @settings(max_examples=25)
    @given(ANYTHING)
    def check(value):
        try:
            scenario = load_scenario("s.yaml", {name: value})
        except ScenarioError as error:
            assert str(error).startswith(("--set", "s.yaml:"))  # noqa: PT017
        else:
            assert Launch.of(scenario.server, "127.0.0.1", 1).command[-1] == "1"

    check()
