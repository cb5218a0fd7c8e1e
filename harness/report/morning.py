"""The top of a suite's summary: what changed tonight, and since when each failure has been there."""

from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import quote as in_url

from harness.base.terms import Conclusion
from harness.base.text import Quote, count_of, shortened, show_settings
from harness.records.result import Comparison, Finding
from harness.records.suite import Bisection, Fall, Streak, Trend
from harness.report import builds, evidence, facts, wording
from harness.report.markup import block, bullets, code
from harness.report.reasons import but
from harness.report.view import PublicResult, PublicSuite

_IN_HEADLINE = 3
_LONGEST_EDIT = 160
_WHAT_MOVED = {  # the worst first
    Comparison.REGRESSED: "{} regressed",
    Comparison.DIFFERENT_FAILURE: "{} fails in another way",
    Comparison.BOUNDARY_MOVED: "the boundary of {} moved",
    Comparison.FIXED: "{} is fixed",
}
_FIGURES = {  # how each fell, the form of its number, and its unit
    "acceptance_rate": ("acceptance of {} fell", ".0%", ""),
    "tokens_per_second": ("the speed of {} fell", ".1f", " tokens/s"),
    "ttft_seconds": ("the wait for the first token of {} grew", ".2f", " s"),
}


@dataclass(frozen=True)
class _Item:
    """One variant of one scenario."""

    result: PublicResult
    finding: Finding
    outcome: Comparison
    trend: Trend
    bisection: Bisection | None

    def name(self, quote: Quote) -> str:
        return quote(f"{self.result.scenario} {show_settings(self.finding.variant)}".strip())

    @property
    def move(self) -> Comparison | None:
        """How it differs from the last run or, without one, from what the scenario expects."""
        moved = self.outcome if self.trend.before is None else self.trend.change
        return moved if moved in _WHAT_MOVED else None

    @property
    def is_news(self) -> bool:
        return bool(self.move or self.trend.falls or self.trend.lost_answer)

    @property
    def is_red(self) -> bool:
        """True if it fails the night in a way that only the earlier nights show."""
        return self.trend.reason is not None


def lead(suite: PublicSuite, quote: Quote) -> str:
    """Say in one line what is new, or that nothing is. Return "" for a first run that was as expected."""
    items = _items(suite)
    news = [phrase for item in items for phrase in _news(item, quote)]
    for entry in (entry for entry in suite.entries if entry.hunt and Comparison.REGRESSED in entry.outcomes):
        finds = (*entry.hunt.bugs, *entry.hunt.strays) if entry.hunt else ()
        is_new = any(not (find.known or find.met_before) for find in finds)
        news.append(f"the hunt on {quote(entry.scenario)} {'met a new failure' if is_new else 'still fails'}")
    if news:
        return _joined(news, "change")
    if not any((item.trend.before and item.trend.is_answer) or item.is_red for item in items):
        return ""
    untested = sum(entry.outcomes.count(Comparison.NOT_TESTED) for entry in suite.entries)
    start = f"{untested} not tested, and nothing new in the rest" if untested else "nothing new"
    if not untested and any(item.outcome == Comparison.DRAFTING_STOPPED and not item.trend.still_low for item in items):
        start = ""  # it may be new tonight
    still = [
        f"{item.name(quote)} still fails, since {item.trend.streak.since[:10]}"
        for item in items
        if item.trend.streak and item.outcome in _WHAT_MOVED
    ]
    for item in items:
        if item.trend.still_low:
            still.append(f"{item.name(quote)} is still below its usual figures")
        elif item.outcome == Comparison.DRAFTING_STOPPED:
            still.append(f"the drafting of {item.name(quote)} has stopped")
    return "; ".join(filter(None, [start, _joined(still, "problem")]))


def sections(suite: PublicSuite, links: bool) -> Iterator[str]:
    """Yield the paragraphs on each change, and then those on each failure or fall that is not new."""
    items = _items(suite)
    old = [
        item for item in items if (item.finding.saw_failure or item.trend.still_low or item.is_red) and not item.is_news
    ]
    old.sort(key=lambda item: item.outcome not in _WHAT_MOVED)
    for heading, group in (
        ("What changed", [item for item in items if item.is_news]),
        ("Not new", old),
    ):
        yield f"## {heading}" if group else ""
        for item in group:
            yield from _about(item, links)


def _items(suite: PublicSuite) -> list[_Item]:
    """Return each variant that has a run, with the worst change first."""
    found = [
        _Item(entry.result, finding, entry.outcomes[index], entry.trends[index], entry.bisections.get(index))
        for entry in suite.entries
        if entry.result
        for index, finding in enumerate(entry.result.findings)
    ]
    return sorted(found, key=lambda item: [*_WHAT_MOVED, None].index(item.move))


def _joined(phrases: list[str], noun: str) -> str:
    more = len(phrases) - _IN_HEADLINE
    return "; ".join([*phrases[:_IN_HEADLINE], *([f"and {count_of(more, f'more {noun}')}"] if more > 0 else [])])


def _news(item: _Item, quote: Quote) -> Iterator[str]:
    """Yield a phrase for each thing that has changed in a variant."""
    name, streak = item.name(quote), item.trend.streak
    if item.move == Comparison.REGRESSED and item.trend.before is None:
        yield f"{name} fails in its first run"
    elif item.move:
        yield _WHAT_MOVED[item.move].format(name) + (_where(streak, item.bisection, quote) if streak else "")
    elif item.trend.lost_answer:
        yield f"{name} no longer gives an answer"
    yield from (_fall(fall, name) for fall in item.trend.falls)


