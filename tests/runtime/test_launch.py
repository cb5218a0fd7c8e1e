"""A launch as data."""

from harness.base.redact import Redactor
from harness.records.launch import Launch

COMMAND = ("vllm", "serve", "m", "--max-model-len", "8123", "--port", "8123")
OPTIONS = (("--init",), ("-p", "127.0.0.1:8123:8123"), ("--ulimit", "memlock=-1:-1"))
DOCKER = Launch(command=COMMAND, port="8123", env={"A": "b=c", "HF_TOKEN": None}, image="i", options=OPTIONS)
IN_A_SHELL = DOCKER.model_copy(update={"command": ("bash", "-c", "exec vllm serve m --port 8123")})


def test_another_port_changes_nothing_else():
    moved = str(DOCKER.on_port("9"))
    assert (moved.count("8123"), "-p 127.0.0.1:9:9 " in moved, moved.endswith("--port 9")) == (1, True, True)
    assert IN_A_SHELL.on_port("9").command[-1] == "exec vllm serve m --port 9"


def test_a_short_key_is_masked_by_the_flag_before_it():
    launch = Launch(command=("vllm", "serve", "--api-key", "abc", "--port", "1"), port="1")
    assert launch.masked(Redactor([("api-key", "abc")])).command[3] == "${API_KEY}"
