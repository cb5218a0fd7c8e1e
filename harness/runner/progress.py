"""Progress: what a run is doing, worked out from the events that it journals."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean

from harness.base.redact import Redactor
from harness.base.text import show_duration, show_settings, show_value
from harness.journal.state import EndedProbe, RunState
from harness.records import events
from harness.records.failure import one_line
from harness.records.hunt import Fate
from harness.records.outcome import Outcome, Status
from harness.records.problem import Purpose
from harness.scenario import axes
from harness.search.ahead.estimate import estimate
from harness.search.evidence.tally import read_evidence

_WHY = {
    Purpose.RUNG: "rung",
    Purpose.BISECT: "bisecting",
    Purpose.REPEAT: "repeat",
    Purpose.WITNESS: "checking that the server still works",
    Purpose.BEYOND: "away from the boundary",
    Purpose.RECHECK: "checking this side again",
    Purpose.SAME_PROMPT: "the same prompt again",
    Purpose.CONFIRM: "confirming",
    Purpose.HINT: "following a hint",
    Purpose.SWEEP: "decoding across the bracket",
}
_FATES = {
    Fate.REDUCED: "reduced; bisecting it in bugs/{}",
    Fate.BUG: "found: {}",
    Fate.REPEAT: "that was {} again",
    Fate.NOT_REPRODUCED: "that failure did not come again",
    Fate.NOT_TRIED: "no boots or time were left to confirm that failure",
}


@dataclass(frozen=True)
class Progress:
    """Where a run stands. The wording of its texts may change between releases."""

    activity: str = "starting"  # what is going on now
    line: str | None = None  # what has just happened, if it is worth a line of its own
    bracket: str | None = None
    boots: int = 0
    boots_left: int | None = None  # a guess, for the current variant
    elapsed: float = 0
    seconds_left: float | None = None


Show = Callable[[Progress], None]


class Narrator:
    """Turns events into calls of the user's `on_progress`."""

    def __init__(self, state: RunState, redactor: Redactor, show: Show | None) -> None:
        self._state, self._redactor, self._show = state, redactor, show
        self._now = Progress(boots=len(state.boots), elapsed=state.elapsed)
        self._variant: int | None = None
        self._last_pass: object = None
        self._estimated_at: dict[int, int] = {}  # by variant: how many attempts it had
        self._began = time.monotonic() - state.elapsed

    def say(self, activity: str) -> None:
        """Show what is going on now, in place of the last activity."""
        self._emit(None, self._redactor.text(activity))

    def tell(self, event: events.Event, attempt: EndedProbe | None) -> None:
        """Show an event that has just been recorded. `attempt` is the one that it ended, if any."""
        if self._show is None:
            return
        variants = self._state.started.variants
        match event:
            case events.Noted():
                self._emit(f"{'warning' if event.warning else 'note'}: {event.text}")
            case events.Planned() if len(variants) > 1 and event.variant != self._variant:
                self._variant = event.variant
                settings = show_settings(variants[event.variant])
                self._emit(f"variant {event.variant + 1} of {len(variants)}: {settings}")
            case events.Booting() | events.Taken():
                self._show_boot(event)
            case events.Ready():
                self._emit(f"boot {event.boot}: serving after {show_duration(event.seconds)}")
            case events.NotReady() if attempt:
                self._update_estimate(attempt)
                self._emit((f"boot {event.boot}: " if event.boot else "") + _describe(event.outcome))
            case events.ProbeSent() if not event.step.traffic:
                idle = f" after {show_duration(event.step.idle)} idle" if event.step.idle else ""
                self._emit(None, f"probing {self._point(event.step)}{idle}")
            case events.ProbeEnded() if attempt:
                self._show_probe(attempt)
            case events.Triaged():
                self._emit(_FATES[event.find.fate].format(event.find.bug))

    def advise(self, text: str) -> None:
        """Show a note that is for the person at the terminal, and has no place in a report."""
        self._emit(f"note: {text}")

    def _show_boot(self, event: events.Booting | events.Taken) -> None:
        if isinstance(event, events.Booting) and event.spare:
            self._emit(f"boot {event.boot}: booting as a spare")
            return
        doing = "waiting for the server" if self._state.started.attached else "booting"
        doing = "taking this spare" if isinstance(event, events.Taken) else doing
        activity = f"{doing} with {self._point(event.step)}" if axes.needs_boot(self._state.started.axis) else doing
        activity += f" ({event.step.followup})" if event.step.followup else ""
        self._emit(f"boot {event.boot}: {activity}", activity)

    def _show_probe(self, attempt: EndedProbe) -> None:
        step, outcome = attempt.step, attempt.outcome
        is_routine = outcome.status in {Status.PASS, Status.REJECTED} and "hunting" in (
            self._state.started.verifying or {}
        )
        if is_routine or (step.purpose == Purpose.WITNESS and outcome.status == Status.PASS):
            return
        # A follow-up may send one request dozens of times, and only its first pass is news.
        shown, self._last_pass = self._last_pass, (attempt.boot, step.sequence, step.value, step.idle)
        if step.followup and outcome.status == Status.PASS and shown == self._last_pass:
            return
        self._update_estimate(attempt)
        why = step.followup or ("replaying" if step.replay is not None else _WHY[step.purpose])
        idle = f", {show_duration(step.idle)} later" if step.idle else ""
        self._emit(f"  {self._point(step)} ({why}{idle}, {show_duration(outcome.seconds)}): {_describe(outcome)}")

    def _point(self, step: events.Probe) -> str:
        axis = self._state.started.axis
        return f"{axis} {show_value(step.value)}" if axis else "the request"

    def _update_estimate(self, last: EndedProbe) -> None:
        """Work out the bracket, and the boots and time that are left."""
        step = last.step
        if step.followup:
            self._now = replace(self._now, boots_left=None, seconds_left=None)
            return
        state, plan = self._state, self._state.plans[step.variant]
        # An estimate reads all the evidence, so a long search makes one for every twentieth part of it.
        done = len(state.evidence[step.variant])
        if done - self._estimated_at.get(step.variant, 0) <= done // 20 and done > 100 and not last.failure:
            return
        self._estimated_at[step.variant] = done
        ahead = estimate(read_evidence(plan.problem, state.observations(step.variant), last.outcome.server_survives))
        bracket = None
        if ahead.fails_at is not None:
            passes, fails = (show_value(plan.value(end)) for end in (ahead.passes_at, ahead.fails_at))
            bracket = f"{passes} passes, {fails} fails"
        boots = [boot.seconds for boot in state.boots.values() if boot.seconds]
        probes = [attempt.outcome.seconds for attempt in state.attempts[-20:] if attempt.probe]
        left = ahead.boots * boots[-1] + 2 * ahead.probes * fmean(probes) if boots and probes else None
        self._now = replace(self._now, bracket=bracket, boots_left=ahead.boots, seconds_left=left)

    def _emit(self, line: str | None, activity: str | None = None) -> None:
        now, boots, elapsed = self._now, len(self._state.boots), time.monotonic() - self._began
        boots_left = now.boots_left and max(now.boots_left - (boots - now.boots), 0)
        self._now = replace(
            now, line=line, activity=activity or now.activity, boots=boots, boots_left=boots_left, elapsed=elapsed
        )
        if self._show:
            self._show(self._now)


def _describe(outcome: Outcome) -> str:
    if outcome.failure:
        return f"{outcome.failure.symptom.upper()}, {one_line(outcome.failure)}"
    if outcome.status == Status.PASS and outcome.stopped_early:
        return f"pass, but a reply ended early, with {outcome.generated_tokens} tokens in all"
    return f"{outcome.status}: {outcome.detail}" if outcome.detail else outcome.status
