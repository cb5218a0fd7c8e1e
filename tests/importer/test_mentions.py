"""Nothing is lost in silence: what a paste names beside its launch is carried over or listed, and nothing else is."""

import pytest

from tests.importer.test_import import IMAGE, notes, server

OLD = "vllm/vllm-openai:v0.28.0"


@pytest.mark.parametrize(
    "prose", [f"We use `{IMAGE}`.", f"docker pull {IMAGE}", f"It works on {OLD}\nIt crashes on {IMAGE}, always"]
)
def test_an_image_beside_the_command(prose):
    assert server(f"{prose}\nvllm serve org/m")["image"] == IMAGE
    assert "guesses: image (line" in notes(f"{prose}\nvllm serve org/m")


@pytest.mark.parametrize(
    "paste", [f"Both {OLD} and {IMAGE}\nvllm serve m", f"Also {OLD}\n/v/bin/vllm serve m", f"{OLD} works\nvllm serve m"]
)
def test_an_image_that_may_not_be_the_launchs_is_listed(paste):
    assert "image" not in server(paste)
    assert f"the image {OLD} (line 1)" in notes(paste)


def test_a_flag_far_from_the_launch_is_listed():
    paste = "vllm serve org/m\n\nLater we added `--kv-cache-dtype fp8`."
    assert notes(paste) == "--kv-cache-dtype (line 3): named outside the launch"


@pytest.mark.parametrize(
    "noise",
    [
        "See vllm/v1/core.py:12, http://vllm-host:8000, a/vllm-host:8000 and vllm:num_requests_running",
        "vllm serve org/m",
        "INFO non-default args: {'model': 'org/m'}",
        'Sent:\n{\n  "model": "org/m",\n  "max_tokens": 7\n}',
    ],
)
def test_no_note_for_what_does_not_matter(noise):
    assert not notes(f"{noise}\n\nvllm serve org/m\n")


@pytest.mark.parametrize("command", ["    vllm serve org/m", "    - --model\n    - org/m"])
def test_the_variables_of_a_piece_of_a_manifest(command):
    paste = f"Our pod:\n{command}\n  env:\n  - name: MINE\n    value: '1'"
    assert server(paste) == {"model": "org/m", "env": {"MINE": "1"}}


@pytest.mark.parametrize("setting", ["os.environ['VLLM_A'] = '1'", "env:\n- name: VLLM_A\n  value: '1'", "VLLM_A: 1"])
def test_a_workaround_in_another_spelling_is_listed(setting):
    paste = f"```\nvllm serve org/m\n```\nWorkaround:\n```\n{setting}\n```"
    assert server(paste) == {"model": "org/m"}
    assert "VLLM_A=1 (line" in notes(paste)


@pytest.mark.parametrize("rest", ["org/m", "--model org/m", "vllm serve org/m", "org/m \\\n\ndocker logs -f a"])
def test_docker_run_without_backslashes(rest):
    found = server(f"docker run -d\n--gpus all\n{IMAGE}\n{rest}")
    assert found == {"image": IMAGE, "container": {"gpus": "all"}, "model": "org/m"}


@pytest.mark.parametrize(
    ("flags", "args"),
    [
        ("--disable-access-log-for-endpoints /a,/b", {"disable-access-log-for-endpoints": "/a,/b"}),
        ("--enable-something=partly", {"enable-something": "partly"}),
        ("--hf-overrides.label_from_token yes", {"hf-overrides": {"label_from_token": "yes"}}),
        ("--reasoning-config.reasoning_end_str '<end>'", {"reasoning-config": {"reasoning_end_str": "<end>"}}),
    ],
)
def test_values_that_only_look_like_something_else(flags, args):
    assert server(f"vllm serve m {flags}")["args"] == args


def test_negated_and_dotted_keys_in_a_config_file():
    paste = "model: m\nno-enable-prefix-caching: true\nno-async-scheduling: false\nspeculative-config.method: mtp"
    assert server(paste) == {"model": "m", "prefix_caching": False, "speculative": {"method": "mtp"}}


def test_flags_with_no_program():
    assert server("--port 1 --model org/m --max-model-len 512") == {"model": "org/m", "max_model_len": 512}


@pytest.mark.parametrize("value", ["", "${MY_TOKEN}"])
def test_a_secret_without_a_value_gets_one_note(value):
    paste = f"HF_TOKEN={value} vllm serve org/m"
    assert (server(paste), notes(paste)) == ({"model": "org/m"}, "HF_TOKEN, since it is for a secret")


def test_the_note_on_a_kubernetes_secret_is_readable():
    paste = "args: [--model, org/m]\nenv:\n- name: HF_TOKEN\n  valueFrom: {secretKeyRef: {name: hub}}"
    assert notes(paste) == "HF_TOKEN, since the paste does not give the value"


def test_a_model_may_be_in_the_folder_of_the_launch():
    assert "runs in /weights" in notes("cd /weights\nvllm serve small")
    assert notes("cd /weights\nvllm serve /other/small") == ""


def test_a_flag_with_underscores_is_named_once():
    assert notes("vllm serve org/m\nwith --enforce_eager it is the same").count("enforce_eager") == 1


@pytest.mark.parametrize("setting", ["--kv-cache-dtype", "VLLM_USE_V2_MODEL_RUNNER=1"])
def test_an_errors_advice_gets_no_note_and_hides_no_persons_words(setting):
    advice = f"vllm serve org/m\n\nValueError: try {setting}\n"
    assert setting not in notes(advice)
    assert f"{setting} (line 4)" in notes(f"{advice}With `{setting}` it dies of an `AssertionError`.")
