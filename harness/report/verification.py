"""`verify.md`: one table for the pull request."""

from collections.abc import Iterable, Iterator

from harness.base.privacy import Mask
from harness.base.text import Quote, count_of, show_duration, show_settings, show_value
from harness.probe.failure import one_line
from harness.records.followups import Effect, Proof, Retest, Ruling, Verification
from harness.records.result import Result
from harness.report import tables
from harness.report.markup import bullets, code, table
from harness.runtime.traits import TRAITS

_RULINGS = {
    Ruling.STILL_FAILS: "Still fails",
    Ruling.MOVED: "Not fixed, the boundary only moved",
    Ruling.DIFFERENT_FAILURE: "Not fixed, it fails in another way",
    Ruling.REFUSED: "Not shown to be fixed, requests are refused",
    Ruling.DRAFTING_COLLAPSED: "Not shown to be fixed, draft acceptance collapsed",
    Ruling.NOT_REPRODUCED: "Not shown, the failure did not happen",
    Ruling.NOT_TESTED: "Not tested",
}


def ruling(proof: Proof, quote: Quote = str) -> str:
    whose = f"With {quote(show_settings(proof.variant))}: " if proof.variant else ""
    if proof.ruling == Ruling.UNHARMED:
        return f"{whose}It passed before, and still does."
    if proof.ruling != Ruling.FIXED:
        return f"{whose}{_RULINGS[proof.ruling]}: {quote(proof.reason.rstrip('.'))}."
    served = count_of(proof.rows[0].after.served if proof.rows[0].after else 0, "time")
    rest = ", and the rest of the ladder passes" * (len(proof.rows) > 1)
    return f"{whose}Fixed: the request that failed before the change is served in full {served} after it{rest}."


def render_verification(found: Verification, run: Result, private: Iterable[str]) -> str:
    mask = Mask({*run.private, *private}, in_container=TRAITS[run.runtime].runs_image)
    return mask.text("\n\n".join(_paragraphs(found, run))) + "\n"


def _paragraphs(found: Verification, run: Result) -> Iterator[str]:
    yield from (f"**{ruling(proof, code)}**" for proof in found.proofs)
    rows = [
        [
            code(show_settings(proof.variant)),
            code(show_settings({proof.axis: row.value})) if proof.axis else "as given",
            _cell(row.before),
            _cell(row.after),
            tables.number(row.measures.acceptance_rate, ".1%"),
        ]
        for proof in found.proofs
        for row in proof.rows
    ]
    if rows:
        yield table(
            tables.Table(["Variant", "Request", "Before", "After", "Acceptance after"], rows).without_empty_columns()
        )
    failures = {one_line(finding.failure, code) for finding in run.findings if finding.failure}
    versions = sorted({finding.resolved["vllm"] for finding in run.findings if "vllm" in finding.resolved})
    yield bullets(
        [
            *(_changes(found) or ["No change was named, so the run itself is the “before”."]),
            *(
                f"{code(file.rpartition('/')[2])} has the SHA-256 {code(digest)}"
                for file, digest in found.files.items()
            ),
            *(f"The failure: {failure}" for failure in sorted(failures)),
            f"Scenario {code(found.scenario)}"
            + "".join(f", vLLM {code(version)}" for version in versions)
            + (f", on {code(run.hardware.label)}" if run.hardware else ""),
            f"{count_of(found.boots, 'boot')} in {show_duration(found.wall_seconds)}",
            *(f"Warning: {code(warning)}" for warning in found.warnings),
            *(f"Note: {note}" for note in dict.fromkeys(proof.note for proof in found.proofs if proof.note)),
        ]
    )


def _changes(found: Verification) -> list[str]:
    was = {name: f", from {code(show_value(old))}" for name, old in found.replaced.items() if old not in (None, [], {})}
    return [f"Change: {code(show_settings({name: new}))}{was.get(name, '')}" for name, new in found.changes.items()]


def _cell(tried: Retest | None) -> str:
    if tried is None:
        return "not tried"
    if tried.effect in {Effect.REFUSED, Effect.UNTESTED}:
        return f"{'refused' if tried.effect == Effect.REFUSED else 'not tested'}: {code(tried.detail)}"
    said = {Effect.SERVED: f"served {count_of(tried.served, 'time')}", Effect.SAME_FAILURE: "**FAILS**"}
    return said.get(tried.effect, "a different failure") + f" ({tried.detail})" * (
        tried.boot is None and bool(tried.detail)
    )
