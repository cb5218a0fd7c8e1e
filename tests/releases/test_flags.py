"""What `check`, `run` and `import` make of flags that a release has, lacks or spells in another way."""

import json
from pathlib import Path

import pytest

import harness
from harness.scenario import axes, serve
from tests.forked import command
from tests.importer.test_import import imported, server as imported_server
from tests.support import DRAFT


def write(name="s.yaml", blocks=(), **server):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps({"server": {"model": "org/m", **server}, **dict(blocks)}))
    return name


def check(**server):
    return harness.check(harness.load_scenario(write(**server)))


@pytest.mark.parametrize(
    ("server", "said"),
    [
        ({"args": {"enforce-eagre": True}}, "vLLM 0.36.0 has no flag --enforce-eagre; write --enforce-eager"),
        ({"args": {"mamba-cache-mode": "all"}}, "0.35.0 and later refuse --mamba-cache-mode"),
        ({"args": {"task": "embed"}}, "use --runner"),
        ({"args": {"headless": False}}, "no way to turn --headless off"),
        ({"args": {"compilaton-config.mode": 0}}, "write --compilation-config"),
        ({"env": {"VLLM_USE_V2_MODEL_RUNNER": 0}}, "refuses VLLM_USE_V2_MODEL_RUNNER=0"),
        ({"speculative": {"method": "medusa"}}, "refuse the speculative method medusa"),
        ({"vllm": "0.29.0", "args": {"watchdog-config": {}}}, "does not have --watchdog-config yet; use vLLM 0.33.0"),
    ],
)
def test_a_stock_release_refuses_what_it_lacks(server, said):
    with pytest.raises(harness.ScenarioError, match=said):
        check(**{"vllm": "0.36.0"} | server)


@pytest.mark.parametrize(
    "build", [{"vllm": "nightly"}, {"vllm": "0.99.0"}, {"vllm": "abcdef12"}, {"image": "acme/vllm:v0.36.0"}, {}]
)
def test_any_other_build_gets_a_warning(build):
    (warning,) = check(args={"enforce-eagre": True}, **build).warnings
    assert (warning.code, warning.ways_out) == ("unknown-flag", ("write --enforce-eager",))


def test_each_spelling_that_vllm_takes_passes():
    args = {"enforce_eager": False, "gpu-mem": 0.5, "cc.mode": 0, "O": 3, "dcp": 1, "disable-chunked-prefill": True}
    assert check(vllm="0.36.0", args=args).warnings == []


@pytest.mark.parametrize(
    ("build", "name", "warned"),
    [
        ({"vllm": "0.36.0"}, "VLLM_ATTENTION_BACKEND", True),
        ({"vllm": "0.36.0"}, "VLLM_ALLOW_LONG_MAX_MODEL_LENGTH", True),
        ({"vllm": "0.36.0"}, "VLLM_OF_MY_PLUGIN", False),
        ({}, "VLLM_USE_V2_MODEL_RUNNER", False),
    ],
)
def test_a_variable_without_effect_is_named(build, name, warned):
    assert [each.code for each in check(env={name: "1"}, **build).warnings] == ["unknown-variable"] * warned


def test_a_run_does_not_boot_for_a_flag_that_is_sure_to_be_refused():
    result = harness.run(harness.load_scenario(write(vllm="0.36.0", args={"enforce-eagre": True})), runtime="process")
    assert (result.boots, result.exit_status) == (0, 125)
    assert "write --enforce-eager" in result.findings[0].reason


def test_a_folder_and_several_files_are_checked_past_a_mistake():
    write("suite/bad.yaml", vllm="0.36.0", args={"enforce-eagre": True})
    Path("suite/broken.yaml").write_text("server: {modle: m}")
    good, other = write("suite/good.yaml"), write("other.yaml")
    done = command("check", "suite", other)
    assert (done.returncode, "4 scenarios: 2 not valid" in done.stdout) == (2, True)
    assert ("bad: vLLM 0.36.0 has no flag" in done.stderr, "broken.yaml:1" in done.stderr) == (True, True)
    done = command("check", good, other, "--json")
    assert (done.returncode, [each["scenario"] for each in json.loads(done.stdout)]) == (0, ["good", "other"])


