"""A scenario that extends another."""

from pathlib import Path

import pytest

from harness import ScenarioError, load_scenario
from harness.commands.suite.selection import select

BASE = """\
name: base
server:
  venv: env
  model: org/m
  speculative: '{"method": "ngram", "num_speculative_tokens": 3}'
  args: {max_num_seqs: 4, enforce-eager: true, block-size: 16}
request: {max_tokens: 5}
"""
SEARCH = "ladder: {prompt_tokens: [1, 9]}\nexpect: {fails_at: 5}\n"


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return Path(name)


def test_keys_go_over_the_base_and_paths_start_from_their_own_file():
    write("common/base.yaml", BASE + SEARCH)
    own = "extends: ../common/base.yaml\nladder: {max_tokens: [1, 2]}\nserver:\n  patch: fix.diff\n"
    own += "  speculative: {num_speculative_tokens: 7}\n  args: {max-num-seqs: 8, block-size: null}"
    scenario = load_scenario(write("suite/own.yaml", own))
    server = scenario.server
    assert (scenario.name, scenario.ladder, scenario.expect) == ("own", {"max_tokens": [1, 2]}, ())
    assert (server.args, server.draft["method"]) == ({"enforce-eager": True, "max-num-seqs": 8}, "ngram")
    assert (server.draft["num_speculative_tokens"], scenario.request.max_tokens) == (7, 5)
    assert (server.venv, server.patch) == (str(Path.cwd() / "common/env"), (str(Path.cwd() / "suite/fix.diff"),))


@pytest.mark.parametrize(
    ("base", "said"),
    [
        (BASE.replace("max_tokens: 5", "max_tokens: many"), "base.yaml:7: request.max_tokens"),
        ("extends: own.yaml", "base.yaml:1: extends: the files extend each other"),
        ("extends: absent.yaml", "base.yaml:1: extends: there is no file absent.yaml"),
        ("extends: [a, b]", "expected the name of one file"),
    ],
)
def test_a_mistake_is_named_in_its_own_file(base, said):
    write("base.yaml", base)
    with pytest.raises(ScenarioError, match=said):
        load_scenario(write("own.yaml", "extends: base.yaml"))


@pytest.mark.parametrize(("base", "names"), [(BASE, ["own"]), (BASE + SEARCH, ["base", "own"])])
def test_a_suite_runs_a_base_only_if_it_tests_something_itself(base, names):
    write("suite/base.yaml", base)
    write("suite/own.yaml", "extends: base.yaml")
    assert [file.name for file in select([Path("suite")], {}, (), (), (1, 1))] == names
