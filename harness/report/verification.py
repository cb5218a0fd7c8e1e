"""`verify.md`: one table for the pull request."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby

from harness.base.terms import Likeness
from harness.base.text import Quote, count_of, shortened, show_duration, show_settings, show_value
from harness.logs.describe import one_line
from harness.records.followups import Effect, Proof, ProofRow, Retest, Role, Ruling, Verification
from harness.report import facts, reasons, tables
from harness.report.markup import bullets, code, table
from harness.report.view import PublicResult, PublicVerification
from harness.report.wording import boots_used
from harness.rulings.fix import is_accepted_rejection
from harness.search.chance import rate_missed

_LONGEST_REASON, _LONGEST_CELL = 240, 80
_ONLY_TO_LOOK = {Role.LONGER_REPLY, Role.REPLY, Role.AFTER_A_WAIT}
_RULINGS = {
    Ruling.STILL_FAILS: "Still fails",
    Ruling.MOVED: "Not fixed, the boundary only moved",
    Ruling.DIFFERENT_FAILURE: "Not fixed, it fails in another way",
    Ruling.REFUSED: "Not shown to be fixed, requests are refused",
    Ruling.REFUSED_AT_BOOT: "Not shown to be fixed, the configuration is refused at boot",
    Ruling.DRAFTING_COLLAPSED: "Not shown to be fixed, draft acceptance collapsed",
    Ruling.GARBAGE: "Not shown to be fixed, the replies are garbage",
    Ruling.NOTHING_CHANGED: "Not shown to be fixed, nothing is known to have changed",
    Ruling.NOT_REPRODUCED: "Not shown, the failure did not happen",
    Ruling.NOT_TESTED: "Not tested",
}


def ruling(proof: Proof, quote: Quote = str) -> str:
    """Say in one sentence whether the change fixed one variant."""
    whose = f"With {quote(show_settings(proof.variant))}: " if proof.variant else ""
    if proof.ruling == Ruling.UNHARMED:
        return f"{whose}It passed before, and still does."
    if proof.ruling != Ruling.FIXED:
        reason = shortened(proof.reason, _LONGEST_REASON)
        return f"{whose}{_RULINGS[proof.ruling]}: {quote(reason.rstrip('.'))}."
    return whose + _fixed(proof, quote)


def _fixed(proof: Proof, quote: Quote) -> str:
    """Say how a variant is fixed: the request that failed is now served, or it is rejected as the user has accepted."""
    first, *others = proof.rows
    after = first.after or Retest(effect=Effect.SERVED)
    if is_accepted_rejection(first):
        fits = [row for row in others if row.after and row.after.effect == Effect.SERVED][-1]
        served = quote(show_settings(fits.at)) if fits.at else "a plain request"
        rejected = f"the request that failed is rejected with HTTP {after.refusal}"
        return f"Fixed by rejection: {rejected}, the server lives, and {served} is served."
    served = count_of(after.served, "time")
    boots = f", on {after.boots} boots" if after.boots > 1 else ""
    rest = ", and the rest of the ladder passes" if any(row.role == Role.LADDER for row in others) else ""
    if rejected_row := next(filter(is_accepted_rejection, others), None):
        rest = f", and {quote(show_settings(rejected_row.at))} is rejected, as you have accepted"
    return f"Fixed: the request that failed before the change is served in full {served} after it{boots}{rest}."


def notes_of(found: Verification) -> list[str]:
    """Return the distinct notes of a verification's variants."""
    return list(dict.fromkeys(note for proof in found.proofs for note in _notes(proof) if note))


def _notes(proof: Proof) -> Iterator[str]:
    """Yield what a fix leaves open: how rare a failure could have been missed, and other bugs past the rungs."""
    yield proof.note
    if proof.ruling != Ruling.FIXED:
        return
    own = [row.after for row in proof.rows if row.after and row.role in {Role.FAILING, Role.OTHER_PROMPTS}]
    if passes := sum(each.served for each in own):
        yield (
            f"with {count_of(passes, 'request')} served at the failing value, a failure that comes up to "
            f"{rate_missed(passes):.0%} of the time could have been missed (at 95% confidence)"
        )
    for row in proof.rows:
        if row.after and row.after.failure:
            where = f"at {show_settings(row.at)}, " if row.at else ""
            yield f"{where}past what the run tried, there is another failure: {one_line(row.after.failure)}"


def render_verification(found: PublicVerification) -> str:
    """Return `verify.md`."""
    text = "\n\n".join(_paragraphs(found, found.run))
    # A folder on this machine means nothing to the reader of a pull request.
    for file in sorted({*found.files, *(found.replaced.get("patch") or ())}, key=len, reverse=True):
        for written in (file, json.dumps(file)[1:-1]):
            text = text.replace(written, written.rpartition("/")[2])
    return text + "\n"


