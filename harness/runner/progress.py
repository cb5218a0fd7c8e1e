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

_PURPOSE_WORDS = {
    Purpose.RUNG: "from the ladder",
    Purpose.BISECT: "bisecting",
    Purpose.REPEAT: "trying again",
    Purpose.WITNESS: "checking that the server still works",
    Purpose.BEYOND: "away from the boundary",
    Purpose.RECHECK: "checking this side again",
    Purpose.SAME_PROMPT: "the same prompt again",
    Purpose.CONFIRM: "confirming",
    Purpose.FIRST: "as the first request",
    Purpose.USED: "on a used server",
    Purpose.HINT: "near a likely edge",
    Purpose.SWEEP: "generating up to the length that failed",
}
_FATE_WORDS = {
    Fate.REDUCED: "reduced; it gets a run in bugs/{}",
    Fate.REOPENED: "that failure is to be reduced again",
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
        """Take up the boots and the time that `state` already has. `show` is the user's callback, if there is one."""
        self._state, self._redactor, self._show = state, redactor, show
        self._progress = Progress(boots=len(state.boots), elapsed=state.elapsed)
        self._announced_variant: int | None = None
        self._last_request: object = None  # what the latest probe sent, so that a repeat need not be shown
        self._probes_at_last_estimate: dict[int, int] = {}  # by variant
        self._fates: dict[int, Fate] = {}  # the last that was shown of each of a hunt's failures
        self._began = time.monotonic() - state.elapsed

    def say(self, activity: str) -> None:
        """Show what is going on now, in place of the last activity."""
        self._emit(line=None, activity=self._redactor.text(activity))

    def tell(self, event: events.Event, ended: EndedProbe | None) -> None:
        """Show an event that has just been recorded. `ended` is the probe that it ended, if any."""
        if self._show is None:
            return
        variants = self._state.started.variants
        match event:
            case events.Noted():
                self._emit(f"{'warning' if event.warning else 'note'}: {event.text}")
            case events.Planned() if event.added:
                self._emit(f"searching again, with {show_settings(event.added)}")
            case events.Planned() if len(variants) > 1 and event.variant != self._announced_variant:
                self._announced_variant = event.variant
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
                self._emit(line=None, activity=f"probing {self._name_of_point(event.probe)}{idle}")
            case events.ProbeEnded() if ended:
                self._show_probe(ended)
            case events.Settled():
                self._emit(f"  {self._name_of_point(event.probe)} (by the control): {_describe(event.outcome)}")
            case events.Triaged() if self._fates.get(event.find.number) != event.find.fate:
                self._fates[event.find.number] = event.find.fate
                self._emit(_FATE_WORDS[event.find.fate].format(event.find.bug))

    def advise(self, text: str) -> None:
        """Show a note that is for the person at the terminal, and has no place in a report."""
        self._emit(f"note: {text}")

    def _show_boot(self, event: events.Booting | events.Taken) -> None:
        """Print a line for a server that begins to boot, or for a spare (booted ahead) that is now taken into use.

        It names the axis's value if that is a server setting, and the follow-up that the server is for.
        """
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
            activity += f" with {self._name_of_point(event.probe)}"
        if event.probe.recovers:
            activity += ", changed to go on after an exception"
        if event.probe.followup:
            activity += f" ({event.probe.followup})"
        self._emit(f"boot {event.boot}: {activity}", activity=activity)

    def _show_probe(self, ended: EndedProbe) -> None:
        """Print a line with a probe's value, purpose, time and outcome, and update the estimate of what is left.

        Routine results are left out: a hunt's passes and rejections, a passing witness (which only checks that the
        server still works), and a follow-up's repeated passes.
        """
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
        is_as_written = probe.purpose == Purpose.RUNG and not self._state.started.axis
        purpose = "as written" if is_as_written else _PURPOSE_WORDS[probe.purpose]
        why = probe.followup or ("replaying" if probe.replay is not None else purpose)
        idle = f", {show_duration(probe.idle)} later" if probe.idle else ""
        self._emit(
            f"  {self._name_of_point(probe)} ({why}{idle}, {show_duration(outcome.seconds)}): {_describe(outcome)}"
        )

    def _name_of_point(self, probe: events.Probe) -> str:
        axis = self._state.started.axis
        return f"{axis} {show_value(probe.value)}" if axis else "the request"

    def _update_estimate(self, last: EndedProbe) -> None:
        """Update the progress after the probe `last`: the bracket, and a guess at the boots and time that are left.

        The bracket is the passing and the failing value between which the boundary lies. A follow-up is no search, so
        it gets no estimate.
        """
        probe = last.probe
        if probe.followup:
            self._progress = replace(self._progress, boots_left=None, seconds_left=None)
            return
        state, plan = self._state, self._state.plans[probe.variant]
        # An estimate reads all the evidence, so a long search makes one for every twentieth part of it.
        probes_done = len(state.evidence[probe.variant])
        has_recent_estimate = probes_done - self._probes_at_last_estimate.get(probe.variant, 0) <= probes_done // 20
        if probes_done > _LONG_SEARCH and has_recent_estimate and not last.failure:
            return
        self._probes_at_last_estimate[probe.variant] = probes_done
        remaining = estimate(
            read_evidence(plan.problem, state.scored_probes(probe.variant), last.outcome.server_survives)
        )
        bracket = None
        if remaining.fails_at is not None:
            passes, fails = (show_value(plan.value(end)) for end in (remaining.passes_at, remaining.fails_at))
            bracket = f"{passes} passes, {fails} fails"
        seconds = self._seconds_for(remaining.boots, remaining.probes)
        self._progress = replace(self._progress, bracket=bracket, boots_left=remaining.boots, seconds_left=seconds)

    def _seconds_for(self, boots: int, probes: int) -> float | None:
        """Return how long so many boots and probes will take, going by the latest ones. None if there are none."""
        boot_times = [boot.seconds for boot in self._state.boots.values() if boot.seconds]
        sent = [each for each in self._state.ended_probes[-20:] if each.number]  # a failed boot has no number
        probe_times = [each.outcome.cost for each in sent]
        if not (boot_times and probe_times):
            return None
        # Each probe counts twice, since a second one may follow to check that the server still works.
        return boots * boot_times[-1] + 2 * probes * fmean(probe_times)

    def _emit(self, line: str | None, activity: str | None = None) -> None:
        """Send the progress to the user's callback, with the count of boots and the time brought up to date.

        `line` is a line to print, if any. `activity` says what is going on now, and None keeps the last one.
        """
        previous = self._progress
        boots = len(self._state.boots)
        elapsed = time.monotonic() - self._began
        new_boots = boots - previous.boots
        boots_left = None if previous.boots_left is None else max(previous.boots_left - new_boots, 0)
        self._progress = replace(
            previous,
            line=line,
            activity=activity or previous.activity,
            boots=boots,
            boots_left=boots_left,
            elapsed=elapsed,
        )
        if self._show:
            self._show(self._progress)


def _describe(outcome: Outcome) -> str:
    """Return an outcome in a few words, for a progress line."""
    if outcome.is_pending:
        return f"{_describe(outcome.model_copy(update={'compared': None}))}, until the control is up"
    if outcome.failure:
        recovered = "; recovered" if outcome.recovered else ""
        return f"{outcome.failure.symptom.upper()}, {one_line(outcome.failure)}{recovered}"
    if outcome.status == Status.PASS and outcome.stopped_early:
        return f"pass, but a reply ended early, with {outcome.generated_tokens} tokens in all"
    return f"{outcome.status}: {outcome.detail}" if outcome.detail else outcome.status
