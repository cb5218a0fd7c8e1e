"""Progress: what a run is doing, worked out from the events that it journals."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean

from harness.base.redact import Redactor
from harness.base.text import show_duration, show_settings, show_value
from harness.journal.state import EndedProbe, RunState
from harness.logs.describe import one_line
from harness.records import events
from harness.records.doing import Hunting
from harness.records.hunt import Fate
from harness.records.outcome import Outcome, Status
from harness.records.problem import Purpose
from harness.scenario import axes
from harness.search.ahead.estimate import estimate
from harness.search.evidence.tally import read_evidence

_WHY = {
    Purpose.RUNG: "from the ladder",
    Purpose.BISECT: "bisecting",
    Purpose.REPEAT: "trying again",
    Purpose.WITNESS: "checking that the server still works",
    Purpose.BEYOND: "away from the boundary",
    Purpose.RECHECK: "checking this side again",
    Purpose.SAME_PROMPT: "the same prompt again",
    Purpose.CONFIRM: "confirming",
    Purpose.HINT: "near a likely edge",
    Purpose.SWEEP: "generating up to the length that failed",
}
_FATES = {
    Fate.REDUCED: "reduced; bisecting it in bugs/{}",
    Fate.BUG: "found: {}",
    Fate.REPEAT: "that was {} again",
    Fate.NOT_REPRODUCED: "that failure did not come again",
    Fate.NOT_TRIED: "no boots or time were left to confirm that failure",
}
_LONG_SEARCH = 100  # probes. Below this an estimate takes no time to speak of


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
        self._last_request: object = None
        self._estimated_at: dict[int, int] = {}  # by variant: how many probes it had
        self._began = time.monotonic() - state.elapsed

    def say(self, activity: str) -> None:
        """Show what is going on now, in place of the last activity."""
        self._emit(None, self._redactor.text(activity))

    def tell(self, event: events.Event, ended: EndedProbe | None) -> None:
        """Show an event that has just been recorded. `ended` is the probe that it ended, if any."""
        if self._show is None:
            return
        variants = self._state.started.variants
        match event:
            case events.Noted():
                self._emit(f"{'warning' if event.warning else 'note'}: {event.text}")
            case events.Planned() if len(variants) > 1 and event.variant != self._variant:
                self._variant = event.variant
                settings = show_settings(variants[event.variant])
                self._emit(f"search {event.variant + 1} of {len(variants)}: {settings}")
            case events.Booting() | events.Taken():
                self._show_boot(event)
            case events.Ready():
                self._emit(f"boot {event.boot}: serving after {show_duration(event.seconds)}")
            case events.NotReady() if ended:
                self._update_estimate(ended)
                self._emit((f"boot {event.boot}: " if event.boot else "") + _describe(event.outcome))
            case events.ProbeSent() if not event.probe.traffic:
                idle = f" after {show_duration(event.probe.idle)} idle" if event.probe.idle else ""
                self._emit(None, f"probing {self._point(event.probe)}{idle}")
            case events.ProbeEnded() if ended:
                self._show_probe(ended)
            case events.Triaged():
                self._emit(_FATES[event.find.fate].format(event.find.bug))

    def advise(self, text: str) -> None:
        """Show a note that is for the person at the terminal, and has no place in a report."""
        self._emit(f"note: {text}")

    def _show_boot(self, event: events.Booting | events.Taken) -> None:
        if isinstance(event, events.Booting) and event.spare:
            self._emit(f"boot {event.boot}: booting ahead, in case it is needed")
            return
        if isinstance(event, events.Taken):
            activity = "now using this server"
        elif self._state.started.attached:
            activity = "waiting for the server"
        else:
            activity = "booting"
        if axes.needs_boot(self._state.started.axis):
            activity += f" with {self._point(event.probe)}"
        if event.probe.followup:
            activity += f" ({event.probe.followup})"
        self._emit(f"boot {event.boot}: {activity}", activity)

    def _show_probe(self, ended: EndedProbe) -> None:
        """Show how a probe ended, unless that is no news."""
        probe, outcome = ended.probe, ended.outcome
        is_hunt = isinstance(self._state.started.doing, Hunting)
        if is_hunt and outcome.status in {Status.PASS, Status.REJECTED}:
            return
        if probe.purpose == Purpose.WITNESS and outcome.status == Status.PASS:
            return
        # A follow-up may send one request dozens of times, and only its first pass is news.
        request = (ended.boot, probe.sequence, probe.value, probe.idle)
        is_repeat = request == self._last_request
        self._last_request = request
        if probe.followup and outcome.status == Status.PASS and is_repeat:
            return
        self._update_estimate(ended)
        why = probe.followup or ("replaying" if probe.replay is not None else _WHY[probe.purpose])
        idle = f", {show_duration(probe.idle)} later" if probe.idle else ""
        self._emit(f"  {self._point(probe)} ({why}{idle}, {show_duration(outcome.seconds)}): {_describe(outcome)}")

    def _point(self, probe: events.Probe) -> str:
        axis = self._state.started.axis
        return f"{axis} {show_value(probe.value)}" if axis else "the request"

    def _update_estimate(self, last: EndedProbe) -> None:
        """Work out the bracket, and the boots and time that are left."""
        probe = last.probe
        if probe.followup:
            self._now = replace(self._now, boots_left=None, seconds_left=None)
            return
        state, plan = self._state, self._state.plans[probe.variant]
        # An estimate reads all the evidence, so a long search makes one for every twentieth part of it.
        done = len(state.evidence[probe.variant])
        is_recent = done - self._estimated_at.get(probe.variant, 0) <= done // 20
        if done > _LONG_SEARCH and is_recent and not last.failure:
            return
        self._estimated_at[probe.variant] = done
        ahead = estimate(read_evidence(plan.problem, state.scored_probes(probe.variant), last.outcome.server_survives))
        bracket = None
        if ahead.fails_at is not None:
            passes, fails = (show_value(plan.value(end)) for end in (ahead.passes_at, ahead.fails_at))
            bracket = f"{passes} passes, {fails} fails"
        seconds = self._seconds_for(ahead.boots, ahead.probes)
        self._now = replace(self._now, bracket=bracket, boots_left=ahead.boots, seconds_left=seconds)

    def _seconds_for(self, boots: int, probes: int) -> float | None:
        """Return how long so many boots and probes will take, going by the latest ones. None if there are none."""
        boot_times = [boot.seconds for boot in self._state.boots.values() if boot.seconds]
        probe_times = [each.outcome.seconds for each in self._state.ended_probes[-20:] if each.number]
        if not (boot_times and probe_times):
            return None
        return boots * boot_times[-1] + 2 * probes * fmean(probe_times)  # a probe may need a witness

    def _emit(self, line: str | None, activity: str | None = None) -> None:
        """Call `on_progress`, with the boots and the time brought up to date."""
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
