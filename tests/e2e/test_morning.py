"""The morning page: what changed tonight, since when, and in which commit."""

import os
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest

import harness
from tests.forked import command
from tests.project import SERVER, WHEELS, Project
from tests.support import AT_120, DRAFT

ISSUE = "https://github.com/vllm-project/vllm/issues/57941"


def night(name, **options):
    suite = harness.run_suite(["suite"], out=f"results/{name}", **options)
    return suite, (suite.folder / "summary.md").read_text()


def headline(page):
    return page.partition("\n")[0].removeprefix("# crashladder: ")


@pytest.fixture
def nightly(rig, tmp_path, monkeypatch):
    """Run the night whose nightly build is that commit. `guard` breaks in commit 5, and drafting in commit 10."""
    project = Project(tmp_path / "project", 12).use(monkeypatch)
    server = SERVER | DRAFT | {"vllm": "nightly"}
    rig.add("guard", "vllm.NUMBER >= 5 and prompt >= 120", server=server, ladder=AT_120, issue=ISSUE)
    accepted = {"STANDIN_ACCEPTED": "3 if vllm.NUMBER < 10 else 0"}
    four = {"speculative": DRAFT["speculative"] | {"num_speculative_tokens": 4}}
    rig.add("drafts", server=server | four, env=accepted, ladder=None)

    def run(number, **options):
        project.publish(number, "nightly")
        return night(f"{number:02}", **WHEELS, **options)

    run.commits = project.commits
    return run


def test_four_nights_give_four_headlines_and_the_second_names_the_commit(nightly):
    suites, pages = zip(*(nightly(number, bisect_time=600) for number in (1, 7, 9, 11)), strict=True)
    culprit, today = nightly.commits[5][:12], suites[1].entries[1].result.started[:10]
    assert list(map(headline, pages)) == [
        "2 as expected",
        f"`guard` regressed in `{culprit}`, `Change 5 (#1005)`",
        f"nothing new; `guard` still fails, since {today}",
        "acceptance of `drafts` fell from 75% to 0%",
    ]
    for page in pages[1:]:
        assert re.search(rf"Last good: `\S+{nightly.commits[1][:9]}`. First bad: `\S+{nightly.commits[7][:9]}", page)
        assert all(text in page for text in (ISSUE, f"The first bad commit is `{culprit}`", "/pull/1005"))
    assert ("Failing since tonight" in pages[1], f"Failing since {today}, in 3 runs" in pages[3]) == (True, True)
    assert [path.parts[1] for path in Path("results").glob("*/*/bisect")] == ["07"], "it is bisected once"
    assert [suite.exit_status for suite in suites] == [0, 1, 1, 1]
    history = harness.history("results")
    assert list(history.query("scenario == 'drafts'")["change"].fillna("")) == [
        "",
        "unchanged",
        "unchanged",
        "acceptance-fell",
    ]
    assert list(harness.compare("results/09", "results/11")["change"]) == ["acceptance-fell", "unchanged"]


def test_the_pages_command_finishes_what_the_night_had_no_time_for(nightly):
    nightly(1)
    _, page = nightly(7, bisect_time=0.001)
    assert re.fullmatch(r"`guard` regressed between `.*` and `.*`", headline(page))
    assert "named no commit yet" in page
    (line,) = re.findall(r"(?m)^crashladder (run .*)", page)
    assert f"The first bad commit is {nightly.commits[5][:12]}" in command(*shlex.split(line)).stdout
    assert f"The first bad commit is `{nightly.commits[5][:12]}`" in nightly(8)[1]


def test_a_known_bug_is_green_until_it_moves(rig):
    faults = [{"when": "env['EDGE'] == '1'", "log": "memory"}, "prompt >= int(env['EDGE'])"]
    rig.add("open", *faults, known=True, ladder={"prompt_tokens": [118, 121]}, look_for={"exception": "IndexError"})
    edges = (120, 120, 119, 119, 121, 121, 999, 9999, 9999, 121, 121, 1)
    nights = [night(f"{n:02}", settings={"env.EDGE": edge})[0] for n, edge in enumerate(edges)]
    assert [(suite.entries[0].outcomes[0], suite.exit_status) for suite in nights] == [
        ("known", 0),
        ("known", 0),
        ("boundary-moved", 1),  # it has spread
        ("boundary-moved", 1),
        ("boundary-moved", 1),  # it has drawn back, which is news for one night
        ("known", 0),
        ("boundary-moved", 1),  # it has only moved past the rungs
        ("fixed", 1),
        ("as-expected", 0),
        ("regressed", 1),
        ("regressed", 1),
        ("different-failure", 1),
    ]
    assert [ElementTree.parse(suite.folder / "junit.xml").getroot().get("failures") for suite in nights[1:3]] == [
        "0",
        "1",
    ]
    assert command("run", "suite/open.yaml", "--set", "env.EDGE=120").returncode == 1, "alone, it reproduces the bug"


