"""`crashladder import`: what a report is about, beside its launch. Each scenario must pass `check`."""

import base64
import io
import re
import shlex
import wave
from pathlib import Path

import pytest
import yaml
from PIL import Image

import harness
from harness.releases import facts
from harness.releases.facts import Sort
from tests.forked import command
from tests.importer.test_import import own_notes

LAUNCH = "```\nvllm serve org/m --max-model-len 8192\n```\n"
CHAT = "curl localhost:8000/v1/chat/completions -d "
HELLO = CHAT + """'{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}'"""


class Report:
    def __init__(self, paste):
        found = harness.import_launch(io.BytesIO(paste.encode()))
        self.yaml, self.notes = found.yaml, own_notes(found)
        self.scenario = self.checked(self.yaml)
        self.server = self.scenario.server

    @staticmethod
    def checked(yaml):
        Path("s.yaml").write_text(yaml)
        scenario = harness.load_scenario("s.yaml")
        assert harness.check(scenario).launches
        return scenario

    def guessed_from(self, key):
        return int(re.search(rf"(?m)^ *{key}:.*# a guess, from line (\d+)$", self.yaml)[1])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "version"),
    [
        ("```\nPyTorch version: 2.9.0\nvLLM Version                 : 0.27.1\n```", "0.27.1"),
        ("```\nINFO 01-01 00:00:00 [api_server.py:1] vLLM API server version 0.28.0\n```", "0.28.0"),
        ("```\nvLLM Version: 0.28.1rc1.dev5+g0123abcde\n```", "0123abcde"),
        ("```\npip install -U vllm==0.26.0\n```", "0.26.0"),
        ("We are on vLLM v0.28.0, with torch 2.9.0.", "0.28.0"),
        ("It works on 0.27.1, but crashes on 0.28.0.", "0.28.0"),
        ("| Part | Version |\n|---|---|\n| vLLM          | **0.26.0** |", "0.26.0"),
        ("```\nvllm: v0.26.0\n```", "0.26.0"),
        ("The vLLM version in our pod: `0.1.dev1+g0123abcde`", "0123abcde"),
        ("vLLM version: latest, with flashinfer 0.6.1", None),
        ("The vLLM version that needs flashinfer: 0.6.1", None),
        ("vLLM version: latest, and triton 0.6.1.dev2+g0123abcde", None),
        ("It began with the FlashInfer 0.5.2 to 0.5.3 upgrade.", None),
        ("With flashinfer 0.5.2 on 0.28.0 it dies.", "0.28.0"),
        ("vLLM version: v0.28.0.rc2", "0.28.0rc2"),
        ("We use flashinfer 0.6.1 and transformers 5.1.0.", None),
    ],
)
def test_the_version_is_carried_over(text, version):
    assert Report(f"{text}\n\n{LAUNCH}").server.vllm == version


def test_the_version_that_works_is_named_and_a_guess_is_marked():
    report = Report(f"{LAUNCH}\nIt works on 0.27.1, but crashes on 0.28.0.")
    assert "vLLM 0.27.1 (line 5): it seems to work there" in report.notes
    assert report.guessed_from("vllm") == 5


def test_the_image_latest_becomes_the_release_that_ran_and_any_other_stays():
    stated = "```\nvLLM Version: 0.27.1\n```\n"
    assert Report(f"{stated}docker run vllm/vllm-openai:latest org/m").server.image == "vllm/vllm-openai:v0.27.1"
    report = Report(f"{stated}docker run vllm/vllm-openai:v0.28.0 org/m")
    assert (report.server.image, report.server.vllm) == ("vllm/vllm-openai:v0.28.0", None)
    assert "vLLM 0.27.1 (line 2)" in report.notes


@pytest.mark.parametrize(
    ("sentence", "concurrency"),
    [
        ("It dies with 48 concurrent requests.", 48),
        ("One request is fine, but 12 clients at the same time kill it.", 12),
        ("It works with 4 concurrent requests. With a concurrency of 20 it crashes.", 20),
        ("It crashes under heavy load.", 64),
        ("It crashes without concurrency.", 1),
    ],
)
def test_load_in_prose(sentence, concurrency):
    report = Report(f"{LAUNCH}\n{sentence}")
    assert report.scenario.workload.concurrency == concurrency
    if concurrency > 1:
        assert report.guessed_from("concurrency") == 5
        assert report.scenario.ladder == {"concurrency": [1, concurrency]}


@pytest.mark.parametrize(
    ("loop", "requests", "concurrency"),
    [
        ("for i in {{1..8}}; do {} & done; wait", 8, 8),
        ("N=6\nfor i in $(seq $N); do\n  {}\ndone", 6, 1),
        ("for r in 1 2 3; do for ((i=0; i<4; i++)); do {} & done; wait; done", 12, 4),
        ("seq 100 | xargs -P 10 -I@ {}", 100, 10),
    ],
)
def test_load_in_a_shell_loop(loop, requests, concurrency):
    workload = Report(f"{LAUNCH}```\n{loop.format(HELLO)}\n```").scenario.workload
    assert (workload.requests, workload.concurrency) == (requests, concurrency)


