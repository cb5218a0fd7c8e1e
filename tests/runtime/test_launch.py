"""A launch as data."""

import pytest

from harness.base.redact import Redactor
from harness.records.launch import Launch
from harness.records.wrappers import Direct, DockerRun, Prefix
from harness.scenario.schema import Server

PLAIN = Launch.of(Server(model="m", max_model_len=8123, env={"A": "b c"}), "h", 8123)
DOCKER = DockerRun(image="i", options=(("--init",), ("-p", "127.0.0.1:8123:8123"), ("--ulimit", "memlock=-1:-1")))
IN_A_SHELL = DockerRun(image="i", shell=("bash", "-c"))
SERVE = "serve m --max-model-len 8123 --host h --port 8123"


@pytest.mark.parametrize(
    ("wrapper", "line"),
    [
        (Direct(), f"A='b c' vllm {SERVE}"),
        (Prefix(launcher=("apptainer", "exec", "i")), f"apptainer exec i env 'A=b c' vllm {SERVE}"),
        (DockerRun(image="i"), f"docker run -e 'A=b c' --entrypoint vllm i {SERVE}"),
        (IN_A_SHELL, f"docker run -e 'A=b c' --entrypoint bash i -c 'exec vllm {SERVE}'"),
    ],
)
def test_each_wrapper_writes_the_same_parts_in_its_own_way(wrapper, line):
    launch = PLAIN.inside(wrapper)
    assert (str(launch), Launch.model_validate_json(launch.model_dump_json())) == (line, launch)


def test_another_port_changes_nothing_else():
    moved = str(PLAIN.inside(DOCKER).on_port("9"))
    assert (moved.count("8123"), "-p 127.0.0.1:9:9 " in moved, moved.endswith("--port 9")) == (1, True, True)
    assert PLAIN.inside(IN_A_SHELL).on_port("9").words()[-1].endswith("--max-model-len 8123 --host h --port 9")


def test_a_flag_is_added_changed_and_removed_by_its_name():
    added = PLAIN.with_flag("--revision", "a")
    assert (added.flag("--revision"), added.with_flag("--revision", "b").command[3:5]) == ("a", ["--revision", "b"])
    assert added.with_flag("--revision", None) == PLAIN


@pytest.mark.parametrize("wrapper", [Direct(), IN_A_SHELL])
def test_a_short_key_is_masked_by_the_flag_before_it(wrapper):
    launch = Launch.of(Server(model="m", args={"api-key": "abc"}), "h", 1).inside(wrapper)
    assert launch.masked(Redactor([("api-key", "abc")])).flag("--api-key") == "${API_KEY}"
