"""Logs as people paste them: behind other loggers, broken by a terminal, cut off, and inside an issue."""

import json

import pytest

from tests.logs.test_explain import (
    CRASH,
    DISGUISES,
    ILLEGAL,
    ROOT,
    SERVED,
    by,
    each_line,
    explain,
    root,
    traceback,
)

BARE = traceback("rotate", "IndexError: no")
CLIENT = 'Traceback (most recent call last):\n  File "ask.py", line 3, in <module>\n    ask()\nopenai.APIError: 500\n'


def fenced(*logs):
    return "".join(f"Some words.\n\n```\n{log}```\n\n" for log in logs)


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_prefix_is_found_without_any_of_vllms_own(disguise):
    cause = explain(DISGUISES[disguise](traceback("rotate", "AssertionError", "assert n > 0")))
    assert (cause.exception, cause.function, cause.message) == ("AssertionError", "rotate", "assert n > 0")
    assert cause.excerpt == traceback("rotate", "AssertionError", "assert n > 0").strip()


@pytest.mark.parametrize("prefix", ["2026-01-02T03:04:05Z ", "web-1  | ", "[rank3]: ", "Jan  2 03:04:05 box sh[1]: "])
def test_one_line_is_enough_for_a_prefix_that_is_no_sentence(prefix):
    assert root(f"{prefix}KeyError: 1") == ("python-exception", "KeyError", None)


@pytest.mark.parametrize("prefix", ["{}: ", "[rank{}]: ", "03:04:05 node{} | "])
def test_a_prefix_tells_interleaved_writers_apart(prefix):
    other = traceback("reduce", "RuntimeError: Connection reset by peer")
    pairs = zip(BARE.splitlines(), other.splitlines(), strict=True)
    assert root("".join(f"{prefix.format(n)}{line}\n" for pair in pairs for n, line in enumerate(pair))) == ROOT


def test_another_loggers_level_counts_on_lines_that_differ_in_their_words():
    def logged(level, name):
        return each_line(lambda line: f"2026-01-02 03:04:05 [{level}] [{name}] {line}")

    warned = logged("WARNING", "app")("CUDA error: out of memory was handled")
    assert root(warned + logged("ERROR", "vllm.core")(BARE)) == ROOT


@pytest.mark.parametrize("width", range(70, 110, 3))
def test_lines_that_a_terminal_broke_are_joined(width):
    message = "the index is out of range " * 5 + "here"
    log = by("EngineCore", traceback("rotate_every_position", f"IndexError: {message}"))
    broken = "".join(line[n : n + width] + "\n" for line in log.splitlines() for n in range(0, len(line), width))
    assert explain(broken) == explain(log)


@pytest.mark.parametrize(
    "prose",
    [
        "I get a CUDA error after an hour.",
        "# [Bug]: CUDA error: an illegal memory access was encountered",
        "On 0.29.0 the server stops with a Segmentation fault",
        "Segmentation fault happens with two GPUs",
        "- `CUDA error: misaligned address`",
        "| 4096 | CUDA error |",
        "The log says `EngineCore encountered a fatal error`.",
        "In run 2 it gives ValueError: no",
        "Is CUDA available : True\nVulnerability Mds: Not affected\nCUDA_MODULE_LOADING=LAZY",
    ],
)
def test_prose_is_no_failure(prose):
    assert explain(prose).kind == "none"
    assert root(f"{prose}\n{fenced(BARE)}{prose}\n") == ROOT


@pytest.mark.parametrize(
    "line", ["run.sh: line 3: 71 Segmentation fault (core dumped) vllm serve a", "!!!!!!! Segfault encountered !!!!!!!"]
)
def test_a_programs_own_words_are_no_prose(line):
    assert explain(line).kind == "segfault"


