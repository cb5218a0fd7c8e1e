"""Runs, reductions and hunts that explore on a server which goes on after an exception, against the stand-in."""

from pathlib import Path

import pytest

import harness
from harness.commands.hunt import options
from harness.runner.budget import Share
from tests.support import DRAFT, NO_SAMPLE, STANDIN, boundary, journal

SERVER = {"command": STANDIN}  # without `env` before it, so that its Python can be asked
WIDE = {"server": SERVER, "ladder": {"prompt_tokens": [100, 4000]}, "checks": NO_SAMPLE}
SMALL = SERVER | {"max_model_len": 300, "args": {"max-num-seqs": 2}}
NARROW = {"prompt_tokens": {"min": 100, "max": 120}, "api": "completions", "stream": True}


def raises(when, **more):
    return {"when": when, "do": "raise", **more}


def changed(rig):
    """Return for each boot whether its server was one that recovers."""
    return [
        Path(boot["env"].get("PYTHONPATH", "").partition(":")[0], "crashladder_inside/recovery").is_dir()
        for boot in rig.seen("boot")
    ]


# Bisection


def test_a_bisection_explores_in_one_boot_and_reports_only_stock_ones(rig):
    result = rig.run(raises("prompt >= 1234"), **WIDE)
    (finding,) = result.findings
    assert (*boundary(finding), changed(rig)) == ("boundary", 1233, 1234, True, [False, True, False, False])
    assert [row.value for row in finding.tested] == [100, 210, 978, 1233, 1234, 4000]  # two look for a period
    assert (finding.failure_rate.failures, finding.boot != 2) == (2, True)
    assert all(row.aside and not row.restarts for row in result.probe_log if row.boot == 2)
    for name in ("repro.sh", "report.md"):
        assert "PYTHONPATH" not in (rig.out / name).read_text()


@pytest.mark.parametrize(
    "faults",
    [
        [raises("prompt >= (900 if recovers else 1234)")],
        [raises("prompt >= (2000 if recovers else 1234)")],
        [raises("prompt >= 1234 and not recovers")],
        [raises("prompt >= 1234", can_recover=False)],
        [raises("prompt >= 1234 or recoveries")],
        [raises("prompt >= 1234"), {"when": "recovers", "do": "die at boot"}],
        [raises("prompt >= 1234"), {"when": "recoveries", "do": "error"}],
    ],
    ids=["sooner", "later", "never", "dies", "stays broken", "no boot", "errors after"],
)
def test_a_changed_server_that_misleads_costs_one_boot_and_changes_no_answer(rig, faults):
    result = rig.run(*faults, **WIDE)
    assert (*boundary(result.findings[0]), result.findings[0].other_failures) == ("boundary", 1233, 1234, True, [])
    assert sum(changed(rig)) == 1


def test_each_failure_is_followed_by_a_request_that_checks_the_recovery(rig):
    rig.run(raises("prompt >= 1234"), **WIDE)
    prompts = [each["prompt"] for each in rig.seen("request") if each["pid"] == rig.seen("boot")[1]["pid"]]
    after_failures = [prompts[index + 1] for index, prompt in enumerate(prompts) if prompt >= 1234]
    assert (len(after_failures) > 3, set(after_failures)) == (True, {len("Hello")})


@pytest.mark.parametrize(
    ("fault", "blocks"),
    [
        (raises("prompt >= 130"), {"options": {"strategy": "midpoint"}}),
        (raises("prompt >= 130"), {"server": SERVER | {"pipeline_parallel_size": 2}}),
        (raises("prompt >= 130"), {"server": {}}),  # its Python cannot be asked
        (raises("prompt >= 130", log="illegal"), {}),
        ({"when": "prompt >= 130"}, {}),  # not in the step
    ],
)
def test_only_an_exception_in_the_step_of_one_engine_is_explored(rig, fault, blocks):
    finding = rig.find(fault, **WIDE | {"ladder": {"prompt_tokens": [120, 140]}} | blocks)
    assert (*boundary(finding), any(changed(rig))) == ("boundary", 129, 130, True, False)