def test_a_length_in_prose_becomes_a_rung():
    report = Report(f"{LAUNCH}\nIt dies on prompts of about 1,500 tokens.")
    assert report.scenario.ladder == {"prompt_tokens": [256, 1500, 2048, "max"]}


@pytest.mark.parametrize(
    ("sentence", "degenerate", "consistent", "temperature"),
    [("The reply is gibberish.", True, None, None), ("It gives a wrong answer.", False, True, 0)],
)
def test_wrong_output_gets_a_check_that_can_judge_the_request(sentence, degenerate, consistent, temperature):
    scenario = Report(f"{LAUNCH}```\n{HELLO}\n```\n{sentence}").scenario
    found = (bool(scenario.checks.degenerate), scenario.checks.consistent, scenario.request.temperature)
    assert found == (degenerate, consistent, temperature)


def test_wrong_output_that_no_check_can_see_is_said_so():
    report = Report(f'{LAUNCH}```\ncurl h/v1/embeddings -d \'{{"input": "a"}}\'\n```\nThe results are wrong.')
    assert "`checks` is empty, so a run may pass" in report.notes


def test_a_hang_and_a_quoted_error_are_looked_for():
    assert Report(f"{LAUNCH}\nThe server hangs.").scenario.look_for.symptom == "hang"
    report = Report(f"{LAUNCH}\nIt ends with `ZeroDivisionError: no blocks are left`.")
    assert report.scenario.look_for.exception == "ZeroDivisionError"
    assert report.guessed_from("look_for") == 5


@pytest.mark.parametrize(
    "body",
    [
        HELLO,
        """curl h/v1/completions -d '{"prompt": "Hi"}'""",
        """curl h/v1/completions -d '{"prompt": ["Hi", "Ho"]}'""",
        """curl h/v1/embeddings -d '{"input": "Hi"}'""",
    ],
)
def test_the_ladder_that_is_suggested_for_a_literal_prompt_works(body):
    words = shlex.split(re.search(r"(?m)^# (--set .*)", Report(f"{LAUNCH}```\n{body}\n```").yaml)[1])
    done = command("check", "s.yaml", *words)
    assert done.returncode == 0, done.stderr


def test_flags_without_a_command():
    report = Report(
        "We serve org/Finch-9B with TP=2 and `--enable-chunked-prefill`.\n"
        "- max_model_len: 9000\n\n"
        "With `--enforce-eager` it works."
    )
    server = report.server
    assert (server.model, server.tensor_parallel_size, server.max_model_len) == ("org/Finch-9B", 2, 9000)
    assert server.args == {"enable-chunked-prefill": True}
    assert report.guessed_from("max_model_len") == 2


def test_the_reporters_script_is_offered_and_never_turned_on():
    report = Report(f"{LAUNCH}```\npython load.py --url http://localhost:8000/v1 --api-key sk-abcdefgh12345678\n```")
    assert not report.scenario.workload.script
    assert "`python load.py ...` (line 5)" in report.notes
    assert "abcdefgh" not in report.yaml
    offered = re.sub(r"(?m)^# ", "", report.yaml[report.yaml.index("# workload:") :])
    script = report.checked("server: {model: org/m}\n" + offered).workload.script
    assert tuple(script[1:4]) == ("load.py", "--url", "{url}/v1")


def test_setup_is_written_commented_out_and_loads_when_turned_on():
    report = Report(
        "docker run -e HF_TOKEN=hf_abcdefghijklmnopqrstuv --entrypoint bash vllm/vllm-openai:v0.29.0 -c '\n"
        "cd /opt\nHF_TOKEN=hf_abcdefghijklmnopqrstuv pip install soundfile\nbash fix.sh\nvllm serve org/m'"
    )
    assert not report.server.setup
    assert "server.setup is commented out" in report.notes
    assert "abcdefghijkl" not in report.yaml
    turned_on = re.sub(r"(?m)^  # (setup:|  - )", r"  \1", report.yaml)
    assert report.checked(turned_on).server.setup[-1] == "cd /opt; bash fix.sh"


def half(role, port, more=""):
    config = f'{{"kv_connector": "NixlConnector", "kv_role": "{role}"}}'
    return f"vllm serve org/m --max-model-len 512 --port {port} {more} --kv-transfer-config '{config}' &\n"


@pytest.mark.parametrize(
    "paste",
    [
        half("kv_consumer", 2, "--max-num-seqs 3") + half("kv_producer", 1),
        "# decode\n" + half("kv_both", 2, "--max-num-seqs 3") + "\n# prefill\n" + half("kv_both", 1),
    ],
)
def test_a_pair_is_imported_as_a_pair(paste):
    report = Report(paste)
    assert report.server.max_model_len == 512
    assert "max-num-seqs" in report.yaml.partition("  decode:")[2]
    assert report.yaml.count("max-num-seqs") == 1
    assert "became the prefill half" in report.notes