def _where(streak: Streak, bisection: Bisection | None, quote: Quote) -> str:
    """Name the commit of a change that is new tonight, or else the two builds that it lies between."""
    if not streak.suspects or len(streak.folders) > 1:
        return ""
    if bisection and bisection.conclusion == Conclusion.ALWAYS_FAILS:
        return ", and the last good build now fails too"
    turn = bisection.turn if bisection and bisection.confirmed else None
    if turn and turn.kind == "broken" and not turn.skipped:
        subject = f", {quote(turn.after.subject)}" if turn.after.subject else ""
        return f" in {quote(turn.after.name)}{subject}" + (", or in another package" if turn.packages else "")
    good, bad = (turn.before, turn.after) if turn and turn.kind == "broken" else streak.suspects
    return f" between {quote(good.name)} and {quote(bad.name)}" if good.name and bad.name and good != bad else ""


def _fall(fall: Fall, name: str) -> str:
    words, form, unit = _FIGURES[fall.figure]
    now = "no drafts" if fall.now is None else f"{fall.now:{form}}"
    return f"{words.format(name)} from {fall.before:{form}} to {now}{unit}"


def _brief(finding: Finding) -> str:
    """Return a finding's answer in a few words, which say what the numbers are."""
    if finding.conclusion == Conclusion.BOUNDARY and finding.failure:
        passes, fails = (wording.quoted_value(each, code) for each in (finding.passes_at, finding.fails_at))
        what = finding.failure.exception or finding.failure.symptom
        return f"{code(finding.axis or '')} {passes} passes and {fails} fails, with {code(what)}"
    return code(wording.brief(finding))


def _about(item: _Item, links: bool) -> Iterator[str]:
    """Yield a variant's heading, what is known of its history, and the command that bisects it."""
    finding, trend, bisection = item.finding, item.trend, item.bisection
    state = item.move or (trend.change if trend.falls else None) or item.outcome
    yield f"### {item.name(code)}: {'still failing' if state in _WHAT_MOVED and not item.move else state.words}"
    was = f" The last run had {_brief(trend.before)}." if (item.move or trend.lost_answer) and trend.before else ""
    lines = [f"Tonight: {_brief(finding)}.{was}"]
    lines += [but(trend.reason, code)] if trend.reason else []
    lines += evidence.fix_doubt(finding, code)
    lines += _edits(trend.edits) if item.is_news else ()
    lines += [code(finding.reason)] if trend.lost_answer and finding.reason else []
    for fall in (*trend.falls, *trend.still_low):
        at = f", at {code(finding.axis)} {wording.quoted_value(fall.value, code)}" if finding.axis else ""
        lines.append(f"On the same hardware, {_fall(fall, 'its requests')}{at}.")
    if (trend.falls or trend.lost_answer) and trend.before and trend.before.build.name:
        now = f", and is now {code(finding.build.name)}" if finding.build.name else ""
        now = ", and still is" if finding.build.name == trend.before.build.name else now
        lines.append(f"The build was {code(trend.before.build.name)}{now}.")
    if finding.saw_failure and trend.streak:
        lines += _since(trend.streak, has_command=bisection is not None, is_edited=bool(trend.edits))
    lines += _bisected(bisection, links) if bisection else ()
    yield bullets([*lines, *facts.issue_of(item.result, code)])
    yield block(bisection.command, "sh") if bisection else ""


def _edits(edits: list[str]) -> Iterator[str]:
    """Say what has changed in the scenario since the last run, if anything has."""
    if edits:
        shown = [code(shortened(each, _LONGEST_EDIT)) for each in edits]
        yield f"Changed since the last run: {wording.listed(shown)}."


def _since(streak: Streak, *, has_command: bool, is_edited: bool) -> Iterator[str]:
    """Say since when a failure has been there, which build last passed, and why it cannot be bisected if it cannot."""
    when = "tonight" if streak.runs == 1 else f"{streak.since[:10]}, in {count_of(streak.runs, 'run')}"
    good, bad = (
        code(build.name) or "an unknown build" if build else "" for build in (streak.last_good, streak.first_bad)
    )
    yield f"Failing since {when}. " + (f"Last good: {good}. First bad: {bad}." if good else "No earlier run passed.")
    if has_command:
        return
    if streak.last_good and not streak.suspects:
        yield "The last good run did not try this value on this hardware, so the bug may be older."
    elif streak.suspects and streak.suspects[0] == streak.suspects[1] and streak.suspects[0].name:
        is_explained = is_edited or streak.runs > 1
        yield "The build is the same" + (
            "." if is_explained else ", and so is the scenario. Look at the models or the host."
        )
    elif streak.suspects and not all(build.revision for build in streak.suspects):
        yield "It cannot be bisected, because one of those builds does not say which commit it is."
    elif streak.suspects and streak.suspects[0].revision == streak.suspects[1].revision:
        yield "Both builds name the same commit of vLLM, so there is nothing to bisect. Look at what else they hold."


def _bisected(bisection: Bisection, links: bool) -> Iterator[str]:
    """Say what the search for the commit has found."""
    report = f" [Its report]({in_url(f'{bisection.folder}/report.md')})." if links and bisection.folder else ""
    if bisection.turn:
        yield builds.sentence(bisection.turn, code, confirmed=bisection.confirmed) + report
        yield from builds.other_packages(bisection.turn, code)
    elif bisection.conclusion == Conclusion.ALWAYS_FAILS:
        yield f"The last good build now fails too. Look at other packages, the scenario or the host.{report}"
    elif bisection.verdict:
        yield f"Bisecting it named no commit{'' if bisection.finished else ' yet'}: {code(bisection.verdict)}{report}"
