"""What a journal's events add up to."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from harness.base.terms import Conclusion, Kind, Symptom
from harness.probe.measures import Counts, total
from harness.probe.outcome import Outcome, Status
from harness.records import events
from harness.runtime.environment import Environment
from harness.runtime.node.host import Host
from harness.search import hints
from harness.search import model as search


@dataclass
class BootRecord:
    number: int
    mark: str
    step: events.Step
    host: Host
    began: float
    ended: float | None = None
    launch: str = ""
    handle: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0
    resolved: dict[str, Any] = field(default_factory=dict)
    tokens: tuple[int, ...] = ()
    environment: Environment | None = None
    surveyed: bool = False
    pending: bool = True  # it has neither served nor failed to
    stopped: bool = False


@dataclass(frozen=True)
class Attempt:
    """A probe that has ended, or a boot that did not get as far as one."""

    step: events.Step
    outcome: Outcome
    boot: int | None
    probe: int | None = None
    fresh: bool = True
    boot_seconds: float = 0
    pointer: search.Hint | None = None

    @cached_property
    def observation(self) -> search.Observation:
        step, outcome, failure = self.step, self.outcome, self.outcome.failure
        if outcome.status == Status.UNTESTABLE:
            seen = search.Score.SKIP if outcome.lasting else search.Score.LOST
        else:
            seen = {Status.PASS: search.Score.PASS, Status.FAILURE: search.Score.FAIL}.get(
                outcome.status, search.Score.SKIP
            )
        reset = bool(failure and failure.symptom == Symptom.HOST_RESET)
        return search.Observation(
            value=step.position,
            purpose=step.purpose,
            outcome=seen,
            boot=self.boot or 0,
            fresh=self.fresh,
            seed=step.seed,
            replay=step.replay,
            span=step.span,
            seconds=outcome.seconds,
            token_seconds=_token_seconds(outcome),
            pointer=self.pointer,
            boot_seconds=self.boot_seconds,
            trouble=outcome.lasting and not outcome.refused,
            at_boot=self.probe is None,
            signature=failure.signature if failure else "",
            wanted=outcome.wanted,
            served=outcome.first_token_seconds is not None or reset,
            fatal=not outcome.server_survives,
            certain=bool(failure and failure.kind == Kind.CONFIG_ERROR),
        )


def _token_seconds(outcome: Outcome) -> float:
    generated, first = outcome.generated_tokens or 0, outcome.first_token_seconds
    if outcome.status != Status.PASS or generated < 2 or first is None:
        return 0
    return max(outcome.seconds - first, 1e-6) / (generated - 1)


def _pointer(plan: events.Planned, step: events.Step, outcome: Outcome) -> search.Hint | None:
    if outcome.failure and plan.counts_requests and outcome.failure.at_once:
        return hints.from_count(outcome.failure.sent, outcome.failure.at_once)
    if outcome.failure is None or not plan.generated:
        return None
    if step.span:
        return hints.from_decode(step.position, outcome.generated_tokens or 0, outcome.stride, plan.generated)
    if len(outcome.failure.scheduled) != 1:
        return None
    (died,) = outcome.failure.scheduled
    return hints.from_prefill(step.position, died.computed_tokens, died.scheduled_tokens or 0, plan.generated, plan.k)


class RunState:
    def __init__(self, history: Iterable[events.Event]) -> None:
        first, *rest = history
        assert isinstance(first, events.Started)
        self.started = first
        self.host, self.hardware = first.host, first.hardware
        self.elapsed = first.at
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.plans: dict[int, events.Planned] = {}
        self.boots: dict[int, BootRecord] = {}
        self.attempts: list[Attempt] = []
        self.evidence: list[list[Attempt]] = [[] for _ in first.variants]  # what each search goes by
        self.asides: dict[str, list[Attempt]] = defaultdict(list)  # by their steps' trial
        self.private = set(first.private)
        self.references: dict[tuple[int, int], dict[str, Any]] = {}  # by variant and position
        self.probes = 0
        self.in_flight: events.ProbeSent | None = None
        self.findings: dict[int, dict[str, Any]] = {}
        self.ended: events.Ended | None = None
        for event in rest:
            self.add(event)

    def observations(self, variant: int) -> list[search.Observation]:
        """A replay that passed by rejecting a request which it takes at other times was not exercised."""
        always = self.always_rejected(variant)
        return [
            attempt.observation
            if attempt.outcome.status != Status.PASS or always.issuperset(attempt.outcome.rejected)
            else replace(attempt.observation, outcome=search.Score.SKIP)
            for attempt in self.evidence[variant]
        ]

    def always_rejected(self, variant: int) -> set[str]:
        """The requests of a replay that no probe has seen the server take."""
        outcomes = [attempt.outcome for attempt in self.evidence[variant]]
        found = {name for outcome in outcomes for name in outcome.rejected}
        for outcome in outcomes if found else ():
            if outcome.status == Status.PASS:
                found &= set(outcome.rejected)
            found -= {each.request for each in outcome.failure.in_flight} if outcome.failure else set()
        return found

    def is_settled(self, variant: int) -> bool:
        return self.findings.get(variant, {}).get("conclusion") not in {None, Conclusion.INCONCLUSIVE}

    def add(self, event: events.Event) -> None:
        self.elapsed = event.at
        match event:
            case events.Resumed():
                self._resume(event)
            case events.Noted():
                kept = self.warnings if event.warning else self.notes
                kept += [event.text] if event.text not in kept else []
            case events.Planned():
                self.plans[event.variant] = event
                self.findings.pop(event.variant, None)
            case events.Booting():
                self.boots[event.boot] = BootRecord(event.boot, event.mark, event.step, self.host, event.at)
            case events.Launched():
                boot = self.boots[event.boot]
                boot.launch, boot.handle, boot.environment = event.launch, event.handle, event.environment
            case events.Surveyed():
                self.boots[event.boot].environment, self.boots[event.boot].surveyed = event.environment, True
            case events.Ready():
                boot = self.boots[event.boot]
                boot.seconds, boot.handle, boot.resolved = event.seconds, event.handle, event.resolved
                boot.tokens, boot.pending = event.tokens, False
            case events.NotReady():
                if event.boot is not None:
                    self.boots[event.boot].pending = False
                self._attempt(Attempt(event.step, event.outcome, event.boot))
            case events.Stopped():
                boot = self.boots[event.boot]
                boot.stopped, boot.pending, boot.ended = True, False, event.at
            case events.Compared():
                self.references[event.variant, event.position] = event.reference
            case events.ProbeSent():
                self.probes, self.in_flight = event.probe, event
            case events.ProbeEnded() if sent := self.in_flight:
                seconds = self.boots[sent.boot].seconds
                pointer = None if sent.step.aside else _pointer(self.plans[sent.step.variant], sent.step, event.outcome)
                self._attempt(Attempt(sent.step, event.outcome, sent.boot, sent.probe, sent.fresh, seconds, pointer))
                self.in_flight = None
            case events.Concluded():
                self.findings[event.variant] = event.finding
            case events.Ended():
                self.ended = event

    def _attempt(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)
        step = attempt.step
        (self.asides[step.trial] if step.aside else self.evidence[step.variant]).append(attempt)

    def _resume(self, event: events.Resumed) -> None:
        """Whatever stood in the way of an unfinished search may be gone now, so it is tried again."""
        self.host, self.ended = event.host, None
        self.hardware = self.hardware if self.boots else event.hardware
        self.private |= set(event.private)
        for attempts in self.asides.values():
            attempts[:] = [a for a in attempts if a.outcome.status != Status.UNTESTABLE or a.outcome.refused]
        for variant, attempts in enumerate(self.evidence):
            if not self.is_settled(variant):
                self.findings.pop(variant, None)
                attempts[:] = [a for a in attempts if a.outcome.status != Status.UNTESTABLE]


def counts_of(attempts: Sequence[Attempt]) -> Counts:
    return total(attempt.outcome.counted for attempt in attempts)