def png(width, height):
    file = io.BytesIO()
    Image.effect_noise((width, height), 90).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def asking_about(part):
    return f"""{LAUNCH}```\n{CHAT}'{{"messages": [{{"role": "user", "content": [{part}]}}]}}'\n```"""


@pytest.mark.parametrize("url", [png(4, 4), "https://example.org/a.png"], ids=["inline", "link"])
def test_a_small_image_or_a_link_is_kept(url):
    request = Report(asking_about(f'{{"type": "image_url", "image_url": {{"url": "{url}"}}}}')).scenario.request
    assert request.messages[0]["content"][0]["image_url"]["url"] == url


def test_a_large_image_is_replaced_by_one_of_its_size():
    report = Report(asking_about(f'{{"type": "image_url", "image_url": {{"url": "{png(300, 200)}"}}}}'))
    images = report.scenario.request.images
    assert (images.count, images.width, images.height) == (1, 300, 200)
    assert "the images in the request on line 5: generated ones take their place, of the same size" in report.notes


def test_a_long_sound_is_replaced_by_one_of_its_length():
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8000 * 2 * 3))
    data = base64.b64encode(file.getvalue()).decode()
    report = Report(asking_about(f'{{"type": "input_audio", "input_audio": {{"data": "{data}", "format": "wav"}}}}'))
    assert report.scenario.request.audio.seconds == 3


def test_an_image_that_the_paste_does_not_give_is_named():
    report = Report(asking_about('{"type": "image_url", "image_url": {"url": "data:image/png;base64,$B64"}}'))
    assert report.scenario.request.images.count == 1
    assert "of a guessed size" in report.notes


def test_helm_values():
    report = Report(
        "servingEngineSpec:\n  modelSpec:\n  - repository: vllm/vllm-openai\n    tag: v0.29.0\n    modelURL: org/m\n"
        "    replicaCount: 2\n    vllmConfig:\n      maxModelLen: 700\n      extraArgs: [--enforce-eager]\n"
    )
    server = report.server
    assert (server.image, server.model, server.max_model_len) == ("vllm/vllm-openai:v0.29.0", "org/m", 700)
    assert "replicaCount" in report.notes


@pytest.mark.parametrize("quotes", ['"""', "'''"])
def test_a_docstring_is_no_config(quotes):
    code = f"{quotes}\nShows the bug.\n\nmodel: org/other\ndtype: half\n{quotes}\nllm = LLM('org/m')"
    report = Report(f"```python\n{code}\n```")
    assert (report.server.model, report.server.args) == ("org/m", {})
    assert "launches" not in report.notes


def test_no_flag_that_is_cut_short_after_token_is_taken_for_a_secret():
    counts = [flag for flag in facts.ever(Sort.FLAG) if re.search(r"-token(s$|-threshold)", flag)]
    assert len(counts) > 4
    for flag in ["max_num_batch_token", *(re.sub(r"(?<=-token).*", "", each) for each in counts)]:
        found = harness.import_launch(io.BytesIO(f"vllm serve org/m --{flag} 2048".encode()))
        assert "secret" not in found.yaml, flag


@pytest.mark.parametrize(
    ("workers", "nodes"),
    [
        ("ray start --address=10.0.0.1:6379\n", 2),
        ("ssh b ray start --address a:6379\n" * 3, 4),
        ("for n in b c d; do ssh $n ray start --address a:6379; done\n", 4),
        ("ray start --address=a:6379 --num-gpus 2\n", 4),
        ("", None),
    ],
)
def test_nodes_are_counted_from_ray_start(workers, nodes):
    assert Report(f"```\nray start --head\n{workers}vllm serve org/m -tp 8\n```").server.nodes == nodes


@pytest.mark.parametrize("value", ["/x:${PATH:-}", "/x:$PATH", "/x${PATH:+:$PATH}"])
def test_a_search_path_is_never_cut_short(value):
    report = Report(f"docker run --entrypoint sh vllm/vllm-openai:v0.29.0 -c 'export PATH={value}; vllm serve org/m'")
    assert "PATH" not in report.server.env
    assert "PATH, since" in report.notes


def test_a_stated_version_takes_the_place_of_the_reporters_environment():
    report = Report("```\nvLLM Version: 0.27.1\n```\n/home/a/env/bin/vllm serve org/m")
    assert (report.server.vllm, report.server.venv) == ("0.27.1", None)
    assert "/home/a/env" in report.notes


@pytest.mark.parametrize("language", ["", "bash ", " "])
def test_a_command_on_the_line_of_its_fence(language):
    assert Report(f"```{language}vllm serve org/m \\\n  --max-model-len 700\n```").server.max_model_len == 700


