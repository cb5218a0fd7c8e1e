"""`crashladder hunt`, against the stand-in."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import harness
from harness.commands.hunt import options
from harness.commands.hunt.hunter import Hunter
from harness.releases import complaints, facts
from harness.runner.budget import Share
from tests.forked import command
from tests.standin import parse_flags
from tests.support import DRAFT, NO_SAMPLE, boundary, journal

SMALL = {"max_model_len": 300, "args": {"max-num-seqs": 2}}
# Few options fit these settings, so that a whole hunt is short.
NARROW = {"prompt_tokens": {"min": 100, "max": 120}, "api": "completions", "temperature": 0, "stream": True}
FIVE_BUGS = [
    {"when": "'top_k' in body and max_tokens > 1", "log": "type"},
    {"when": "prompt + max_tokens > 280", "log": "index"},
    {"when": "prompt == 48 and 'echo' in body", "log": "assert"},
    {"when": "'min_tokens' in body and 'response_format' in body", "do": "error"},
    {"when": "prompt == 17 and 'bad_words' in body", "do": "exit"},
]


@pytest.fixture(autouse=True)
def _few_options(monkeypatch):
    """Leave out most options, since a whole hunt sends thousands of requests. The generator's tests have them all."""
    kept = {"top_k", "min_p", "echo", "stop", "min_tokens", "json_object", "bad_words"}
    monkeypatch.setattr(options, "GENERATION", [each for each in options.GENERATION if each.name in kept])


def hunt(rig, *faults, options=(), server=SMALL, **blocks):
    scenario = harness.load_scenario(rig.write(*faults, server=server, **{"ladder": None} | blocks))
    return harness.hunt(scenario, out=rig.out, **{"seed": 1} | dict(options))


def runs(found):
    return {find.bug: harness.load_result(found.folder / "bugs" / find.bug) for find in found.bugs}


def test_five_planted_bugs_give_five_reduced_and_bisected_runs(rig):
    found = hunt(rig, *FIVE_BUGS)
    sent = {}
    for result in runs(found).values():
        request, (finding,) = result.settings["request"], result.findings
        assert finding.confirmed
        sent[tuple(sorted(request.get("extra_body", ())))] = finding.axis, finding.passes_at, finding.fails_at
    assert sent == {
        ("top_k",): ("max_tokens", 1, 2),
        (): ("prompt_tokens", 279, 280),
        ("echo",): ("prompt_tokens", 47, 48),
        ("min_tokens", "response_format"): (None, None, None),
        ("bad_words",): ("prompt_tokens", 16, 17),
    }
    assert (found.exit_status, len(found.bugs), found.boots) == (1, 5, len(rig.seen("boot")))
    assert sum(find.failure.fatal for find in found.finds) == 4, "a bug that costs a boot is met once"
    assert (found.coverage[0].not_reached, found.coverage[0].kept_out > 0) == (0, True)
    assert sorted(folder.name for folder in (rig.out / "bugs").iterdir()) == sorted(runs(found))
    assert ElementTree.parse(rig.out / "junit.xml").getroot().get("failures") == "5"
    assert len(harness.history(rig.out)) == 5
    warned = {name: "security policy" in harness.render(result) for name, result in runs(found).items()}
    assert (sum(warned.values()), "security policy" in (rig.out / "summary.md").read_text()) == (4, True)


def test_what_the_server_rejects_is_learned_and_a_healthy_one_gives_nothing(rig):
    rejections = ("'min_p' in body", "'echo' in body and 'stop' in body")
    found = hunt(rig, *({"when": each, "do": "reject"} for each in rejections), request=NARROW, checks=NO_SAMPLE)
    (coverage,) = found.coverage
    assert (found.exit_status, found.finds, found.boots, coverage.not_reached) == (0, [], 1, 0)
    assert [name for name in coverage.rejected_features if "hang_up" not in name] == ["min_p"]
    bodies = [request["body"] for request in rig.seen("request")]
    assert (sum("min_p" in body for body in bodies), sum("echo" in body and "stop" in body for body in bodies)) <= (
        2,
        3,
    )
    assert {(100 <= each["prompt"] <= 120, each["body"]["temperature"]) for each in rig.seen("request")} == {(True, 0)}
    assert not (rig.out / "bugs").exists()


