"""Which lines of a log are posted."""

import pytest

import harness
from harness.public.captured import safe_start
from harness.public.door import Door
from tests.support import ROOT

REPLAY = {"workload": {"replay": "chats.jsonl"}}
REAL_LOGS = sorted((ROOT / "tests/logs/real").glob("*.log"))
PREFIX = "(APIServer pid=7) INFO 01-02 03:04:05 [logger.py:1] "


@pytest.mark.parametrize("file", REAL_LOGS, ids=lambda file: file.stem)
@pytest.mark.parametrize("scenario", [{}, REPLAY], ids=["typed", "replayed"])
def test_the_public_lines_of_a_real_log_show_the_same_failure(file, scenario, tmp_path):
    (public := tmp_path / "public.log").write_text(Door(scenario).log(file.read_text()).text)
    whole, posted = harness.explain(file), harness.explain(public)
    assert (whole is None) == (posted is None)
    if whole:
        assert (posted.exception, posted.function) == (whole.exception, whole.function)


def test_logged_requests_and_unknown_lines_are_left_out_and_counted():
    lines = [
        f"{PREFIX}Loading weights took 2.1 seconds",
        "hello from a wrapper",
        "INFO:     Application startup complete.",
        f"{PREFIX}Received request cmpl-1: prompt: 'my name is",
        "Ada', params: SamplingParams(n=1)",
        'INFO:     127.0.0.1:1 - "POST /v1/completions HTTP/1.1" 200 OK',
    ]
    log = Door({}).log("\n".join(lines))
    assert log.text.split("\n") == [lines[0], "[1 line left out]", lines[2], "[3 lines left out]"]
    assert log.left_out == 4


@pytest.mark.parametrize(
    ("message", "posted"),
    [
        ("index out of range in self", None),
        ("CUDA error: an illegal memory access was encountered", None),
        ("index 512 is out of bounds for dimension 0 with size 512", None),
        ("invalid value: the cat of Ada", "invalid value: [private]"),
        ("no such account 4111111111111111", "no such [private]"),
        (f"invalid key 0x{'4c' * 32}", "invalid key [private]"),
        ("invalid code 482913", "invalid code [private]"),
        ("maximum context length is 8192 tokens", None),
        ("invalid token ids [9906, 856, 836, 374]", "invalid token ids [9906, 856, [private]"),
    ],
)
def test_a_message_that_may_quote_a_request_ends_at_its_first_unknown_word(message, posted):
    assert safe_start(message) == (posted or message)


@pytest.mark.parametrize("start", [[], [f"{PREFIX}Starting vLLM server on http://127.0.0.1:8000"]])
def test_no_request_is_posted_from_a_server_whose_access_log_is_off(start):
    dump = "Dumping scheduler output for model execution: SchedulerOutput(req_id=order-of-ada, stop=['Ada:'])"
    log = Door(REPLAY).log("\n".join([*start, f"{PREFIX.replace('INFO', 'ERROR')}{dump}"]))
    assert "ada" not in log.text.lower()


@pytest.mark.parametrize("file", ["/srv/acme/vllm/billing.py", "/usr/lib/python3/site-packages/acme/billing.py"])
def test_a_traceback_that_a_customer_has_pasted_is_not_posted(file):
    pasted = [f'  File "{file}", line 12, in charge', '    db.connect("hunter2")', "acme.PayrollError: no"]
    log = Door(REPLAY).log("\n".join(f"{PREFIX.replace('INFO', 'WARNING')}{line}" for line in pasted))
    assert (log.text, log.left_out) == ("[3 lines left out]", 3)


@pytest.mark.parametrize(
    "line",
    [
        "[rank0]:[E102 03:04:05.1 ProcessGroupNCCL.cpp:2271] failure detected by watchdog at work sequence id: 7",
        '  File "<unknown>", line 0, in swap_blocks_batch(at::Tensor const&, long)',
    ],
    ids=["nccl", "frame"],  # pytest puts the id in a variable, and the values of the shell are hidden
)
def test_a_native_error_is_posted(line):
    assert Door({}).log(f"Application startup complete\n{line}").text.endswith(line)


def test_the_requests_of_a_script_count_as_captured():
    assert Door({"workload": {"steps": [{"script": ["./load.sh"]}]}}).captured