def test_the_load_that_a_log_shows():
    logs = "".join(f"INFO Engine 000: Running: {count} reqs, GPU KV cache usage: 1%\n" for count in (3, 21, 0))
    report = Report(f"{LAUNCH}```\n{logs}```")
    assert (report.scenario.workload.concurrency, report.guessed_from("concurrency")) == (21, 6)


@pytest.mark.parametrize(("sentence", "count"), [("It dies with 5 images.", 5), ("We send 1400 images.", 1)])
def test_a_number_of_images_that_no_request_could_hold_is_not_taken(sentence, count):
    assert Report(f"{LAUNCH}\n{sentence}").scenario.request.images.count == count


def traceback_of(error, function="f"):
    return f'```\nTraceback (most recent call last):\n  File "/x/vllm/a.py", line 1, in {function}\n{error}\n```\n'


def test_of_two_different_failures_either_counts():
    report = Report(LAUNCH + traceback_of("IndexError: no", "first") + "Or:\n" + traceback_of("KeyError: 1", "second"))
    assert report.scenario.look_for is None
    assert "the logs on lines 5, 11 differ" in report.notes
    assert Report(LAUNCH + traceback_of("IndexError: no", "same") * 2).scenario.look_for.function == "same"


def test_an_error_of_the_host_inside_vllm_is_looked_for():
    error = "RuntimeError: CUDA error: the provided PTX was compiled with an unsupported toolchain."
    assert Report(LAUNCH + traceback_of(error)).scenario.look_for.kind == "host-error"


def test_a_failure_that_only_nccls_debug_output_shows_is_not_looked_for():
    error = "RuntimeError: NCCL error: unhandled cuda error\nh:1:1 NCCL WARN Cuda failure 'an illegal memory access was"
    assert Report(LAUNCH + traceback_of(f"{error} encountered'")).scenario.look_for is None


@pytest.mark.parametrize(("version", "temperature"), [("0.14.1", 0), ("0.15.0", None)])
def test_the_benchmark_was_greedy_in_older_releases(version, temperature):
    report = Report(f"vLLM {version}\n{LAUNCH}```\nvllm bench serve --num-prompts 9\n```")
    assert report.scenario.request.temperature == temperature


def test_a_request_beside_a_benchmark_is_mixed_with_it():
    parts = f"{LAUNCH}```\nvllm bench serve --num-prompts 9\n```\n%s\n```\n{HELLO}\n```"
    load, probe = Report(parts % "While that runs:").scenario.workload.mix
    assert (load["requests"], probe["max_tokens"]) == (9, 5)
    assert not Report(parts % "Afterwards:").scenario.workload.mix


@pytest.mark.parametrize(
    ("sentence", "seconds"),
    [
        ("It dies after 20 minutes of normal traffic.", 1200),
        ("It dies after running for about 2 hours.", 7200),
        ("It dies after days of use.", 14400),
        ("It times out after 10 minutes.", None),
    ],
)
def test_a_time_under_load(sentence, seconds):
    assert Report(f"{LAUNCH}\n{sentence}").scenario.workload.duration == seconds


def test_a_client_inside_a_sentence():
    report = Report(f"{LAUNCH}\nThen I run `lm_eval --tasks a --model_args num_concurrent=12` and it dies.")
    assert report.scenario.workload.concurrency == 12
    assert "#   script: [lm_eval" in report.yaml


def test_a_package_that_a_sentence_pins_is_offered_as_setup():
    assert re.search(
        r'#   - "?pip install transformers==5.4.0', Report(f"{LAUNCH}\nIt needs transformers==5.4.0.").yaml
    )


def test_the_word_after_a_flag_in_a_sentence_is_not_its_value():
    assert Report("org/Finch-9B dies with any --mm-processor-cache-gb, and with none.").server.args == {}


def test_a_model_in_the_reporters_working_folder():
    assert "now starts from the scenario's folder" in Report("vllm serve . --seed 1").notes


def test_a_model_without_its_organisation_is_guessed_with_a_caution():
    report = Report("Finch-9B-Chat dies with `--max-model-len 700`.")
    assert (report.server.model, report.server.max_model_len) == ("Finch-9B-Chat", 700)
    assert "put its organisation before it" in report.notes


def test_the_list_of_routes_in_a_log_says_nothing_of_the_request():
    routes = "".join(f"INFO Route: /v1/{each}, Methods: POST\n" for each in ("chat/completions", "embeddings"))
    assert Report(f"{LAUNCH}```\n{routes}```").scenario.request.goes_to.name == "completions"


@pytest.mark.parametrize(("between", "concurrency"), [("\n", 1), (" &\n", 3)])
def test_a_request_that_is_pasted_three_times_is_sent_three_times(between, concurrency):
    workload = Report(f"{LAUNCH}```\n{between.join([HELLO] * 3)}\n```").scenario.workload
    assert (workload.requests, workload.concurrency) == (3, concurrency)


def test_a_long_prompt_that_is_sent_again_may_hit_the_cache():
    long = HELLO.replace("Hi", "Hi " * 300)
    assert Report(f"{LAUNCH}```\n{long}\n{long}\n```").scenario.request.repeat_prompt