def test_a_failure_that_does_not_come_again_is_listed_apart_with_its_traffic(rig):
    found = hunt(
        rig, "n == 3 and not __import__('os').path.exists('once') and not open('once', 'w').close()", request=NARROW
    )
    assert (found.bugs, [find.fate for find in found.finds], found.exit_status) == ([], ["not-reproduced"], 1)
    summary = (rig.out / "summary.md").read_text()
    assert ("## Not reproduced" in summary, json.dumps(found.finds[0].traffic) in summary) == (True, True)


def test_a_bug_that_needs_an_earlier_request_is_reproduced_with_it(rig):
    fault = "(max_tokens == 1 and env.update(ARMED='1')) or (max_tokens == 64 and 'ARMED' in env)"
    (result,) = runs(hunt(rig, fault, request=NARROW, options={"max_boots": 9})).values()
    assert result.findings[0].confirmed
    assert {step["max_tokens"] for step in result.settings["workload"]["steps"]} >= {1, 64}


def test_a_bug_that_any_request_has_is_bisected_on_k_and_found_once_in_a_matrix(rig):
    server = SMALL | {"speculative": DRAFT["speculative"] | {"num_speculative_tokens": 3}}
    found = hunt(rig, "k >= 3", server=server, matrix={"prefix_caching": [True, False]})
    (result,) = runs(found).values()
    assert (result.findings[0].axis, boundary(result.findings[0])) == (
        "num_speculative_tokens",
        ("boundary", 2, 3, True),
    )
    assert [(find.fate, find.variant["prefix_caching"]) for find in found.finds] == [("bug", True), ("repeat", False)]


@pytest.mark.processes
def test_a_hunt_keeps_to_its_boots_and_resumes_with_its_seed(rig):
    file = rig.write(FIVE_BUGS[0], server=SMALL, request=NARROW, ladder=None)
    done = command("hunt", file, "--out", rig.out, "--max-boots", 1)
    assert (done.returncode, len(rig.seen("boot")), "--resume" in done.stdout) == (1, 1, True), done.stderr
    assert done.stdout.strip().startswith("1 failure not confirmed.")
    seed = journal(rig.out)[0]["doing"]["seed"]
    assert "cannot go on with another" in command("hunt", file, "--out", rig.out, "--resume", "--seed", seed + 1).stderr
    found = harness.hunt(harness.load_scenario(file), out=rig.out, resume=True)
    assert (found.seed, len(found.bugs), found.coverage[0].not_reached) == (seed, 1, 0)
    traffic = [event["probe"]["traffic"] for event in journal(rig.out) if event["event"] == "probe"]
    assert traffic[0] == {"request": {**NARROW, "prompt_tokens": 100, "max_tokens": 4}, "workload": {}}


def on_boots(rig, condition):
    """A condition on the number of the boot, which the stand-in counts in its record."""
    return f'[{condition} for boot in [open({str(rig.record)!r}).read().count(\'"event": "boot"\')]][0]'


def test_a_boot_without_the_fault_neither_makes_options_needed_nor_hides_the_bug(rig):
    fault = {"when": f"'top_k' in body and {on_boots(rig, 'boot not in (2, 4)')}", "log": "illegal"}
    (result,) = runs(hunt(rig, fault, request=NARROW | {"temperature": 0.8})).values()
    assert set(result.reduction.needs_options) <= {"top_k"}
    assert list(result.settings["request"]["extra_body"]) == ["top_k"]


def test_a_triage_that_is_cut_short_keeps_out_only_what_failed_and_still_bisects(rig, monkeypatch):
    monkeypatch.setattr("harness.commands.hunt.finds._TO_REDUCE", Share(most_boots=1))
    found = hunt(rig, "prompt == 48", request=NARROW | {"prompt_tokens": {"min": 40, "max": 70}})
    (result,) = runs(found).values()
    assert (result.reduction.complete, boundary(result.findings[0])) == (False, ("boundary", 47, 48, True))
    assert {"prompt_tokens=49 max_tokens=4", "max_tokens=64"} <= set(found.coverage[0].edges)