def test_a_resumed_run_does_not_explore_again(rig):
    scenario = harness.load_scenario(rig.write(raises("prompt >= 1234"), **WIDE))

    def stop_at_the_third_boot(progress):
        if progress.boots == 3:
            raise KeyboardInterrupt

    assert harness.run(scenario, out=rig.out, on_progress=stop_at_the_third_boot).exit_status == 130
    result = harness.run(scenario, out=rig.out, resume=True)
    assert (*boundary(result.findings[0]), changed(rig)) == ("boundary", 1233, 1234, True, [False, True, False, False])


def test_the_next_variant_starts_from_the_boundary_of_the_one_before(rig):
    ladder, matrix = {"num_speculative_tokens": [1, 15]}, {"prefix_caching": [True, False]}
    first, second = rig.run(
        "k >= 12 and caching", server=DRAFT, ladder=ladder, matrix=matrix, checks=NO_SAMPLE
    ).findings
    assert (*boundary(first), first.not_tried) == ("boundary", 11, 12, True, [1])
    assert (second.conclusion, [row.value for row in second.tested], second.not_tried) == ("no-failure", [12, 15], [1])


# Reduction

OPTIONS = {"max_tokens": 64, "temperature": 0.5, "extra_body": {"top_k": 5, "min_p": 0.1, "seed": 1}}
TOP_K = "'top_k' in body and max_tokens > 2 and prompt > 4"


def reduced(rig, monkeypatch, fault):
    for name, value in rig.env(fault).items():  # from outside, so that no step drops them
        monkeypatch.setenv(name, value)
    rig.run(fault, server=SERVER, request=OPTIONS, workload={"requests": 4}, ladder=None, checks=NO_SAMPLE)
    rig.record.unlink()
    result = harness.reduce(rig.out, out="small")
    request = harness.load_scenario("small/scenario.yaml").request
    assert (result.findings[0].confirmed, request.extra_body, request.max_tokens) == (True, {"top_k": 5}, 3)
    return result


def test_reduce_takes_its_traffic_steps_in_one_boot_and_asks_stock_what_is_needed(rig, monkeypatch):
    result = reduced(rig, monkeypatch, raises(TOP_K))
    assert (sum(changed(rig)), result.reduction.needs_options) == (1, ["top_k"])
    assert [step.is_hint for step in result.reduction.steps if step.name == "without top_k"] == [False]
    assert "still fails on a server changed to recover" in harness.render(result)


@pytest.mark.parametrize(
    "fault",
    [
        raises(f"recovers or ({TOP_K})"),
        raises(f"(recovers and prompt != 5) or ({TOP_K})"),
        raises(TOP_K, can_recover=False),
    ],
)
def test_reduce_falls_back_on_stock_servers(rig, monkeypatch, fault):
    result = reduced(rig, monkeypatch, fault)
    assert sum(changed(rig)) == 1
    assert not any(step.is_hint for step in result.reduction.steps if step.effect == "same-failure")


@pytest.mark.parametrize("condition", ["not recovers", "(max_tokens > 30 or not recovers)"])
def test_reduce_goes_further_on_stock_where_the_changed_server_fails_less(rig, monkeypatch, condition):
    assert reduced(rig, monkeypatch, raises(f"{TOP_K} and {condition}")).reduction.needs_options == ["top_k"]


def test_a_period_that_only_stock_has_is_seen(rig):
    finding = rig.find(raises("prompt >= 1232 or (prompt % 16 == 0 and not recovers)"), **WIDE)
    assert finding.conclusion == "scattered"


# Hunts


@pytest.fixture
def hunt(rig, monkeypatch):
    kept = {"top_k", "min_p", "echo", "stop", "min_tokens"}
    monkeypatch.setattr(options, "GENERATION", [each for each in options.GENERATION if each.name in kept])

    def hunted(*faults, blocks=(), **more):
        file = rig.write(
            *faults, **{"server": SMALL, "request": NARROW, "ladder": None, "checks": NO_SAMPLE} | dict(blocks)
        )
        found = harness.hunt(harness.load_scenario(file), out=rig.out, seed=1, **more)
        assert found.boots == len(rig.seen("boot")) or "servers" in more
        return found

    return hunted


def run_of(found, number=0):
    return harness.load_result(found.folder / "bugs" / found.bugs[number].bug)


def cut_short(hunt, monkeypatch):
    """Return a hunt whose bug has had one boot of its run."""
    with monkeypatch.context() as patch:
        patch.setattr("harness.commands.hunt.command._TO_BISECT", Share(most_boots=1))
        return hunt(THREE_BUGS[0])