@pytest.mark.parametrize(
    ("code", "named"),
    [
        (f"timeout 0.5 {HELLO}", "`timeout`"),
        (f"{HELLO} --max-time 1", "--max-time"),
        (f"{HELLO} -N | head -3", "`head`"),
        (f"{HELLO} -H 'X-data-parallel-rank: 1'", "the header X-data-parallel-rank"),
        ("vllm bench serve --num-warmups 500 --seed 7", "--num-warmups, --seed"),
        ("pkill -STOP -f EngineCore", "`pkill ...`"),
        ("nvidia-smi -c 3", "`nvidia-smi ...`"),
        ("for i in 1 2; do python c.py --url http://localhost:1 & done", "the loop, pipe or other commands around"),
        (HELLO.replace("completions", "completions/render"), "cannot call /completions/render"),
    ],
)
def test_the_rest_of_a_command_is_named(code, named):
    assert named in Report(f"{LAUNCH}```\n{code}\n```").notes


@pytest.mark.parametrize(
    "code",
    [
        "curl -u admin:Sekret1 https://example.org/a.sh -o a.sh",
        "wandb login Sekret1",
        "echo Sekret1 | docker login --password-stdin",
        "sshpass -p Sekret1 scp a b",
        "aws configure set aws_secret_access_key Sekret1",
        'echo "machine h login me password Sekret1" > ~/.netrc',
    ],
)
def test_no_command_of_a_container_shows_its_password(code):
    report = Report(f"docker run --entrypoint bash vllm/vllm-openai:v0.29.0 -c '{code}; vllm serve org/m'")
    assert "Sekret" not in report.yaml
    assert "may hold a credential" in report.yaml


def test_a_client_keeps_other_addresses_and_loses_its_keys():
    options = "-k Sekret1 --auth=bob:Sekret2 --url http://box:8000 --image https://example.org:8443/a.png"
    report = Report(f"{LAUNCH}```\n{HELLO}\npython c.py {options}\n```")
    assert "Sekret" not in report.yaml
    assert '"{url}", "--image", ' in report.yaml
    assert "https://example.org:8443/a.png" in report.yaml


@pytest.mark.parametrize(
    "sentence", ["After upgrading from 0.25.0 to 0.27.1 it crashes.", "Seen on vLLM v0.27.1 (worked in 0.25.0)."]
)
def test_of_two_versions_the_one_that_fails_is_taken(sentence):
    assert Report(f"{LAUNCH}\n{sentence}").server.vllm == "0.27.1"


def test_a_quoted_error_does_not_hide_wrong_output():
    scenario = Report(f"{LAUNCH}\nThe output is junk. Earlier I saw `ValueError: this is too large`.").scenario
    assert (scenario.look_for, bool(scenario.checks.degenerate)) == (None, True)


def test_two_servers_with_different_connectors_are_no_pair():
    assert not Report(half("kv_both", 1) + half("kv_both", 2).replace("Nixl", "Offloading")).server.is_pair


def test_settings_in_a_table():
    server = Report("| setting | value |\n|---|---|\n| model | org/Finch-9B |\n| max_model_len | 900 |").server
    assert (server.model, server.max_model_len) == ("org/Finch-9B", 900)


def test_a_loop_that_waits_now_and_then_has_a_guessed_concurrency():
    report = Report(f"{LAUNCH}```\nfor i in $(seq 99); do {HELLO} & if (( i % 9 == 0 )); then wait; fi; done\n```")
    assert (report.scenario.workload.requests, report.guessed_from("concurrency")) == (99, 5)


def test_a_flag_that_is_turned_round_is_named():
    assert "for --disable-log-requests" in str(Report("vllm serve org/m --disable-log-requests").notes)


def test_no_check_is_guessed_that_the_request_cannot_have():
    paste = LAUNCH + "```\ncurl localhost:8000/v1/audio/transcriptions -F file=@a.wav\n```\nThe response is empty."
    report = Report(paste)
    assert (report.scenario.checks.degenerate, "`checks` is empty" in str(report.notes)) == (False, True)


@pytest.mark.parametrize(
    ("model", "words", "medium"),
    [("org/sees", "", "images"), ("org/whisper-9", "", "audio"), ("org/sees", "We send it a video.", None)],
)
def test_a_frame_that_serves_every_medium_adds_only_one_that_fits(model, words, medium):
    frame = '  File "/lib/vllm/multimodal/cache.py", line 3, in get\n    step()\n'
    log = f"```\nTraceback (most recent call last):\n{frame}KeyError: 7\n```"
    report = Report(f"{words}\n```\nvllm serve {model}\n```\n{log}")
    assert [key for key in ("images", "audio") if getattr(report.scenario.request, key)] == [medium] * bool(medium)
    assert ("line 1 speaks of a video" in str(report.notes)) == bool(words)