@pytest.mark.parametrize(
    ("args", "axis", "flag"),
    [
        ({"disable-prefix-caching": True}, "prefix_caching", "enable-prefix-caching"),
        ({"disable_chunked_prefill": True}, "args.enable-chunked-prefill", "enable-chunked-prefill"),
        ({"no-enforce-eager": True}, "args.enforce-eager", "enforce-eager"),
    ],
)
def test_another_spelling_of_a_switch_does_not_defeat_a_matrix(args, axis, flag):
    scenario = harness.load_scenario(write(args=args, blocks={"matrix": {axis: [True, False]}}))
    assert list(map(serve.flags, axes.servers(scenario))) == [[f"--{flag}"], [f"--no-{flag}"]]


@pytest.mark.parametrize("own", [{}, {"prefix_caching": True, "args": {"enable-chunked-prefill": True}}])
@pytest.mark.parametrize("typed", ["no-enable-prefix-caching", "disable-prefix-caching", "disable-chunked-prefill"])
def test_a_matrix_or_a_setting_may_use_the_spelling_that_turns_a_switch_off(typed, own):
    real = "enable-" + typed.removeprefix("no-").partition("-")[2]
    scenario = harness.load_scenario(write(blocks={"matrix": {f"args.{typed}": [True, False]}}, **own))
    servers = [*axes.servers(scenario), harness.load_scenario(write(**own), {f"args.{typed}": "true"}).server]
    found = [[word for word in serve.flags(each) if word.endswith(real)] for each in servers]
    assert found == [[f"--no-{real}"], [f"--{real}"], [f"--no-{real}"]]


def test_a_file_may_not_turn_caching_both_on_and_off_though_a_setting_replaces_the_flag():
    off = {"disable-prefix-caching": True}
    assert harness.load_scenario(write(args=off), {"prefix_caching": True}).server.prefix_caching is True
    with pytest.raises(harness.ScenarioError, match="prefix_caching sets this too"):
        harness.load_scenario(write(args=off, prefix_caching=True))


def test_import_turns_a_flag_round_whose_opposite_has_replaced_it():
    found = imported("vllm serve org/m --disable-log-requests --disable-prefix-caching")
    assert ("enable-log-requests: false" in found.yaml, found.left_out) == (True, ())


def test_import_names_what_a_stock_image_is_sure_to_refuse():
    assert "refuse --swap-space" in str(imported("docker run vllm/vllm-openai:v0.36.0 org/m --swap-space 4").cautions)


def test_import_reads_the_new_spelling_and_keeps_a_flag_that_is_really_called_disable():
    found = imported_server("vllm serve org/m --disable-prefix-caching --disable-chunked-prefill --disable-log-stats")
    assert found["prefix_caching"] is False
    assert found["args"] == {"enable-chunked-prefill": False, "disable-log-stats": True}


def test_import_names_a_method_that_is_gone_and_leaves_out_the_reporters_gpus():
    found = imported("""vllm serve org/m -tp 2 --device-ids 2,3 -sc '{"method": "medusa", "model": "org/d"}'""")
    assert any("refuse the speculative method medusa" in each for each in found.cautions)
    assert ("device-ids:" in found.yaml.partition("server:")[2], "--device-ids" in found.left_out[0]) == (False, True)


@pytest.mark.parametrize(
    ("server", "blocks", "variables"),
    [
        ({}, {}, {}),
        ({"args": {"api-server-count": 2}}, {}, {"VLLM_ENGINE_READY_TIMEOUT_S": "1260"}),
        ({"tensor_parallel_size": 2}, {}, {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "1260"}),
        ({"tensor_parallel_size": 2}, {"look_for": {"kind": "rpc-timeout"}}, {}),
        ({"data_parallel_size": 2}, {"timeouts": {"boot": 200}}, {}),
        (
            {"data_parallel_size": 2, "env": {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "9"}},
            {"timeouts": {"boot": "30m"}},
            {"VLLM_ENGINE_READY_TIMEOUT_S": "1860", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "9"},
        ),
    ],
)
def test_vllms_own_time_limits_do_not_come_before_the_scenarios(rig, server, blocks, variables):
    server = DRAFT | server
    rig.run(env=server.pop("env", {}), server=server, ladder=None, **blocks)
    assert {name: value for name, value in rig.seen("boot")[0]["env"].items() if "_TIMEOUT_S" in name} == variables