def test_a_bug_takes_five_boots_in_all(rig, hunt):
    found = hunt(raises("'echo' in body and prompt >= 107"))
    assert (boundary(run_of(found).findings[0]), found.exit_status) == (("boundary", 106, 107, True), 1)
    assert changed(rig) == [False, True, False, False, False]
    assert (run_of(found).reduction.needs_options, found.coverage[0].not_reached) == (["echo"], 0)


THREE_BUGS = [
    raises("'echo' in body and prompt >= 107"),
    raises("'top_k' in body and prompt >= 50", log="type"),
    raises("'min_tokens' in body and prompt >= 119", log="no layer"),
]


def test_after_two_deaths_a_hunt_explores_and_then_covers_the_same_goals_on_stock(rig, hunt):
    found = hunt(*THREE_BUGS)
    assert sorted(run_of(found, number).findings[0].fails_at for number in range(3)) == [50, 107, 119]
    assert changed(rig) == [False, True, False, True, *[False] * 9]  # two for each run, and one for each upper end
    on_stock = {pid["pid"] for pid, is_changed in zip(rig.seen("boot"), changed(rig), strict=True) if not is_changed}
    served = {name for each in rig.seen("request") if each["pid"] in on_stock for name in each["body"]}
    assert (found.coverage[0].not_reached, {"stop", "min_p"} <= served) == (0, True)


def test_what_only_a_changed_server_has_served_is_not_covered(rig, hunt):
    def stopped_at(boot, **more):
        def stop(progress):
            if progress.boots == boot and progress.activity.startswith("booting"):
                raise KeyboardInterrupt

        scenario = harness.load_scenario(
            rig.write(*THREE_BUGS, server=SMALL, request=NARROW, ladder=None, checks=NO_SAMPLE)
        )
        return harness.hunt(scenario, out=rig.out, seed=1, on_progress=stop, **more).coverage[0]

    before = stopped_at(5)
    probes = [event for event in journal(rig.out) if event["event"] == "probe" and event["probe"]["traffic"]]
    assert (sum(event["probe"]["recovers"] for event in probes) > 2, before.not_reached > 0) == (True, True)
    after = stopped_at(None, resume=True)
    assert (after.covered > before.covered, after.not_reached) == (True, 0)


def test_a_failure_of_the_changed_server_alone_is_no_bug(rig, hunt):
    found = hunt(*THREE_BUGS[:2], raises("recovers and 'min_tokens' in body", log="no layer"))
    assert (len(found.bugs), [(find.fate, find.is_hint) for find in found.strays]) == (2, [("not-reproduced", True)])
    assert "Only a server that was changed" in (rig.out / "summary.md").read_text()
    assert "min_tokens" in found.coverage[0].options


def test_a_triage_that_the_changed_server_misled_is_done_again_on_stock(rig, hunt):
    found = hunt(raises("prompt >= 107 and (recovers or 'echo' in body)"))
    result = run_of(found)
    assert (boundary(result.findings[0]), list(result.settings["request"]["extra_body"])) == (
        ("boundary", 106, 107, True),
        ["echo"],
    )
    assert (len(found.bugs), found.strays, found.coverage[0].not_reached) == (1, [], 0)


def test_an_error_that_the_engine_survives_is_reduced_on_the_live_server(rig, hunt):
    found = hunt({"when": "'echo' in body and prompt >= 107", "do": "error"})
    assert (boundary(run_of(found).findings[0]), run_of(found).reduction.needs_options) == (
        ("boundary", 106, 107, True),
        ["echo"],
    )
    assert (found.boots - run_of(found).boots, any(changed(rig))) == (1, False)


def test_a_run_is_put_off_only_until_two_thirds_of_a_limit_are_spent(rig, hunt):
    found = hunt(*THREE_BUGS, max_boots=5)
    assert (len(found.bugs) >= 1, run_of(found).findings[0].confirmed) == (True, True)


def test_a_hunt_takes_spare_servers(rig, hunt):
    found = hunt(raises("'echo' in body and prompt >= 107"), servers=2)
    assert boundary(run_of(found).findings[0]) == ("boundary", 106, 107, True)
    assert any(event["event"] == "taken" for event in journal(rig.out))


