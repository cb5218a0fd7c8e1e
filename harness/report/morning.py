"""The top of a suite's summary: what changed tonight, and since when each failure has been there."""

from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import quote as in_url

from harness.base.terms import Conclusion
from harness.base.text import Quote, count_of, shortened, show_settings
from harness.records.build import Build
from harness.records.result import Comparison, Finding
from harness.records.suite import Bisection, Fall, Streak, Trend
from harness.report import builds, evidence, facts, wording
from harness.report.markup import block, bullets, code
from harness.report.reasons import but
from harness.report.view import PublicResult, PublicSuite

_IN_HEADLINE = 3
_LONGEST_EDIT = 160
_PHRASE_BY_CHANGE = {  # the worst first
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
        return moved if moved in _PHRASE_BY_CHANGE else None

    @property
    def is_news(self) -> bool:
        return bool(self.move or self.trend.falls or self.trend.lost_answer)

    @property
    def is_red(self) -> bool:
        """True if it fails the night in a way that only the earlier nights show."""
        return self.trend.reason is not None


def lead(suite: PublicSuite, quote: Quote) -> str:
    """Return the headline of a nightly suite: what has changed since the last run, or that nothing has.

    Without any change, it goes on to the problems that are still there. Return "" for a first run that was as expected.
    """
    items = _items(suite)
    news = [phrase for item in items for phrase in _news(item, quote)]
    news += _news_of_hunts(suite, quote)
    if news:
        return _joined(news, "change")
    # "Nothing new" needs a comparison with earlier runs: a variant with an answer both then and tonight, or one that
    # fails the suite in a way that only those runs show (`is_red`).
    has_history = any((item.trend.before and item.trend.is_answer) or item.is_red for item in items)
    if not has_history:
        return ""
    old_problems = _joined(list(_old_problems(items, quote)), "problem")
    return "; ".join(filter(None, [_nothing_new(suite, items), old_problems]))


def _news_of_hunts(suite: PublicSuite, quote: Quote) -> Iterator[str]:
    """Yield a phrase for each hunt that makes the nightly suite fail, which says whether any of its failures is new."""
    for entry in suite.entries:
        if entry.hunt and Comparison.REGRESSED in entry.outcomes:
            finds = (*entry.hunt.bugs, *entry.hunt.strays)
            is_new = any(not (find.known or find.met_before) for find in finds)
            yield f"the hunt on {quote(entry.scenario)} {'met a new failure' if is_new else 'still fails'}"


def _nothing_new(suite: PublicSuite, items: list[_Item]) -> str:
    """Return the phrase "nothing new", with the number of variants that were not tested if there are any.

    Otherwise return "" if a variant has stopped drafting and no earlier run had shown a fall, since that may be new.
    """
    untested = sum(entry.outcomes.count(Comparison.NOT_TESTED) for entry in suite.entries)
    if untested:
        return f"{untested} not tested, and nothing new in the rest"
    may_have_stopped_tonight = any(
        item.outcome == Comparison.DRAFTING_STOPPED and not item.trend.still_low for item in items
    )
    return "" if may_have_stopped_tonight else "nothing new"


def _old_problems(items: list[_Item], quote: Quote) -> Iterator[str]:
    """Yield a phrase for each variant that still fails, and then for each that is still slow or does not draft.

    A streak is the runs in a row that have had one failure. `still_low` has the figures that fell in an earlier run.
    """
    for item in items:
        # The keys of `_PHRASE_BY_CHANGE` are the outcomes that differ from what the scenario expects.
        if item.trend.streak and item.outcome in _PHRASE_BY_CHANGE:
            date = item.trend.streak.since[:10]  # YYYY-MM-DD, without the time
            yield f"{item.name(quote)} still fails, since {date}"
    for item in items:
        if item.trend.still_low:
            yield f"{item.name(quote)} is still below its usual figures"
        elif item.outcome == Comparison.DRAFTING_STOPPED:
            yield f"the drafting of {item.name(quote)} has stopped"


def sections(suite: PublicSuite, links: bool) -> Iterator[str]:
    """Yield the sections "What changed" and "Not new" of a suite's summary, with paragraphs on each variant in them.

    "Not new" has the variants that fail, are still slow, or make the suite fail, without any change tonight. Those that
    differ from what their scenario expects come first. With `links`, a bisection links to its report.
    """
    items = _items(suite)
    old_problems = [
        item for item in items if (item.finding.saw_failure or item.trend.still_low or item.is_red) and not item.is_news
    ]
    # The keys of `_PHRASE_BY_CHANGE` are the outcomes that differ from what is expected, and False sorts first.
    old_problems.sort(key=lambda item: item.outcome not in _PHRASE_BY_CHANGE)
    for heading, group in (
        ("What changed", [item for item in items if item.is_news]),
        ("Not new", old_problems),
    ):
        yield f"## {heading}" if group else ""
        for item in group:
            yield from _variant_section(item, links)


def _items(suite: PublicSuite) -> list[_Item]:
    """Return each variant that has a run, with the worst change first."""
    items = [
        _Item(entry.result, finding, entry.outcomes[index], entry.trends[index], entry.bisections.get(index))
        for entry in suite.entries
        if entry.result
        for index, finding in enumerate(entry.result.findings)
    ]
    # `item.move` is one of these keys, which are in that order, or None if the finding has not changed.
    worst_first = [*_PHRASE_BY_CHANGE, None]
    return sorted(items, key=lambda item: worst_first.index(item.move))


def _joined(phrases: list[str], noun: str) -> str:
    """Join the first few phrases for a headline, and count the rest, as in "and 2 more changes"."""
    shown = phrases[:_IN_HEADLINE]
    if rest := phrases[_IN_HEADLINE:]:
        shown.append(f"and {count_of(len(rest), f'more {noun}')}")
    return "; ".join(shown)


def _news(item: _Item, quote: Quote) -> Iterator[str]:
    """Yield a phrase for each thing that has changed in a variant tonight.

    `item.move` says how its finding differs from the last run's, or from what is expected if this is the first run. A
    fall is a figure, such as the speed, that is far worse than before.
    """
    name = item.name(quote)
    streak = item.trend.streak
    if item.move == Comparison.REGRESSED and item.trend.before is None:
        yield f"{name} fails in its first run"
    elif item.move:
        yield _PHRASE_BY_CHANGE[item.move].format(name) + (
            _where_it_began(streak, item.bisection, quote) if streak else ""
        )
    elif item.trend.lost_answer:
        yield f"{name} no longer gives an answer"
    yield from (_fall(fall, name) for fall in item.trend.falls)


def _where_it_began(streak: Streak, bisection: Bisection | None, quote: Quote) -> str:
    """Return the end of a phrase that names the commit which broke a variant, or the two builds that it lies between.

    `streak` is the runs in a row that have had the failure, and its suspects are the last build that passed and the
    first that failed. Return "" if those are not known, or if the failure is not new tonight.
    """
    is_old = len(streak.folders) > 1  # it has a folder for each run since the value stopped passing
    if not streak.suspects or is_old:
        return ""
    if bisection and bisection.conclusion == Conclusion.ALWAYS_FAILS:
        return ", and the last good build now fails too"
    turn = bisection.turn if bisection and bisection.confirmed else None
    if turn is None or turn.kind != "broken":
        return _between(*streak.suspects, quote)
    if turn.skipped:
        return _between(turn.before, turn.after, quote)
    subject = f", {quote(turn.after.subject)}" if turn.after.subject else ""
    return f" in {quote(turn.after.name)}{subject}" + (", or in another package" if turn.packages else "")


def _between(good: Build, bad: Build, quote: Quote) -> str:
    """Return " between GOOD and BAD", or "" unless those are two different builds with names."""
    return f" between {quote(good.name)} and {quote(bad.name)}" if good.name and bad.name and good != bad else ""


def _fall(fall: Fall, name: str) -> str:
    """Say how one figure got worse, as in "acceptance of NAME fell from 80% to 20%"."""
    phrase, number_format, unit = _FIGURES[fall.figure]
    now = "no drafts" if fall.now is None else f"{fall.now:{number_format}}"
    return f"{phrase.format(name)} from {fall.before:{number_format}} to {now}{unit}"


def _brief(finding: Finding) -> str:
    """Return a finding's answer in a few words, which say what the numbers are."""
    if finding.conclusion == Conclusion.BOUNDARY and finding.failure:
        passes, fails = (wording.quoted_value(value, code) for value in (finding.passes_at, finding.fails_at))
        error = finding.failure.exception or finding.failure.symptom
        return f"{code(finding.axis or '')} {passes} passes and {fails} fails, with {code(error)}"
    return code(wording.brief(finding))


def _variant_section(item: _Item, links: bool) -> Iterator[str]:
    """Yield a variant's heading, what is known of its history, and the command that bisects it.

    Its history is tonight's answer, the figures that fell, since when it has failed, and what a search for the commit
    found or why there was none. With `links`, that search links to its report.
    """
    trend = item.trend
    bisection = item.bisection
    yield f"### {item.name(code)}: {_state(item)}"
    lines = [*_tonight(item), *_falls(item.finding, trend)]
    if trend.before and (trend.falls or trend.lost_answer):
        lines += _change_of_build(trend.before.build, item.finding.build)
    if item.finding.saw_failure and trend.streak:
        lines += _failing_since(trend.streak)
        if bisection is None:
            lines += _why_not_bisected(trend.streak, is_edited=bool(trend.edits))
    if bisection:
        lines += _bisection_result(bisection, links)
    yield bullets([*lines, *facts.issue_of(item.result, code)])
    if bisection:
        yield block(bisection.command, "sh")


def _state(item: _Item) -> str:
    """Return the words for a variant's heading.

    They are the change in its finding, or else which figure fell, or else how it compares with what is expected. A
    difference from what is expected that is not new reads "still failing".
    """
    if item.move:
        return item.move.words
    change = item.trend.change if item.trend.falls else None
    state = change or item.outcome
    differs_from_expected = state in _PHRASE_BY_CHANGE
    return "still failing" if differs_from_expected else state.words


def _tonight(item: _Item) -> Iterator[str]:
    """Yield tonight's answer for a variant, the last run's if that differs, and what may explain the difference.

    The further sentences say why the variant fails the suite, why a fix is in doubt, what was edited in the scenario,
    and why there is no answer.
    """
    finding = item.finding
    trend = item.trend
    if trend.before and (item.move or trend.lost_answer):
        yield f"Tonight: {_brief(finding)}. The last run had {_brief(trend.before)}."
    else:
        yield f"Tonight: {_brief(finding)}."
    if trend.reason:
        yield but(trend.reason, code)
    yield from evidence.fix_doubt(finding, code)
    if item.is_news:
        yield from _edits(trend.edits)
    if trend.lost_answer and finding.reason:
        yield code(finding.reason)


def _falls(finding: Finding, trend: Trend) -> Iterator[str]:
    """Yield a sentence for each figure, such as the speed, that has got worse tonight or still is."""
    for fall in (*trend.falls, *trend.still_low):
        at = f", at {code(finding.axis)} {wording.quoted_value(fall.value, code)}" if finding.axis else ""
        yield f"On the same hardware, {_fall(fall, 'its requests')}{at}."


def _change_of_build(before: Build, now: Build) -> Iterator[str]:
    """Say which build the last run had, if that is known, and whether tonight's is another."""
    if not before.name:
        return
    if now.name == before.name:
        yield f"The build was {code(before.name)}, and still is."
    elif now.name:
        yield f"The build was {code(before.name)}, and is now {code(now.name)}."
    else:
        yield f"The build was {code(before.name)}."


def _edits(edits: list[str]) -> Iterator[str]:
    """Say what has changed in the scenario since the last run, if anything has."""
    if edits:
        shown = [code(shortened(each, _LONGEST_EDIT)) for each in edits]
        yield f"Changed since the last run: {wording.listed(shown)}."


def _failing_since(streak: Streak) -> Iterator[str]:
    """Say since when a failure has been there, and which builds were the last to pass and the first to fail."""
    first_day = streak.since[:10]  # YYYY-MM-DD, without the time
    when = "tonight" if streak.runs == 1 else f"{first_day}, in {count_of(streak.runs, 'run')}"
    if streak.last_good:
        good, bad = (code(build.name) or "an unknown build" for build in (streak.last_good, streak.first_bad))
        yield f"Failing since {when}. Last good: {good}. First bad: {bad}."
    else:
        yield f"Failing since {when}. No earlier run passed."


def _why_not_bisected(streak: Streak, *, is_edited: bool) -> Iterator[str]:
    """Yield the reason, if one is known, why no commit can be blamed for a failure.

    `streak` is the runs in a row that have had it, and its suspects are the builds between which the failing value
    stopped passing. `is_edited` says that the scenario changed since the last run.
    """
    if not streak.suspects:
        if streak.last_good:
            yield "The last good run did not try this value on this hardware, so the bug may be older."
        return
    good, bad = streak.suspects
    if good == bad and good.name:
        if is_edited or streak.runs > 1:
            yield "The build is the same."
        else:
            yield "The build is the same, and so is the scenario. Look at the models or the host."
    elif not (good.revision and bad.revision):
        yield "It cannot be bisected, because one of those builds does not say which commit it is."
    elif good.revision == bad.revision:
        yield "Both builds name the same commit of vLLM, so there is nothing to bisect. Look at what else they hold."


def _bisection_result(bisection: Bisection, links: bool) -> Iterator[str]:
    """Say what the search for the commit has found."""
    link = f" [Its report]({in_url(f'{bisection.folder}/report.md')})." if links and bisection.folder else ""
    if bisection.turn:  # it found the two builds between which the failure begins or ends
        yield builds.sentence(bisection.turn, code, confirmed=bisection.confirmed) + link
        yield from builds.other_packages(bisection.turn, code)
    elif bisection.conclusion == Conclusion.ALWAYS_FAILS:
        yield f"The last good build now fails too. Look at other packages, the scenario or the host.{link}"
    elif bisection.verdict:
        yield f"Bisecting it named no commit{'' if bisection.finished else ' yet'}: {code(bisection.verdict)}{link}"