@pytest.mark.parametrize(
    "caption",
    [
        "It doesn't happen like this\uff1a",
        "I cannot reproduce it with:",
        "There is no problem with:",
        "**Correct output:**",
    ],
)
def test_a_launch_with_which_it_is_said_not_to_happen_is_not_taken(caption):
    assert Report(f"{caption}\n```\nvllm serve org/good\n```\n\n{LAUNCH}").server.model == "org/m"


def test_a_setting_that_is_commented_out_in_a_call_is_named():
    found = Report('```\nllm = LLM(\n  model="org/m",\n#    enforce_eager=True,\n)\n```')
    assert "the text on line 4" in found.yaml


def test_steps_in_backticks_stay_in_the_container_that_one_has_entered():
    steps = ["`docker run -it --device /dev/kfd rocm/vllm:9 bash`", "- [ ] `vllm serve org/m -tp 2`"]
    server = Report("\n\n".join(steps)).server
    assert (server.image, list(server.container.devices)) == ("rocm/vllm:9", ["/dev/kfd"])


@pytest.mark.parametrize(
    ("line", "platform"),
    [
        ("ROCM used to build PyTorch   : 6.4.1", "rocm"),
        ("INFO 01-01 00:00:00 [__init__.py:1] Automatically detected platform tpu.", "tpu"),
        ("GPU: 8 x AMD MI355X", "rocm"),
        ("INFO 01-01 00:00:00 [cpu_model_runner.py:1] Starting to load", "cpu"),
        ("We have the vLLM Ascend plugin.", "ascend"),
        ("ROCM Version                 : Could not collect", None),
    ],
)
def test_a_report_from_other_hardware_says_so(line, platform):
    notes = str(Report(f"```\nvLLM Version: 0.29.0\n{line}\n```\n{LAUNCH}").notes)
    assert re.findall(r"vLLM is for (\w+) \(line 3\)", notes) == [platform] * bool(platform)


@pytest.mark.parametrize("gap", ["...", "- ...", "\u2026"])
def test_a_gap_in_a_manifest_is_named_and_loses_nothing_around_it(gap):
    service = "services:\n  llm:\n    image: vllm/vllm-openai:v0.29.0\n"
    report = Report(
        f"{service}    environment:\n      {gap}\n      - VLLM_A=1\n    command:\n      {gap}\n      - org/m\n"
    )
    assert (report.server.model, report.server.env) == ("org/m", {"VLLM_A": "1"})
    assert re.findall(r"left something out on line (\d)", str(report.notes)) == ["5", "8"]


def test_the_advice_in_an_error_of_pytorch_is_no_variable_of_the_report():
    assert "CUDA_LAUNCH" not in Report(f"{LAUNCH}For debugging consider passing CUDA_LAUNCH_BLOCKING=1").yaml


def test_a_long_script_with_comprehensions_is_no_shell():
    function = "def f(rows):\n    return [\n        g(row)\n        for row in rows\n    ]\n"
    report = Report(f'```\n{function * 200}llm = LLM(model="org/m")\n```')
    assert (report.server.model, "not valid shell" in report.yaml) == ("org/m", False)


@pytest.mark.parametrize("loop", ["for i in 1 2 3; do", "for i in 1 2 3\n# each\ndo", "for i in 1 2 \\\n 3\ndo"])
def test_a_shell_loop_is_read_wherever_its_do_stands(loop):
    assert Report(f"{LAUNCH}```\n{loop}\n  {HELLO}\ndone\n```").scenario.workload.requests == 3


@pytest.mark.parametrize("prompts", ["text", "[text]"])
def test_an_offline_prompt_from_a_chat_template_becomes_that_chat(prompts):
    script = f"""```
llm = LLM(model="org/m")
chat = [{{"role": "user", "content": "Hi"}}]
text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, enable_thinking=False)
llm.generate({prompts}, SamplingParams(max_tokens=5))
```"""
    request = Report(script).scenario.request
    assert (list(request.messages), request.max_tokens) == ([{"role": "user", "content": "Hi"}], 5)
    assert request.extra_body == {"add_generation_prompt": True, "chat_template_kwargs": {"enable_thinking": False}}
    assert "does not give all of it" in Report(script.replace(f"({prompts},", '(text + "So",')).yaml


@pytest.mark.parametrize("fence", ["```", ""])
def test_a_tag_in_a_prompt_is_text(fence):
    prompt = "Fix <code>a<br>b</code>"
    paste = f"""{LAUNCH}{fence}\ncurl localhost:8000/v1/completions -d '{{"prompt": "{prompt}"}}'\n{fence}"""
    assert Report(paste).scenario.request.prompt == prompt


def test_a_tag_on_a_line_of_its_own_in_a_code_block_is_text_too():
    script = '```\nllm = LLM(model="org/m")\nllm.generate("""Fix\n<code>\na\n</code>\n""")\n```'
    assert Report(script).scenario.request.prompt == "Fix\n<code>\na\n</code>\n"
    assert "output on line 5," in Report(f"{LAUNCH}```\n<think>\n```").yaml


