"""How bands, strays and boots are worded, drawn and compared. The findings are built directly."""

import pytest

import harness
from harness.base.terms import Conclusion, Likeness, Variation
from harness.public.views import public_verification
from harness.records.followups import Effect, Retest
from harness.records.result import Finding, Rate, ValueRow
from harness.report import chart, tables, wording
from harness.report.reasons import unexpected
from harness.report.remarks import closing, remarks
from harness.report.verification import render_verification
from harness.rulings.comparisons import since
from harness.rulings.expectations import expected_failing_points, mismatches
from harness.scenario.schema import Expectation
from tests.support import ROOT

SAVED = ROOT / "tests/released/format-1"
RUN = harness.load_result(SAVED / "suite/known")


def finding(counts, **fields):
    """Return a confirmed finding. `counts` has the passes and the failures of each value, each on its own boot."""
    rest = {"rung": True, "other_failures": 0, "restarts": 0, "seconds": None, "note": ""}
    rows = [
        ValueRow(value=value, passes=passes, failures=fails, passing_boots=passes, failing_boots=fails, **rest)
        for value, (passes, fails) in counts.items()
    ]
    common = {"variant": {}, "axis": "prompt_tokens", "confirmed": True, "failure": RUN.findings[0].failure}
    return Finding(**common | {"conclusion": "boundary", "tested": rows} | fields)


def edge(fails_at, beyond=(), **fields):
    counts = {fails_at - 1: (2, 0), fails_at: (0, 2)} | dict(beyond)
    return finding(dict(sorted(counts.items())), passes_at=fails_at - 1, fails_at=fails_at, **fields)


def as_run(*findings):
    return RUN.model_copy(update={"findings": list(findings)})


BAND = finding(
    {100: (3, 0), 110: (3, 1), 120: (1, 2), 130: (0, 2)},
    conclusion="band",
    passes_at=100,
    fails_at=110,
    always_fails_from=130,
    variation="boot",
    passing_boots=3,
    boot_rate=Rate(failures=5, trials=6),
    confidence=0.995,
    assumption="so",
)


def test_a_band_gives_both_ends_the_rate_between_and_its_boots():
    assert wording.verdict(BAND) == (
        "Band (confirmed): nothing was seen to fail up to prompt_tokens 100, 3 of 7 probes failed at 110 to 120, "
        "and every probe failed from 130."
    )
    assert remarks(BAND) == [
        "The edge moves from boot to boot: 110 failed on one, and 120 passed on another.",
        "The ends are only what was seen. Another try may fail on the passing side, or pass beyond the band.",
        "100 passed on 3 boots, and the failing side failed on 5 boots.",
        "Confidence: 99.5% that the edge moves, assuming that so.",
    ]
    assert wording.brief(BAND) == "band 100 to 130 IndexError"
    table = tables.results(RUN, BAND, str)
    assert (table.rows[1][:5], table.bold) == (
        ["110", "sometimes fails", "3", "1", "passed on 3, failed on 1"],
        {0, 1, 3},
    )


def test_a_band_by_warmth_gives_the_fresh_edge():
    said = wording.verdict(BAND.model_copy(update={"variation": Variation.WARMTH}))
    assert said.startswith(
        "Band: on a fresh server, prompt_tokens 100 passes and 110 fails; a warm server fails at 130"
    )


def test_a_search_that_reached_its_limit_says_what_it_knows_and_how_to_go_on():
    stopped = BAND.model_copy(update={"conclusion": Conclusion.INCONCLUSIVE, "reason": "a limit; --resume goes on"})
    said = closing(as_run(stopped), str(RUN.folder))
    assert "So far, nothing was seen to fail up to prompt_tokens 100" in said
    assert said.endswith(f"--resume --out {RUN.folder}")


def test_a_title_says_from_only_if_a_value_beyond_failed():
    assert " from prompt_tokens 497 " in wording.title(as_run(edge(497, {600: (0, 1)})))
    assert " at prompt_tokens 497 " in wording.title(as_run(edge(497)))
    assert remarks(edge(497))[0].startswith("Nothing above 497 was tried")


def test_a_stray_does_not_read_as_the_edge():
    found = edge(120, {50: (4, 1), 200: (0, 1)}, stray_failures=[50])
    assert tables.results(RUN, found, str).rows[0][1] == "passes, with 1 isolated failure"
    assert "1 isolated failure looked the same, at 50" in remarks(found)[0]


def test_a_run_that_did_not_count_boots_says_nothing_of_them():
    assert "Boots" not in tables.results(RUN, RUN.findings[0], str).header
    assert "boot" not in " ".join(remarks(RUN.findings[0]))


@pytest.mark.charts
def test_a_band_is_shaded(monkeypatch):
    drawn = []
    monkeypatch.setattr(chart, "legend", lambda figure, marks: drawn.extend(figure.axes))
    chart.render_chart(as_run(BAND).model_copy(update={"probe_log": []}))
    assert [(patch.get_x(), patch.get_width()) for patch in drawn[0].patches] == [(100, 30)]


@pytest.mark.parametrize(
    ("now", "change"),
    [
        (edge(125), "unchanged"),
        (edge(131), "boundary-moved"),
        (edge(100), "boundary-moved"),
        (BAND.model_copy(update={"passes_at": 120, "fails_at": 140, "always_fails_from": 150}), "unchanged"),
        (BAND.model_copy(update={"passes_at": 130, "fails_at": 140, "always_fails_from": None}), "boundary-moved"),
    ],
)
def test_an_edge_that_overlaps_a_band_has_not_moved(now, change):
    assert (since(BAND, now), since(now, BAND)) == (change, change)


def test_a_band_can_be_expected():
    wide = Expectation(conclusion="band", fails_at=110, always_fails_from={"min": 120, "max": 140})
    assert mismatches(BAND, [wide]) == []
    assert expected_failing_points([wide]) == [140, 110]
    [mismatch] = mismatches(BAND, [Expectation(always_fails_from=120)])
    assert unexpected(mismatch) == "always_fails_from is 130, not 120"


def test_verify_md_gives_boots_and_doubts_and_no_folder_of_a_patch():
    saved = harness.Verification.model_validate_json(
        (SAVED / "verify/verify.json").read_text().replace("{", '{"folder": ".",', 1)
    )
    before = Retest(effect=Effect.SAME_FAILURE, likeness=Likeness.UNKNOWN)
    after = Retest(effect=Effect.SERVED, served=12, boots=3)
    rows = [saved.proofs[0].rows[0].model_copy(update={"before": before, "after": after})]
    patch = "/srv/patches/fix.diff"
    changed = {"changes": {"patch": [patch]}, "files": {patch: "0"}}
    found = saved.model_copy(update=changed | {"proofs": [saved.proofs[0].model_copy(update={"rows": rows})]})
    text = render_verification(public_verification(found, RUN, ()))
    assert "**FAILS** (the logs do not show whether it is the same bug) | served 12 times on 3 boots" in text
    assert ("fix.diff" in text, "/srv" in text) == (True, False)


def test_scattered_failures_claim_no_single_edge():
    found = edge(200, conclusion="scattered", failing_ranges=[(200, 200)], confidence=0.998, assumption="so")
    assert "Confidence" not in " ".join(remarks(found))