def test_device_faults_at_two_far_lengths_do_not_keep_out_those_between_and_both_are_shown(rig):
    faults = ({"when": when, "log": "illegal"} for when in ("prompt == 17", "prompt > 280"))
    found = hunt(rig, *faults, request=NARROW | {"prompt_tokens": {"min": 16, "max": 299}})
    assert "prompt_tokens=48 max_tokens=4" in found.coverage[0].edges
    assert "the logs cannot tell" in (rig.out / "summary.md").read_text().lower()


def test_a_hunted_bug_keeps_its_security_warning_when_it_is_reduced_or_exported(rig):
    (result,) = runs(hunt(rig, "prompt == 48", request=NARROW | {"prompt_tokens": {"min": 40, "max": 50}})).values()
    assert "security policy" in harness.render(harness.reduce(result.folder, out="small"))
    assert "security policy" in command("report", "small", "--format", "sh").stderr
    assert str(rig.out / "bugs") in command("report", rig.out).stderr


def test_a_pooling_server_gets_embeddings(rig):
    server = {"max_model_len": 64, "args": {"runner": "pooling", "max-num-seqs": 2}}
    (result,) = runs(hunt(rig, "prompt == 64", server=server)).values()
    assert (result.settings["request"]["api"], *boundary(result.findings[0])) == (
        "embeddings",
        "boundary",
        63,
        64,
        True,
    )


def test_a_server_that_will_not_start_is_not_tested(rig):
    found = hunt(rig, {"when": "True", "do": "die at boot", "log": "refusal"})
    assert (found.exit_status, found.boots, "would not start" in found.coverage[0].trouble) == (125, 1, True)


def test_a_server_that_crashes_as_it_starts_is_one_bug(rig):
    found = hunt(rig, {"when": "True", "do": "die at boot", "log": "type"})
    assert (found.exit_status, [find.failure.symptom for find in found.finds], len(found.bugs)) == (1, ["boot"], 1)


def test_it_asks_before_it_hunts_on_a_server_that_it_did_not_start(rig):
    done = command("hunt", rig.write(), "--url", "http://127.0.0.1:1")
    assert (done.returncode, "Add --yes" in done.stderr, Path("results").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("blocks", "said"),
    [
        ({"checks": {"control": True}, "server": DRAFT}, "no control"),
        ({"matrix": {"max_tokens": [1, 2]}}, "varies the server"),
    ],
)
def test_what_a_hunt_cannot_do_is_refused(rig, blocks, said):
    with pytest.raises(harness.UsageError, match=said):
        hunt(rig, **blocks)


@pytest.mark.parametrize("version", ["0.20.1", "0.36.0"])
def test_each_launch_of_a_hunt_and_of_minimize_fits_the_release(rig, version):
    server, env = SMALL | DRAFT | {"tensor_parallel_size": 2}, {"STANDIN_VERSION": version}
    assert hunt(rig, "prompt >= 100", server=server, env=env, request=NARROW).bugs
    scenario = harness.load_scenario(rig.write("prompt >= 120", server=server, env=env))
    harness.run(scenario, out="minimized", minimize=True, diagnose=True)
    release, boots = facts.shipped()[version], rig.seen("boot")
    assert len({json.dumps(boot["argv"][:-2]) for boot in boots}) > 4
    for boot in boots:
        flags = parse_flags(boot["argv"])
        assert [flag for flag in flags if not release.takes(flag)] == []
        assert list(complaints.about_speculative(json.loads(flags.get("speculative-config", "{}")), release)) == []
        assert list(complaints.about_refused_variables(boot["env"], release)) == []


def test_a_bug_gives_no_earlier_variant_a_second_share_of_the_time(rig, monkeypatch):
    shares, hunt_variant = [], Hunter._hunt_variant

    def until_the_third(hunter, variant, *rest, **options):
        shares.append(variant)
        if variant == 2:
            raise KeyboardInterrupt
        return hunt_variant(hunter, variant, *rest, **options)

    monkeypatch.setattr(Hunter, "_hunt_variant", until_the_third)
    blocks = {"matrix": {"env.WHICH": ["a", "b", "c"]}, "request": NARROW, "options": {"max_time": 3600}}
    hunt(rig, "env['WHICH'] == 'b' and prompt == 120", **blocks)
    assert shares == [0, 1, 1, 2]