@pytest.mark.parametrize(("title", "is_said"), [("Tool calls lose a digit", True), ("Tool calls crash it", False)])
def test_a_bug_that_no_check_sees_is_said_to_pass(title, is_said):
    assert ("what a reply holds (line 1), which no check" in str(Report(f"# {title}\n{LAUNCH}").notes)) == is_said


def test_a_refusal_that_is_quoted_in_one_line_is_looked_for_as_a_log_has_it():
    error = "`pydantic_core.ValidationError: 1 validation error for SpeculativeConfig Value error, It has no heads.`"
    assert Report(LAUNCH + error).scenario.look_for.message == "It has no heads"


def test_one_error_with_and_without_its_frames_is_still_looked_for():
    frames = 'File "/lib/vllm/a.py", line 2, in norm\n    step()\n'
    paste = f"{LAUNCH}It says:\n```\nKeyError: 'the size'\n```\nIn full:\n```\n{frames}KeyError: 'the size'\n```"
    assert Report(paste).scenario.look_for.exception == "KeyError"


def test_a_placeholder_of_several_words_is_one_word():
    server = Report("docker run -e VLLM_A={your own} vllm/vllm-openai:v0.29.0 org/m --seed 3").server
    assert (server.model, server.args, server.env) == ("org/m", {"seed": 3}, {})


def test_a_container_of_another_program_is_named():
    assert "`docker run ...` (line 5)" in Report(f"{LAUNCH}```\ndocker run -d redis:7 redis-server\n```").yaml


def traceback_through(*frames):
    log = "".join(f'  File "/lib/vllm/{file}", line 3, in {name}\n    step()\n' for file, name in frames)
    return f"Traceback (most recent call last):\n{log}KeyError: 7\n"


def test_only_a_failure_at_boot_needs_no_media():
    at_boot = traceback_through(("async_llm.py", "from_vllm_config"), ("multimodal/registry.py", "create_processor"))
    assert not Report(f"{LAUNCH}```\n{at_boot}```").scenario.request.images
    later = traceback_through(("core.py", "run_busy_loop"), ("multimodal/cache.py", "get_item"))
    survived = traceback_through(("loader.py", "load_model"))
    assert Report(f"{LAUNCH}```\n{survived}INFO: Application startup complete.\n{later}```").scenario.request.images


def test_a_launch_is_not_put_together_from_words_that_only_look_like_its_parts():
    paste = "With FP8/NVFP4 on org/big-7b (--tool-call-parser hermes), NODE_RANK=1 dies in\n"
    server = Report(paste + "```\nx = torch.ones(4, dtype=torch.float16)\n```").server
    assert (server.model, server.args) == ("org/big-7b", {"tool-call-parser": "hermes"})
    assert Report("We load org/big-7b.\n\nvllm serve --model /path/to/big-7b").server.model == "org/big-7b"


def test_a_least_version_of_a_package_is_a_setup_and_a_listed_one_is_none():
    found = Report(f"[pip3] torch==2.10.0\n\nIt needs `transformers>=5.5.0`.\n{LAUNCH}").yaml
    assert re.findall(r'#   - "(.*)"', found) == ["pip install 'transformers>=5.5.0'"]


@pytest.mark.parametrize(
    ("sentence", "is_looked_for"),
    [
        ("With TP=1 it fails:", False),
        ("With `--max-model-len 4096` the error is another:", False),
        ("With TP=2 it fails:", True),
        ("With TP=1 and with TP=2 it fails:", True),
        ("It fails:", True),
    ],
)
def test_the_error_of_a_launch_with_other_settings_is_not_looked_for(sentence, is_looked_for):
    log = traceback_through(("core.py", "step"))
    report = Report(f"{sentence}\n\n```\n{log}```\n```\nvllm serve org/m -tp 2 --max-model-len 8192\n```")
    assert bool(report.scenario.look_for) == is_looked_for
    assert ("line 4 is of a launch with another --" in str(report.notes)) != is_looked_for


@pytest.mark.parametrize(
    "start", ["- #12345:", "#12345 -", "PR #12345,", "Related: #12345", "* https://github.com/a/b/issues/12345"]
)
def test_nothing_is_guessed_from_the_title_of_another_issue(start):
    words = "incorrect results with 32 concurrent requests on vLLM 0.27.1"
    assert "a guess" not in Report(f"{LAUNCH}{start} {words}").yaml
    assert Report(f"{LAUNCH}Unlike #12345, {words}").yaml.count("a guess") == 3


def test_the_batch_size_of_a_training_job_is_no_load():
    assert Report(f"{LAUNCH}We run `sft.py --global_batch_size 16`.").scenario.workload.concurrency == 1
    assert Report(f"{LAUNCH}It dies at batch size 16.").scenario.workload.concurrency == 16


