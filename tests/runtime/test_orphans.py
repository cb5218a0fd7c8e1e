"""Which containers a run may take for orphans. tests/real/test_docker.py removes real ones."""

from types import SimpleNamespace

import pytest

from harness.records.environment import Host
from harness.runtime.docker.containers import Starter, left_behind

THIS = Starter.this()
BEFORE_A_RESET = Host(machine=THIS.host.machine, boot="earlier")


class Labelled:
    def __init__(self, labels):
        self.labels = labels


def verdicts(labels):
    client = SimpleNamespace(containers=SimpleNamespace(list=lambda **filters: [Labelled(labels)]))
    return list(left_behind(client).values())


@pytest.mark.parametrize(
    ("changes", "may_remove"),
    [
        ({}, []),
        ({"born": 1}, [True]),
        ({"host": BEFORE_A_RESET}, [True]),
        ({"host": BEFORE_A_RESET, "user": THIS.user + 1}, [False]),
        ({"born": 1, "user": THIS.user + 1}, []),
        ({"born": 1, "namespace": 1}, []),
        ({"born": 1, "host": Host(machine="a container with the engine's socket", boot="earlier")}, []),
    ],
)
def test_only_this_users_container_whose_run_has_surely_ended_may_be_removed(changes, may_remove):
    assert verdicts({"crashladder.starter": Starter.this().model_copy(update=changes).model_dump_json()}) == may_remove


def test_a_container_of_the_first_release_is_reported_and_never_removed():
    assert verdicts({"crashladder.boot": "abc"}) == [False]