def _paragraphs(found: Verification, run: PublicResult) -> Iterator[str]:
    """Yield the paragraphs of `verify.md`: the rulings, the table, and its context."""
    yield from (f"**{ruling(proof, code)}**" for proof in found.proofs)
    rows = [_cells(proof, alike) for proof in found.proofs for alike in _grouped(proof.rows)]
    if rows:
        header = ["Variant", "Request", "Before", "After", "Acceptance after"]
        yield table(tables.Table(header, rows).without_empty_columns())
    yield bullets(_context(found, run))


def _grouped(rows: Sequence[ProofRow]) -> Iterator[list[ProofRow]]:
    """Yield the rows that share a line of the table: values past the edge that were all served, or all rejected.

    The requests that only served to look at the server get no line, unless something went wrong with them.
    """

    def key(row: ProofRow) -> object:
        """Return what neighbouring rows must have in common to share a line.

        A row that stands alone gets its own id.
        """
        role = Role.BEYOND if row.role == Role.NEXT else row.role
        is_quiet = row.after and not row.after.failure and role in {Role.NEAR, Role.BEYOND, Role.OTHER_PROMPTS}
        return (role, row.after.effect, list(row.at), bool(row.before)) if is_quiet and row.after else id(row)

    shown = (row for row in rows if row.role not in _ONLY_TO_LOOK or not row.after or row.after.effect != Effect.SERVED)
    for _, alike in groupby(shown, key):
        yield list(alike)


def _cells(proof: Proof, alike: Sequence[ProofRow]) -> list[str]:
    """Return one line of the table."""
    first, last = alike[0], alike[-1]
    request = code(show_settings(first.at)) or "as given"
    after = _cell(first.after)
    if first.at != last.at:
        request += f" to {code(show_settings(last.at))} ({count_of(len(alike), 'value')})"
        after = "served" if first.after and first.after.effect == Effect.SERVED else after
    request += ", other prompts" if first.role == Role.OTHER_PROMPTS else ""
    acceptance = tables.number(last.measures.acceptance_rate, ".1%")
    return [code(show_settings(proof.variant)), request, _cell(first.before), after, acceptance]


def _context(found: Verification, run: PublicResult) -> Iterator[str]:
    """Yield the lines under the table: the change, the failure, the build, the effort, and any warnings."""
    yield from _change(found)
    yield from sorted({f"The failure: {one_line(each.failure, code)}" for each in run.findings if each.failure})
    versions = "".join(f", vLLM {code(version)}" for version in facts.vllm_versions([run]))
    yield f"Scenario {code(found.scenario)}{versions}" + (f", on {code(run.hardware.label)}" if run.hardware else "")
    yield f"{boots_used(found.boots, found.unused_spares)} in {show_duration(found.wall_seconds)}"
    yield from (f"Warning: {code(warning)}" for warning in found.warnings)
    if any(proof.ruling == Ruling.FIXED and _has_drafted(proof) for proof in found.proofs):
        yield "The server still drafts, and its acceptance has not collapsed"
    yield from (f"Note: {code(note)}" for note in notes_of(found))


def _change(found: Verification) -> Iterator[str]:
    """Yield a line for each setting that the fix changes, and one with the digest of each file that it uses."""
    for name, new in found.changes.items():
        old = found.replaced.get(name)
        was = "" if old in (None, [], {}) else f", from {code(show_value(old))}"
        yield f"Change: {code(show_settings({name: new}))}{was}"
    if not found.changes:
        differs = ", ".join(dict.fromkeys(name for proof in found.proofs for name in proof.differences))
        yield f"No change was named, so the run itself is the “before”. Changed since: {differs or 'nothing known'}"
    for file, digest in found.files.items():
        yield f"{code(file)} has the SHA-256 {code(digest)}"


def _has_drafted(proof: Proof) -> bool:
    return any(row.measures.acceptance_rate is not None for row in proof.rows)


def _cell(tried: Retest | None) -> str:
    """Return the table's cell for a request before or after the change."""
    if tried is None:
        return "not tried"
    if tried.refused_at_boot:
        return f"refused at boot: {code(tried.detail)}"
    if tried.effect in {Effect.REFUSED, Effect.UNTESTED}:
        detail = shortened(tried.detail, _LONGEST_CELL)
        return f"{'refused' if tried.effect == Effect.REFUSED else 'not tested'}: {code(detail)}"
    said = {Effect.SERVED: reasons.times_served(tried), Effect.SAME_FAILURE: "**FAILS**"}
    detail = f" ({tried.detail})" if tried.boot is None and tried.detail else ""
    doubt = f" ({reasons.CANNOT_TELL})" if tried.likeness == Likeness.UNKNOWN else ""
    return said.get(tried.effect, "a different failure") + detail + doubt
