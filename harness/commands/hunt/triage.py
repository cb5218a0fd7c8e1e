"""Triage: whether a failure is a known bug and, if not, the smallest traffic that has it and the number to bisect."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.base import folders
from harness.base.terms import Conclusion, Likeness, Symptom
from harness.commands.hunt import triggers
from harness.commands.hunt.log import parts_in
from harness.commands.hunt.options import Settings
from harness.commands.hunt.space import point_with
from harness.commands.reduce import traffic
from harness.commands.reduce.candidate import Candidate
from harness.commands.reduce.reducer import Reducer, free_tries
from harness.commands.reduce.size import size_of
from harness.commands.shared.retest import Retester
from harness.journal.cases import single_case
from harness.logs.bug import Bug
from harness.records import events
from harness.records.failure import Failure
from harness.records.followups import Effect, Reduction
from harness.records.hunt import Fate, Find, Span, Trigger
from harness.records.result import Case, Finding, SavedProbe
from harness.runner.budget import Share
from harness.runner.options import Job
from harness.runner.runner import Runner
from harness.scenario import axes
from harness.scenario.load import as_data
from harness.scenario.schema import Scenario
from harness.scenario.speculative import K

_TRIALS = 2  # times that a try is sent, so that a failure which comes by chance is less often missed
_REPEATS_BY_CHANCE = 30  # in the run of a failure that may depend on what is sampled
_TRIES_TO_REPRODUCE = 10
_BOOTS_IF_UNSTEADY = 3  # on which a failure that may differ from boot to boot is sought
_PLACES = {"concurrency": "workload", "prompt_tokens": "request", "max_tokens": "request", "requests": "workload"}
_MOST_PARTS_NAMED = 3
_MOST_TRIGGERS = 3  # of one bug. After that, it is not worth the boots to reduce it again
_EACH_UP_TO = 8  # the reducer has tried every number up to this


def as_repeat(find: Find, earlier: Sequence[Find]) -> Find | None:
    """Return a failure as the repeat of an earlier bug, whose trigger grows to hold it. Return None to reduce it.

    A bug without a trigger comes with the amount of traffic, which cannot be kept out.
    """
    repeat = None
    for old in reversed(earlier):
        if not (old.bug and Bug(old.failure).may_be(find.failure)):
            continue
        is_same = Bug(old.failure).likeness(find.failure) == Likeness.SAME
        if is_same and (old.trigger is None or sum(each.bug == old.bug for each in earlier) >= _MOST_TRIGGERS):
            repeat = find.model_copy(update={"fate": Fate.REPEAT, "bug": old.bug})
        wider = old.trigger and triggers.widened(old.trigger, parts_in(find.traffic))
        # Where the logs cannot tell, only the very trigger of the old bug shows that this is the same one.
        if wider and (is_same or wider == old.trigger):
            return find.model_copy(update={"fate": Fate.REPEAT, "bug": old.bug, "trigger": wider})
    return repeat


@dataclass
class Triage:
    """Reduces the traffic of one failure. It does not change the server, so that the trigger holds for this hunt."""

    runner: Runner
    job: Job
    find: Find
    steps: Sequence[events.Probe]  # the last ones of the failure's boot
    largest: dict[str, int]  # the most of each number that the server takes
    _needs: list[str] = field(default_factory=list)
    _lower: dict[str, int] = field(default_factory=dict)  # a value of each number at which the case is served
    _open_ended: set[str] = field(default_factory=set)
    _looked_around: bool = False  # so a number that has no lower value is not needed

    def run(self, earlier: Sequence[Find], share: Share) -> Find:
        """Return the find with its scenario, or as a repeat, or as not reproduced."""
        scenario, step = self.job.scenario, self.steps[-1]
        self._base = axes.point_at(scenario, self.find.variant)
        self._first = Candidate(point_with(self._base, self.find.traffic))
        seconds_each = (
            self.runner.state.sequences[step.sequence][-1].outcome.seconds
            if self.find.failure.symptom != Symptom.HANG
            else 0
        )
        tries = free_tries(seconds_each * (_TRIALS + 1), self.runner.state.boot_seconds)
        self._reducer = reducer = Reducer(
            self.runner, Retester(self.runner, scenario, self._case()), self._first, free_tries=tries, checks_between=1
        )
        self._reproduced = self.find.failure.symptom == Symptom.BOOT
        passes = [] if self._reproduced else [self._reproduce, self._look_around]
        complete = reducer.run(passes, share)
        if not self._reproduced:
            tried = {a.boot for a in self.runner.state.attempts if a.probe and (a.boot or 0) > (self.find.boot or 0)}
            return self.find.model_copy(update={"fate": Fate.NOT_REPRODUCED, "retried_on": len(tried)})
        trigger, first = self._trigger(), self.find.failure
        self.find = self.find.model_copy(update={"failure": reducer.failure_after()})
        alike = [old for old in earlier if old.bug and Bug(old.failure).may_be(self.find.failure)]
        if same := next((old for old in alike if self._is_one_bug(old, trigger)), None):
            return self.find.model_copy(update={"fate": Fate.REPEAT, "bug": same.bug, "trigger": trigger})
        name = _name(self.find.failure, {old.bug for old in earlier})
        found = {"fate": Fate.REDUCED, "bug": name, "trigger": trigger, "like": alike[0].bug if alike else None}
        made = {"scenario": as_data(self._scenario(name)), "reduction": self._reduction(first, complete=complete)}
        return self.find.model_copy(update=found | made)

    def _case(self) -> Case:
        failure, step = self.find.failure, self.steps[-1]
        probe = SavedProbe(position=0, value=None, seed=step.seed)
        return single_case(
            step.variant, failure, probe, trials=_TRIALS, boots=1 if failure.steady else _BOOTS_IF_UNSTEADY
        )

    def _reproduce(self, reducer: Reducer) -> None:
        """Send the probe to a new server or, if it passes there, the last probes of its boot. Then reduce it."""
        times = min(_TRIES_TO_REPRODUCE, reducer.free_tries) or 1
        self._reproduced = reducer.fails_again(self._first, times, reducer.retester.case.boots)
        if not self._reproduced and len(self.steps) > 1:
            steps = [each["workload"] | each["request"] for step in self.steps if (each := step.traffic)]
            self._reproduced = reducer.fails_again(
                Candidate(point_with(self._base, {"workload": {"steps": steps}})), 1, 1
            )
        if self._reproduced:
            # The options go first, since one such as chat can stand in the way of a shorter prompt.
            traffic.fewer_parts(reducer)
            traffic.fewer_options(reducer)
            traffic.reduce_traffic(reducer, self._needs)

    def _look_around(self, reducer: Reducer) -> None:
        """Find which numbers the failure needs, and whether the first of them fails at its largest too."""
        if not self._reproduced:
            return
        for name, value in self._numbers():
            lower = value - 1 if value <= _EACH_UP_TO else 1 << (value - 1).bit_length() - 1
            if reducer.attempt(f"{name} {lower}", self._with(name, lower)).effect == Effect.SERVED:
                self._lower[name] = lower
        self._looked_around = True
        for name, value in self._numbers():
            most = self.largest.get(name, 0) - (reducer.best.point.request.generated if name == "prompt_tokens" else 0)
            if name == "max_tokens" or (name in self._lower and most > value and self._fails_up_to(name, value, most)):
                self._open_ended.add(name)

    def _fails_up_to(self, name: str, value: int, most: int) -> bool:
        """Return True if the largest value fails too. If that could be another bug, so must one halfway there."""
        halfway = () if Bug(self.find.failure).is_recognisable else ((value + most + 1) // 2,)
        for each in dict.fromkeys((*halfway, most)):
            if not ((larger := self._with(name, each)) and self._reducer.also_fails(f"{name} {each}", larger)):
                return False
        return True

    def _numbers(self) -> Iterator[tuple[str, int]]:
        """Yield each number above 1 of a case that has one part."""
        best = self._reducer.best
        request, workload = best.point.request, best.point.workload
        given = {"concurrency": workload.concurrency, "prompt_tokens": request.length, "max_tokens": request.generated}
        given["requests"] = workload.requests if workload.requests > workload.concurrency else 1
        if not (workload.steps or workload.mix):
            yield from ((name, value) for name, value in given.items() if value and value > 1)

    def _with(self, name: str, value: int) -> Candidate | None:
        return self._reducer.best.changed({(_PLACES[name], name): value})

    def _trigger(self) -> Trigger | None:
        """Return what sets the bug off, or None if that is only the amount of traffic."""
        best = self._reducer.best
        parts, spans = triggers.parts_of(best.point), dict[str, Span]()
        options = [sorted(triggers.options_in(part)) for part in parts]
        for name, value in self._numbers():
            # A number is taken to be needed until it is shown not to be, or the trigger would hide other bugs.
            if (name in self._lower or not self._looked_around) and name != "requests":
                low = self._lower.get(name, value - 1) + 1 if name == "max_tokens" else value
                spans[name] = Span(low=low, high=None if name in self._open_ended else value)
        if best.point.workload.mix:
            return _of_batch(parts)
        if best.point.workload.steps or "requests" in self._lower:
            return Trigger(options=options[-1:], sizes=spans) if options[-1] or spans else None
        return Trigger(options=options, sizes=spans)

    def _is_one_bug(self, old: Find, trigger: Trigger | None) -> bool:
        """Return True if the logs show an earlier bug to be this one or, where they cannot tell, its trigger does."""
        return Bug(old.failure).is_shown_in(self.find.failure, same_place=_looks_alike(old.trigger, trigger))

    def _scenario(self, name: str) -> Scenario:
        """Return the scenario that bisects the first number that the failure needs, or else k."""
        old, point = self.job.scenario, self._reducer.best.point
        ladders = [{name: [self._lower[name], value]} for name, value in self._numbers() if name in self._lower]
        if not self._looked_around:
            ladders += [{name: [1, value]} for name, value in self._numbers()]
        if (k := (point.server.draft or {}).get(K)) and not self.job.options.attached:
            ladders.append({K: [0, k]})
        sampled = any(part.get("temperature") for part in triggers.parts_of(point))
        by_chance = sampled or any(step.served for step in self._reducer.steps() if step.effect == Effect.SAME_FAILURE)
        return Scenario(
            name=f"{old.name}-{name}",
            needs=old.needs,
            timeouts=old.timeouts,
            repeats=max(old.repeats, min(_REPEATS_BY_CHANCE, self._reducer.free_tries) if by_chance else 0),
            ladder=ladders[0] if ladders else {},
            look_for=Bug(self.find.failure).as_pattern(),
            **dict(point),
        )

    def _reduction(self, first: Failure, *, complete: bool) -> Reduction:
        size = size_of(self._reducer.best, self.job.configs)
        steps = self._reducer.steps()
        return Reduction(
            failure=first,
            before=size.model_copy(update={"prompt_tokens": self._first.longest_prompt}),
            after=size,
            steps=steps,
            needs_options=self._needs,
            needs_settings=[],
            boots=len({step.boot for step in steps}),
            complete=complete,
            hunted=True,
        )


def _of_batch(parts: Sequence[Settings]) -> Trigger:
    """Return the trigger of unlike requests: their options, and the lengths of the one that has the most."""
    ranked = sorted(parts, key=lambda part: (len(triggers.options_in(part)), part["prompt_tokens"]), reverse=True)
    lengths = {name: Span(low=ranked[0][name]) for name in ("prompt_tokens", "max_tokens") if ranked[0][name] > 1}
    options = [sorted(triggers.options_in(part)) for part in ranked[:_MOST_PARTS_NAMED]]
    return Trigger(options=options, sizes={"concurrency": Span(low=len(parts)), **lengths})


def _looks_alike(one: Trigger | None, other: Trigger | None) -> bool:
    """Return True if two triggers need the same options, and the same kinds of numbers."""

    def shape(trigger: Trigger | None) -> Any:
        return trigger and (trigger.options, {"prompt_tokens" if name == "length" else name for name in trigger.sizes})

    return bool(shape(one) == shape(other))


def with_boundary(trigger: Trigger | None, finding: Finding, scenario: Scenario) -> Trigger | None:
    """Return a trigger that starts where the bug's own run found that it does.

    A prompt that fails from some length on does so with its output, as far as that can make up the length.
    """
    if trigger is None:
        return None
    sizes = dict(trigger.sizes)
    has_edge = finding.conclusion in {Conclusion.BOUNDARY, Conclusion.BAND} and not finding.small_values_fail
    if (has_edge or finding.conclusion == Conclusion.ALWAYS_FAILS) and finding.axis and finding.axis in sizes:
        low = finding.fails_at if has_edge else scenario.ladder[finding.axis][0]
        sizes[finding.axis] = sizes[finding.axis].model_copy(update={"low": low})
    if (prompt := sizes.get("prompt_tokens")) and prompt.high is None:
        others = {name: span for name, span in sizes.items() if name not in {"prompt_tokens", "max_tokens"}}
        sizes = others | {"length": Span(low=prompt.low + scenario.request.generated)}
    return trigger.model_copy(update={"sizes": sizes})


def _name(failure: Failure, taken: set[str | None]) -> str:
    """Return a name for a bug's folder, such as `indexerror-in-forward`."""
    what = failure.kind if failure.is_device_fault else (failure.exception or "").rpartition(".")[2] or failure.symptom
    place = f"-in-{failure.function}" if failure.function and not failure.asynchronous else ""
    stem = folders.slug(f"{what}{place}".lower())[:60]
    return next(name for name in (stem, *(f"{stem}-{n}" for n in range(2, len(taken) + 3))) if name not in taken)