@pytest.mark.parametrize(
    ("versions", "said"),
    [(("0.29.0", "0.29.0"), "The build is the same"), (("1+mine", "2+mine"), "does not say which commit")],
)
def test_a_failure_that_no_two_commits_bracket_says_why(rig, versions, said):
    rig.add("guard", "env['BROKEN'] == '1'", ladder=None)
    *_, (_, page) = (night(n, settings={"env.BROKEN": n, "env.STANDIN_VERSION": v}) for n, v in enumerate(versions))
    assert (said in page, "crashladder run" in page) == (True, False)


@pytest.mark.parametrize(
    ("is_a_day_old", "said"), [(True, "the last good build now fails too"), (False, "or in another package")]
)
def test_a_new_dependency_is_not_blamed_on_a_commit(rig, tmp_path, monkeypatch, is_a_day_old, said):
    project = Project(tmp_path / "project", 3, requires="dep").use(monkeypatch)
    rig.add("guard", "__import__('dep').VERSION == 2", server=SERVER | {"vllm": "nightly"}, ladder=None)
    for version, number in ((1, 0), (2, 2)):
        for mark in Path("cache").glob("builds/*/.complete-*") if is_a_day_old else ():
            os.utime(mark, (0, mark.stat().st_mtime - 86_400))
        project.publish_dependency(version)
        project.publish(number, "nightly")
        _, page = night(version, bisect_time=600, **WHEELS)
    assert (headline(page).endswith(said), "`dep 1 to 2`" in page) == (True, not is_a_day_old)


def test_each_collapse_is_news_once_and_stays_on_the_page(rig):
    rig.add("drafts", server=DRAFT, ladder=None)
    suites, pages = zip(
        *(night(n, settings={"env.STANDIN_ACCEPTED": each}) for n, each in enumerate((6, 0, 6, 0, 0))), strict=True
    )
    assert [suite.exit_status for suite in suites] == [0, 1, 0, 1, 1]
    fell, low = "acceptance of `drafts` fell from 40% to 0%", "nothing new; `drafts` is still below its usual figures"
    assert list(map(headline, pages[1:])) == [fell, "nothing new", fell, low]


def test_a_build_that_stops_starting_is_news(rig):
    rig.add("guard", {"when": "env['BROKEN'] == '1'", "do": "die at boot", "log": "refusal"}, ladder=None)
    *_, (_, page) = (night(n, settings={"env.BROKEN": n}) for n in range(2))
    assert (headline(page), "The build was `0.29.0`" in page) == ("`guard` no longer gives an answer", True)


def test_a_run_that_never_tried_the_failing_value_is_no_suspect(rig):
    rig.add("guard", "prompt >= 120", ladder=AT_120)
    night(1, settings={"prompt_tokens": [100, 101], "env.STANDIN_VERSION": "0.29.0"})
    _, page = night(2, settings={"env.STANDIN_VERSION": "0.30.0"})
    assert (headline(page), "the bug may be older" in page) == ("`guard` regressed", True)


def test_only_the_failure_that_is_named_is_known(rig):
    rig.add("open", {"when": "True", "do": "die at boot", "log": "type"}, known={"exception": "IndexError"})
    assert [night(n)[0].exit_status for n in range(2)] == [1, 1]


def test_a_mirrors_password_is_in_no_file(rig, tmp_path, monkeypatch):
    project = Project(tmp_path / "project", 1)
    (project.index / "nightly/vllm").mkdir(parents=True)
    (project.index / "nightly/vllm/metadata.json").write_text("<html>")
    rig.add("guard", server=SERVER | {"vllm": "nightly"})
    with project.served() as (url, _):
        project.use(monkeypatch, wheels=url.replace("//", "//someone:hunter2secret@"))
        suite, page = night(1, **WHEELS)
    assert "is not a list of vLLM's wheels" in page
    assert [file.name for file in suite.folder.iterdir() if "hunter2secret" in file.read_text()] == []
