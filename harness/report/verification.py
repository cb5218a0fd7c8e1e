"""`verify.md`: one table for the pull request."""

import json
from collections.abc import Iterable, Iterator

from harness.base.privacy import Mask
from harness.base.terms import Likeness
from harness.base.text import Quote, count_of, show_duration, show_settings, show_value
from harness.probe.failure import one_line
from harness.records.followups import Effect, Proof, Retest, Ruling, Verification
from harness.records.result import Result
from harness.report import facts, tables, wording
from harness.report.markup import bullets, code, table
from harness.report.wording import boots_used
from harness.runtime.traits import TRAITS

_RULINGS = {
    Ruling.STILL_FAILS: "Still fails",
    Ruling.MOVED: "Not fixed, the boundary only moved",
    Ruling.DIFFERENT_FAILURE: "Not fixed, it fails in another way",
    Ruling.REFUSED: "Not shown to be fixed, requests are refused",
    Ruling.REFUSED_AT_BOOT: "Not shown to be fixed, the configuration is refused at boot",
    Ruling.DRAFTING_COLLAPSED: "Not shown to be fixed, draft acceptance collapsed",
    Ruling.NOT_REPRODUCED: "Not shown, the failure did not happen",
    Ruling.NOT_TESTED: "Not tested",
}


def ruling(proof: Proof, quote: Quote = str) -> str:
    """Say in one sentence whether the change fixed one variant."""
    whose = f"With {quote(show_settings(proof.variant))}: " if proof.variant else ""
    if proof.ruling == Ruling.UNHARMED:
        return f"{whose}It passed before, and still does."
    if proof.ruling != Ruling.FIXED:
        return f"{whose}{_RULINGS[proof.ruling]}: {quote(proof.reason.rstrip('.'))}."
    after = proof.rows[0].after or Retest(effect=Effect.SERVED)
    served, boots = count_of(after.served, "time"), f", on {after.boots} boots" if after.boots > 1 else ""
    rest = ", and the rest of the ladder passes" if len(proof.rows) > 1 else ""
    return f"{whose}Fixed: the request that failed before the change is served in full {served} after it{boots}{rest}."


def notes_of(found: Verification) -> list[str]:
    """Return the distinct notes of a verification's variants."""
    return list(dict.fromkeys(proof.note for proof in found.proofs if proof.note))


def render_verification(found: Verification, run: Result, private: Iterable[str]) -> str:
    """Return `verify.md`, with the run's private text and the text in `private` masked."""
    mask = Mask({*run.private, *private}, in_container=TRAITS[run.runtime].runs_image)
    text = "\n\n".join(_paragraphs(found, run))
    # A folder on this machine means nothing to the reader of a pull request.
    for file in sorted({*found.files, *(found.replaced.get("patch") or ())}, key=len, reverse=True):
        for written in (file, json.dumps(file)[1:-1]):
            text = text.replace(written, written.rpartition("/")[2])
    return mask.text(text) + "\n"


def _paragraphs(found: Verification, run: Result) -> Iterator[str]:
    """Yield the paragraphs of `verify.md`: the rulings, the table, and its context."""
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
        header = ["Variant", "Request", "Before", "After", "Acceptance after"]
        yield table(tables.Table(header, rows).without_empty_columns())
    yield bullets(_context(found, run))


def _context(found: Verification, run: Result) -> Iterator[str]:
    """Yield the lines under the table: the change, the failure, the build, the effort, and any warnings."""
    for name, new in found.changes.items():
        old = found.replaced.get(name)
        was = "" if old in (None, [], {}) else f", from {code(show_value(old))}"
        yield f"Change: {code(show_settings({name: new}))}{was}"
    if not found.changes:
        yield "No change was named, so the run itself is the “before”."
    for file, digest in found.files.items():
        yield f"{code(file)} has the SHA-256 {code(digest)}"
    yield from sorted({f"The failure: {one_line(each.failure, code)}" for each in run.findings if each.failure})
    versions = "".join(f", vLLM {code(version)}" for version in facts.vllm_versions([run]))
    yield f"Scenario {code(found.scenario)}{versions}" + (f", on {code(run.hardware.label)}" if run.hardware else "")
    yield f"{boots_used(found.boots, found.unused_spares)} in {show_duration(found.wall_seconds)}"
    yield from (f"Warning: {code(warning)}" for warning in found.warnings)
    yield from (f"Note: {note}" for note in notes_of(found))


def _cell(tried: Retest | None) -> str:
    """Return the table's cell for a request before or after the change."""
    if tried is None:
        return "not tried"
    if tried.refused_at_boot:
        return f"refused at boot: {code(tried.detail)}"
    if tried.effect in {Effect.REFUSED, Effect.UNTESTED}:
        return f"{'refused' if tried.effect == Effect.REFUSED else 'not tested'}: {code(tried.detail)}"
    said = {Effect.SERVED: wording.times_served(tried), Effect.SAME_FAILURE: "**FAILS**"}
    detail = f" ({tried.detail})" if tried.boot is None and tried.detail else ""
    doubt = f" ({wording.CANNOT_TELL})" if tried.likeness == Likeness.UNKNOWN else ""
    return said.get(tried.effect, "a different failure") + detail + doubt
