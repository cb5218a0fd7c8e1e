"""What a log shows of a server that did not die: a hang, and a request that failed."""

import io

import pytest

from harness.logs.reader import read_log
from tests.logs.test_explain import CRASH, ROOT, SERVED, by, explain, root, traceback

WAITED = by("EngineCore", "No available shared memory broadcast block found in 60 seconds.", "INFO")
READY = "INFO:     Application startup complete.\n"
FAILED = SERVED.replace("200 OK", "500 Internal Server Error")
REJECTED = by("EngineCore", "The grammar rejected a token of cmpl-0123abcd-0")
GAVE_UP = by("APIServer", "Request cmpl-0123abcd failed with an internal error during generation")


def stats(generation=0.0, running=2, cache=5.0):
    speeds = f"Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {generation} tokens/s"
    return by("APIServer", f"{speeds}, Running: {running} reqs, Waiting: 0 reqs, GPU KV cache usage: {cache}%", "INFO")


STALLS = {
    "minutes of waiting": (WAITED * 2, "hang"),
    "no tokens and a wait": (stats(9.5) + stats() + WAITED, "hang"),
    "no tokens for long": (stats() * 3, "hang"),
    "new streams get their 200": (stats() + WAITED + SERVED, "hang"),
    "at the end of a long log": (SERVED * 1000 + stats() * 3 + SERVED * 1000, "hang"),
    "the user then stops it": (WAITED * 3 + "Shutting down FastAPI HTTP server\nKeyboardInterrupt\n", "hang"),
    "one slow step": (stats() * 2, "none"),
    "two ranks wait for one minute": (WAITED + WAITED.replace("pid=5", "pid=6"), "none"),
    "a long prefill": (stats(cache=1.0) + stats(cache=2.0) + stats(cache=3.0), "none"),
    "an idle server": (stats(running=0) * 9, "none"),
    "a slow start": (WAITED * 5 + READY, "none"),
    "a recovery": (stats() + WAITED * 2 + SERVED * 1000 + stats(9.5) + SERVED * 1000, "none"),
    "a crash in the end": (WAITED * 3 + CRASH, "python-exception"),
}


@pytest.mark.parametrize("name", STALLS)
def test_a_hang_is_a_stall_that_the_log_ends_in(name):
    log, kind = STALLS[name]
    assert explain(log).kind == kind


def test_a_hang_says_what_shows_it():
    cause = explain(stats() + WAITED * 2)
    assert cause.message == "no tokens with 2 running and 0 waiting, and one process waited 2 min for another"
    assert len(cause.excerpt.splitlines()) == 3


@pytest.mark.parametrize("log", [WAITED * 3, FAILED])
def test_a_run_does_not_take_a_symptom_from_the_log(log):
    reading = read_log(io.BytesIO(log.encode()))
    assert (reading.cause().kind, reading.fatal) == ("none", False)


@pytest.mark.parametrize(
    "log",
    [
        REJECTED + GAVE_UP + FAILED,
        SERVED + REJECTED + GAVE_UP,  # a stream
        REJECTED + FAILED + SERVED,
        REJECTED + SERVED + by("APIServer", "Cannot abort cmpl-99999999") + GAVE_UP + FAILED,
        by("APIServer", "Cannot import the kernels") + READY + REJECTED + FAILED,
        SERVED * 1000 + REJECTED + GAVE_UP + FAILED + SERVED * 1000,
    ],
    ids=range(6),
)
def test_a_failed_request_has_its_first_error_line(log):
    reading = read_log(io.BytesIO(log.encode()))
    assert explain(log) == reading.cause()
    assert (reading.cause().kind, reading.cause().message) == (
        "unknown",
        "The grammar rejected a token of cmpl-0123abcd-0",
    )
    assert reading.cause_of_death().kind == "none"


@pytest.mark.parametrize("order", [1, -1])
def test_a_failed_request_keeps_its_traceback_though_others_are_served(order):
    log = "".join([FAILED, by("APIServer", traceback("parse", "KeyError: 1"))][::order]) + SERVED
    assert root(log) == ("python-exception", "KeyError", "parse")
    assert root(log + CRASH) == ROOT


def test_a_500_without_a_cause_is_still_a_failure():
    assert (explain(FAILED).kind, explain(REJECTED + SERVED).kind) == ("unknown", "none")