ISSUES = {
    "the client's traceback": fenced(BARE, CLIENT),
    "a log of a version that works": fenced(BARE, "INFO:     Application startup complete.\n" + SERVED),
    "a clean shutdown first": fenced("INFO:     Shutting down FastAPI HTTP server.\n", BARE),
    "the exception as a title": "IndexError: no\n" + fenced(by("EngineCore", BARE)) + "IndexError: no\n",
    "another exception in the text": fenced(BARE) + "TypeError: was what 0.28 gave\n",
    "fences on the log's own lines": f"```{BARE.strip()}```\nThanks\n",
    "a cut-off echo": BARE + "Process EngineCore:\n" + BARE[: BARE.index("layer")],
    "an error of the clean-up": BARE
    + "INFO:     Shutting down\nProcess SpawnProcess-1:\n"
    + traceback("x", "OSError: 1"),
    "an error after the engine's loop ended": BARE.replace("in run", "in run_engine_loop")
    + traceback("x", "OSError: 1"),
    "Ray's counts": each_line(lambda line: f"(Actor(a) pid=3) {line} [repeated 2x across cluster]")(BARE),
}


@pytest.mark.parametrize("name", ISSUES)
def test_the_servers_whole_traceback_wins_over(name):
    assert (root(ISSUES[name]), explain(ISSUES[name]).message) == (ROOT, "no")


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("vllm serve: error: unrecognized arguments: --x", "config-error"),
        ("python3: No module named vllm", "host-error"),
    ],
)
def test_a_refused_command_is_found_behind_a_prefix(line, kind):
    assert explain(f"vllm-1  | {line}").kind == kind


def test_a_line_that_another_process_slips_in_is_not_the_rest_of_a_frame():
    log = by("EngineCore", BARE).replace("in rotate\n", "in rotate\nbox:1:1 [0] NCCL INFO Connected\n")
    assert root(log) == ROOT


def test_a_kernel_without_a_file_is_no_markup():
    assert (
        explain("<unknown>:0: unknown: block: [0,0,0], thread: [1,0,0] Assertion `x` failed.").kind
        == "device-side-assert"
    )


def test_a_paste_without_its_indentation_is_not_taken_for_a_broken_one():
    log = traceback("rotate_every_position_of_the_draft", "IndexError: no")
    assert root(each_line(str.strip)(log))[2] == "rotate_every_position_of_the_draft"


def test_even_an_echo_says_more_than_the_first_line_of_a_traceback():
    assert root(traceback("get", "EOFError: no") + "Traceback (most recent call last):")[1] == "EOFError"


def test_a_quoted_fault_does_not_hide_its_traceback():
    assert root(f"{ILLEGAL}\n" + fenced(traceback("attend", ILLEGAL)))[2] == "attend"


def test_the_environment_does_not_finish_a_cut_off_traceback():
    assert root(BARE[: BARE.index("IndexError")] + "OS: Ubuntu\nVersions\n") == ("unknown", None, "rotate")


def test_a_prefix_is_learnt_deep_in_a_long_log():
    assert root(DISGUISES["a logger of its own"](SERVED * 700 + CRASH)) == ROOT


@pytest.mark.parametrize(
    ("function", "error"),
    [
        ("rotate", "IndexError: index 512 is out of bounds"),
        ("handle", "vllm.v1.engine.exceptions.EngineDeadError: see above"),
        ("wait", "RuntimeError: Engine core initialization failed."),
    ],
)
def test_an_echo_that_is_cut_off_anywhere_never_beats_a_whole_traceback(function, error):
    whole = by("EngineCore", traceback("rotate", "IndexError: index 512 is out of bounds"))
    for end in range(1, len(error)):
        cause = explain(whole + traceback(function, error[:end]).rstrip())
        assert (cause.function, cause.message) == ("rotate", "index 512 is out of bounds"), error[:end]


@pytest.mark.parametrize("start", ['time="2026-02-03T11:05:40Z" level=error', "web-1  | level=info"])
def test_logfmt(start):
    cause = explain(each_line(lambda line: f"{start} msg={json.dumps(line)} model=qwen")(BARE))
    assert (cause.exception, cause.function, cause.message) == ("IndexError", "rotate", "no")