@pytest.mark.parametrize("boots", [1, 2, 3, 4, 5])
def test_a_resumed_hunt_finishes_what_a_limit_cut_short(rig, hunt, boots):
    fault = {"when": "'echo' in body and prompt >= 107 and max_tokens > 1", "log": "type"}
    hunt(fault, max_boots=boots)
    found = hunt(fault, resume=True)
    result = run_of(found)
    assert (len(found.bugs), found.strays, result.reduction.complete) == (1, [], True)
    assert (result.findings[0].confirmed, list(result.settings["request"]["extra_body"])) == (True, ["echo"])


def test_a_bugs_run_is_resumed_although_the_shell_has_added_to_its_launch(rig, hunt, monkeypatch):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")
    cut_short(hunt, monkeypatch)
    found = hunt(THREE_BUGS[0], resume=True)
    assert (run_of(found).findings[0].confirmed, list(run_of(found).folder.glob("trials"))) == (True, [])


def test_a_resumed_hunt_goes_on_reducing_a_bug_and_keeps_its_first_run(rig, hunt, monkeypatch):
    fault = {"when": "'echo' in body and max_tokens > 1", "log": "type"}
    with monkeypatch.context() as patch:
        patch.setattr("harness.commands.hunt.finds._TO_REDUCE", Share(most_boots=1))
        first = hunt(fault)
        assert not run_of(first).reduction.complete
    found = hunt(fault, resume=True)
    assert (found.bugs[0].bug, run_of(found).reduction.complete) == (first.bugs[0].bug, True)
    assert len(list(run_of(found).folder.glob("trials/run-*/journal.jsonl"))) == 1


def test_a_rejection_by_the_changed_server_hides_no_bug(rig, hunt):
    found = hunt({"when": "recovers and 'min_tokens' in body and prompt >= 119", "do": "reject"}, *THREE_BUGS)
    assert (len(found.bugs), found.coverage[0].not_reached) == (3, 0)


def test_larger_values_are_kept_out_only_if_they_fail_on_stock(rig, hunt):
    window = raises("'echo' in body and prompt >= 20 and (recovers or prompt <= 101)")
    found = hunt(window, raises("'echo' in body and prompt >= 119", log="type"))
    assert sorted(find.failure.exception for find in found.bugs) == ["IndexError", "TypeError"]


@pytest.mark.parametrize("action", ["error", "hang", "SIGKILL", "SIGTERM", "raise"])
def test_a_hunt_gives_up_a_changed_server_that_goes_bad_and_loses_nothing(rig, hunt, action):
    found = hunt({"when": "recoveries and prompt > 5", "do": action, "log": "bad k"}, *THREE_BUGS)
    assert sorted(run_of(found, number).findings[0].fails_at for number in range(len(found.bugs))) == [50, 107, 119]
    assert (found.coverage[0].not_reached, found.coverage[0].trouble, sum(changed(rig)) <= 3) == (0, None, True)


def test_a_variant_is_named_only_if_stock_has_failed_with_it(rig, hunt):
    only_changed = raises("'min_tokens' in body and prompt >= 119 and (caching or recovers)", log="no layer")
    found = hunt(*THREE_BUGS[:2], only_changed, blocks={"matrix": {"prefix_caching": [True, False]}})
    (row,) = (line for line in (rig.out / "summary.md").read_text().splitlines() if "KeyError" in line)
    assert ("prefix_caching=false" in row, found.coverage[1].kept_out < found.coverage[0].kept_out) == (False, True)


def test_an_error_of_a_used_server_does_not_keep_out_all_traffic(rig, hunt):
    found = hunt({"when": "n >= 8", "do": "error", "log": "type"}, max_boots=40)
    assert all(
        any(find.trigger.options) or find.trigger.sizes or not find.by_shortcut for find in found.finds if find.trigger
    )


def test_an_interrupted_resume_keeps_a_bug(rig, hunt, monkeypatch):
    def stop(progress):
        if progress.activity.startswith("booting"):
            raise KeyboardInterrupt

    assert not run_of(cut_short(hunt, monkeypatch)).finished
    file = rig.write(THREE_BUGS[0], server=SMALL, request=NARROW, ladder=None, checks=NO_SAMPLE)
    assert len(harness.hunt(harness.load_scenario(file), out=rig.out, resume=True, on_progress=stop).bugs) == 1


def test_the_last_boots_go_to_no_server_that_nothing_could_confirm(rig, hunt):
    hunt(THREE_BUGS[0], max_boots=2)
    assert changed(rig) == [False, False]