@pytest.mark.parametrize(
    ("lengths", "words", "shown"),
    [([900, 70, 300], "", "prompt_tokens: {min: 70, max: 900}"), ([900], "It dies under load.", "prompt_tokens: 900")],
)
def test_a_ladder_over_the_load_keeps_the_lengths_of_the_dump(lengths, words, shown):
    new = "".join(f"NewRequestData(req_id=a{n},prompt_token_ids_len={n},num_computed_tokens=0), " for n in lengths)
    dump = f"ERROR Dumping scheduler output: SchedulerOutput(scheduled_new_reqs=[{new}])"
    report = Report(f"{words}\n{LAUNCH}```\n{dump}\n{traceback_through(('core.py', 'run_busy_loop'))}```")
    assert list(report.scenario.ladder) == ["concurrency"]
    assert yaml.safe_load(shown).items() <= yaml.safe_load(report.yaml)["request"].items()


@pytest.mark.parametrize(
    ("words", "is_set"),
    [
        ("resolves the hang", False),
        ("prevents the crash", False),
        ("makes the error go away", False),
        ("solved it", False),
        ("does not resolve the hang", True),
        ("has not solved it", True),
    ],
)
def test_a_flag_that_is_said_to_mend_it_is_not_guessed(words, is_set):
    assert ("enforce-eager" in Report(f"Serving org/big-7b.\n\n`--enforce-eager` {words}.").server.args) == is_set


def test_an_error_outside_any_log_is_only_a_guess_and_hides_no_caution():
    report = Report(f"# A tool call is empty\n{LAUNCH}\nTypeValidationError: that is no call")
    assert (report.guessed_from("look_for"), "which no check sees" in str(report.notes)) == (6, True)
    assert "a guess" not in Report(f"{LAUNCH}ERROR 01-01 00:00:00 [a.py:1] KeyError: that is no call").yaml


@pytest.mark.parametrize(
    ("words", "caution"),
    [
        ("Stream to `/v1/realtime`.", "line 4 speaks of /v1/realtime, and the scenario sends nothing there"),
        ("We have EAGLE3 on.", "line 4 speaks of EAGLE3, and the server has no `speculative`"),
        ("It runs on 2 nodes.", "seems to span several nodes"),
    ],
)
def test_what_the_report_needs_and_the_scenario_lacks_gets_a_caution(words, caution):
    launch = LAUNCH.replace("org/m", "org/m -tp 2")
    assert caution in str(Report(launch + words).notes)
    assert not Report(launch).notes


def test_the_words_for_many_blank_replies():
    scenario = Report(f"{LAUNCH}After several calls (twenty or more times) it gives only exclamation marks.").scenario
    assert (scenario.workload.requests, scenario.checks.degenerate) == (20, True)


def test_the_offline_benchmark_sends_all_its_prompts_at_once():
    report = Report("vllm bench throughput --model=org/big-7b --num-prompts=50 --input-len 30 --max-num-seqs=9")
    request, workload = report.scenario.request, report.scenario.workload
    assert (request.prompt_tokens, request.temperature, workload.concurrency) == (30, 1.0, 50)
    assert (report.server.args, "of the benchmark" in report.yaml) == ({"max-num-seqs": 9}, False)


DOCKERFILE = """```
FROM vllm/vllm-openai:v0.29.0
RUN --mount=type=cache,target=/c apt-get update \\
    && apt-get install -y ffmpeg
COPY a.py /b.py
RUN pip install soundfile
```
"""


def test_a_dockerfile_stands_in_for_the_image_that_it_builds():
    report = Report(f"{DOCKERFILE}```\ndocker run vllm-mine org/m\n```")
    assert (report.server.image, report.guessed_from("image")) == ("vllm/vllm-openai:v0.29.0", 2)
    assert not report.server.setup
    turned_on = Report.checked(re.sub(r"(?m)^  # (setup:|  - )", r"  \1", report.yaml))
    steps = [" ".join(each.split()) for each in turned_on.server.setup]
    assert steps == ["apt-get update && apt-get install -y ffmpeg", "pip install soundfile"]
    assert "the code or output on line 5," in report.yaml


@pytest.mark.parametrize(
    ("before", "image"),
    [
        (DOCKERFILE, "vllm/vllm-openai:v0.28.0"),
        (f"This fixes it:\n{DOCKERFILE}", "me/vllm:1"),
        (DOCKERFILE.replace("COPY a.py /b.py", "FROM scratch"), "me/vllm:1"),
        (DOCKERFILE.replace("vllm/vllm-openai:v0.29.0", "ubuntu"), "me/vllm:1"),
    ],
)
def test_any_other_dockerfile_is_only_named(before, image):
    report = Report(f"{before}```\ndocker run {image} org/m\n```")
    assert (report.server.image, "setup" in report.yaml) == (image, False)


def test_prose_past_the_limit_is_named_and_not_guessed_from():
    report = Report(LAUNCH + ("and so on " * 100 + "\n") * 101 + "It hangs.")
    assert ("a guess" in report.yaml, "the text on lines 4-105," in report.yaml) == (False, True)
