"""When a fatal error in the log ends the wait for a silent server."""

from types import SimpleNamespace

import pytest

from harness.base.redact import Redactor
from harness.probe.postmortem import FatalErrorWatch, Postmortem
from harness.runtime.log import Log

FATAL = b"WorkerProc hit an exception.\nAttributeError: no drafter\n"


@pytest.fixture
def log(tmp_path):
    log = Log(tmp_path / "server.log", Redactor(()))
    yield log
    log.close()


@pytest.fixture
def errors(log):
    liveness = SimpleNamespace(instance=SimpleNamespace(sync_log=lambda: None))
    return FatalErrorWatch(Postmortem(liveness, log, since=0, tick=lambda: None))


def test_vllm_gets_a_few_seconds_from_the_error_to_shut_down_by_itself(log, errors):
    assert not errors.is_stuck(0)
    log.write(FATAL)
    assert [errors.is_stuck(now) for now in (100, 105, 107)] == [False, False, True]


def test_an_error_that_is_not_fatal_does_not_end_the_wait(log, errors):
    log.write(b"ValueError: a bad request\n")
    assert [errors.is_stuck(now) for now in (0, 100)] == [False, False]


@pytest.mark.parametrize(("looks_with_progress", "stuck"), [(1, True), (2, False)])
def test_an_error_counts_until_the_server_has_surely_worked_after_it(log, errors, looks_with_progress, stuck):
    log.write(FATAL)
    for _ in range(looks_with_progress):
        errors.note_progress()
    assert [errors.is_stuck(now) for now in (0, 100)] == [False, stuck]
