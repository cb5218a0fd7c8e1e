"""A run's state: what the events of its journal add up to."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from harness.base.terms import Kind, Symptom
from harness.logs.bug import group_of
from harness.records import events
from harness.records.deployment import Deployment
from harness.records.environment import Environment, Host
from harness.records.failure import Failure
from harness.records.followups import Reduction
from harness.records.measures import Counts, total
from harness.records.outcome import Outcome, Status
from harness.records.problem import Hint
from harness.records.requests import RequestId
from harness.records.result import CrossChecks, FollowUps, SearchResult
from harness.search import hints
from harness.search.probes import Score, ScoredProbe
from harness.traffic.plan import PLAIN_SEED

_MOST_COMPARED = 200  # failures of a search with which a new one is compared. A scan can have many thousands


@dataclass
class BootRecord:
    """What is known of one boot. Times are in seconds of the run."""

    number: int
    mark: str
    step: events.Probe  # the one that it was booted for
    host: Host
    began: float
    ended: float | None = None  # None until its server has been removed
    shell_line: str = ""
    deployment: Deployment | None = None  # None if crashladder did not start the server
    handle: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0  # that it took to come up; 0 if it never did
    resolved: dict[str, Any] = field(default_factory=dict)
    tokens: tuple[int, ...] = ()
    model: str | None = None
    shows_restarts: bool = True
    environment: Environment | None = None
    has_collect_env: bool = False
    pending: bool = True  # it has neither come up nor failed to


@dataclass(frozen=True)
class EndedProbe:
    """A step and its outcome: a probe that has ended, or a boot that did not get as far as its probe."""

    step: events.Probe
    outcome: Outcome
    boot: int | None
    probe: int | None = None
    fresh: bool = True
    boot_seconds: float = 0
    pointer: Hint | None = None
    at: float = 0  # when it ended, in seconds of the run
    group: str = ""  # of a failure in a search: the same for all that may be one bug

    @property
    def failure(self) -> Failure | None:
        return self.outcome.failure

    @property
    def is_plain(self) -> bool:
        """True if a search sent it with the plainest prompt, to see whether a report can post that."""
        return self.step.seed == PLAIN_SEED and not self.step.followup

    @cached_property
    def observation(self) -> ScoredProbe:
        """The attempt as the search sees it."""
        step, outcome, failure = self.step, self.outcome, self.failure
        unusable = Score.LOST if outcome.status == Status.UNTESTABLE and not outcome.lasting else Score.SKIP
        return ScoredProbe(
            value=step.position,
            purpose=step.purpose,
            outcome={Status.PASS: Score.PASS, Status.FAILURE: Score.FAIL}.get(outcome.status, unusable),
            boot=self.boot or 0,
            fresh=self.fresh,
            seed=step.seed,
            replay=step.replay,
            span=step.span,
            idle=step.idle,
            at=self.at,
            seconds=outcome.seconds,
            token_seconds=_token_seconds(outcome),
            pointer=self.pointer,
            boot_seconds=self.boot_seconds,
            trouble=outcome.lasting and not outcome.refused,
            absent=outcome.absent,
            at_boot=self.probe is None,
            signature=self.group,
            wanted=outcome.wanted,
            served=outcome.first_token_seconds is not None or bool(failure and failure.symptom == Symptom.HOST_RESET),
            fatal=not outcome.server_survives,
            steady=bool(failure and failure.steady),
            certain=bool(failure and failure.kind == Kind.CONFIG_ERROR),
        )


@dataclass
class FindingParts:
    """What the journal has of one variant's finding. `runs/summarize.py` puts the parts together."""

    result: SearchResult
    checks: CrossChecks = field(default_factory=CrossChecks)
    follow_ups: FollowUps = field(default_factory=FollowUps)
    dropped: str | None = None

    def add(self, event: events.FollowedUp | events.Dropped) -> None:
        if isinstance(event, events.Dropped):
            self.dropped = event.what
        else:
            done = {name: result for name, result in event.results if result is not None}
            self.follow_ups = self.follow_ups.model_copy(update=done)


class RunState:
    def __init__(self, journal: Iterable[events.Event]) -> None:
        first, *rest = journal
        assert isinstance(first, events.Started)
        self.started, self.host, self.hardware, self.elapsed = first, first.host, first.hardware, first.at
        self.private = set(first.private)
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.plans: dict[int, events.Planned] = {}  # by variant
        self.boots: dict[int, BootRecord] = {}  # in the order of their use
        self.spares: dict[int, BootRecord] = {}  # that have not been used
        self.attempts: list[EndedProbe] = []
        self.evidence: list[list[EndedProbe]] = [[] for _ in first.variants]  # the attempts of each variant's search
        self.sequences: dict[str, list[EndedProbe]] = defaultdict(list)  # the attempts of follow-ups
        self.references: dict[tuple[int, int], dict[str, Any]] = {}  # a control's output, by variant and position
        self.probes = 0
        self.in_flight: dict[int, events.ProbeSent] = {}  # by the probe's number
        self.findings: dict[int, FindingParts] = {}  # by variant
        self.ended: events.Ended | None = None
        self.reduction: Reduction | None = None
        self.quotes_others = False  # `reduce` wrote captured requests into the scenario
        for event in rest:
            self.add(event)

    @property
    def boot_seconds(self) -> float | None:
        """The shortest time in which a server came up. The first boot may also have filled caches."""
        return min((boot.seconds for boot in self.boots.values() if boot.seconds), default=None)

    def observations(self, variant: int) -> list[ScoredProbe]:
        """Return a variant's evidence for the search.

        A replay in which the server rejected a request that it takes at other times was not exercised, and is no pass.
        """
        always = self.always_rejected(variant)
        return [
            attempt.observation
            if attempt.outcome.status != Status.PASS or always.issuperset(attempt.outcome.rejected)
            else replace(attempt.observation, outcome=Score.SKIP)
            for attempt in self.evidence[variant]
        ]

    def always_rejected(self, variant: int) -> set[RequestId]:
        """Return the requests of a replay that the server has rejected, and was never seen to accept."""
        outcomes = [attempt.outcome for attempt in self.evidence[variant]]
        found = {name for outcome in outcomes for name in outcome.rejected}
        for outcome in outcomes:
            if outcome.status == Status.PASS:
                found &= set(outcome.rejected)
            elif outcome.failure:
                found -= {each.which for each in outcome.failure.in_flight}
        return found

    def searched(self, variant: int) -> list[EndedProbe]:
        """Return every attempt of a variant's search, also those that a resume has dropped from its evidence."""
        return [each for each in self.attempts if each.step.variant == variant and not each.step.followup]

    def attempts_like(self, step: events.Probe) -> list[EndedProbe]:
        """Return the attempts of the search or the follow-up sequence that a step belongs to."""
        return self.sequences[step.sequence] if step.followup else self.evidence[step.variant]

    def is_settled(self, variant: int) -> bool:
        """Return True if the variant has a finding from a search that came to its end."""
        return variant in self.findings and self.findings[variant].result.reason is None

    def has_reset_host(self, variant: int) -> bool:
        """Return True if the host rebooted during any probe of the variant."""
        failures = (attempt.failure for attempt in self.attempts if attempt.step.variant == variant)
        return any(failure and failure.symptom == Symptom.HOST_RESET for failure in failures)

    def add(self, event: events.Event) -> EndedProbe | None:
        """Apply the next event. Return the attempt that it ends, if it ends one."""
        self.elapsed = event.at
        match event:
            case events.ProbeSent():
                self.probes, self.in_flight[event.probe] = max(self.probes, event.probe), event
            case events.ProbeEnded() | events.NotReady():
                return self._add_attempt(event)
            case events.Booting() | events.Taken():
                self._add_boot(event)
            case events.Launched() | events.Ready() | events.EnvironmentCollected() | events.Stopped():
                self._update_boot(self.boots.get(event.boot) or self.spares[event.boot], event)
            case events.Planned() | events.Concluded() | events.FollowedUp() | events.Dropped():
                self._update_search(event)
            case events.Compared():
                self.references[event.variant, event.position] = event.reference
            case events.Noted() if event.text not in (*self.warnings, *self.notes):
                (self.warnings if event.warning else self.notes).append(event.text)
            case events.Reduced():
                self.reduction, self.quotes_others = event.reduction, event.quotes_others
            case events.Resumed():
                self._resume(event)
            case events.Ended():
                self.ended = event
        return None

    def _update_search(self, event: events.Planned | events.Concluded | events.FollowedUp | events.Dropped) -> None:
        if isinstance(event, events.Planned):
            self.plans[event.variant] = event
            self.findings.pop(event.variant, None)
        elif isinstance(event, events.Concluded):
            self.findings[event.variant] = FindingParts(event.result, event.checks)
        elif event.variant in self.findings:
            self.findings[event.variant].add(event)

    def _add_boot(self, event: events.Booting | events.Taken) -> None:
        if isinstance(event, events.Taken):
            self.boots[event.boot] = replace(self.spares.pop(event.boot), step=event.step)
        else:
            record = BootRecord(event.boot, event.mark, event.step, self.host, event.at)
            (self.spares if event.spare else self.boots)[event.boot] = record

    def _update_boot(self, boot: BootRecord, event: events.Event) -> None:
        match event:
            case events.Launched():
                boot.shell_line, boot.handle, boot.environment = event.launch, event.handle, event.environment
                boot.deployment = event.deployment
            case events.Ready():
                boot.seconds, boot.handle, boot.resolved = event.seconds, event.handle, event.resolved
                boot.tokens, boot.pending = event.tokens, False
                boot.model, boot.shows_restarts = event.model, event.shows_restarts
            case events.EnvironmentCollected():
                boot.environment, boot.has_collect_env = event.environment, True
            case events.Stopped():
                boot.pending, boot.ended = False, event.at

    def _add_attempt(self, event: events.ProbeEnded | events.NotReady) -> EndedProbe:
        if isinstance(event, events.ProbeEnded):
            sent = self.in_flight.pop(event.probe)
            step, seconds = sent.step, self.boots[sent.boot].seconds
            pointer = None if step.followup else _pointer(self.plans[step.variant], step, event.outcome)
            attempt = EndedProbe(step, event.outcome, sent.boot, sent.probe, sent.fresh, seconds, pointer, event.at)
        else:
            attempt = EndedProbe(event.step, event.outcome, event.boot)
            if event.boot is not None:
                self.boots[event.boot].pending = False
        if attempt.step.traffic and event.outcome.status in {Status.PASS, Status.REJECTED}:
            return attempt  # a hunt sends too many to keep
        if attempt.failure and not attempt.step.followup:
            attempt = replace(attempt, group=self._group_of(attempt.step.variant, attempt.failure))
        self.attempts.append(attempt)
        self.attempts_like(attempt.step).extend(self._counting_with(attempt))
        return attempt

    def _counting_with(self, last: EndedProbe) -> list[EndedProbe]:
        """Return the probes that become evidence with the last. A plain prompt's passes do only if it then fails."""
        if not last.is_plain or any(each.is_plain for each in self.attempts_like(last.step)):
            return [last]
        if last.outcome.status in {Status.PASS, Status.REJECTED}:
            return []
        return [each for each in self.searched(last.step.variant) if each.is_plain and each.boot == last.boot]

    def _group_of(self, variant: int, failure: Failure) -> str:
        """Return the group of a new failure in a variant's search."""
        earlier = [(each.group, each.failure) for each in self.evidence[variant] if each.failure]
        return group_of(failure, earlier[:_MOST_COMPARED])

    def _resume(self, event: events.Resumed) -> None:
        """Forget what was untestable in unfinished work, since its cause may be gone now."""
        self.host, self.ended = event.host, None
        self.hardware = self.hardware if self.boots else event.hardware
        self.private |= set(event.private)
        for attempts in self.sequences.values():
            attempts[:] = [a for a in attempts if a.outcome.status != Status.UNTESTABLE or a.outcome.refused]
        for variant, attempts in enumerate(self.evidence):
            if not self.is_settled(variant):
                self.findings.pop(variant, None)
                attempts[:] = [a for a in attempts if a.outcome.status != Status.UNTESTABLE]


def counts_of(attempts: Sequence[EndedProbe]) -> Counts:
    """Return how much each of vLLM's counters grew over the attempts."""
    return total(attempt.outcome.counted for attempt in attempts)


def _token_seconds(outcome: Outcome) -> float:
    """Return the time for each generated token after the first, or 0 if the probe does not show it."""
    generated, first = outcome.generated_tokens or 0, outcome.first_token_seconds
    if outcome.status != Status.PASS or generated < 2 or first is None:
        return 0
    return max(outcome.seconds - first, 1e-6) / (generated - 1)


def _pointer(plan: events.Planned, step: events.Probe, outcome: Outcome) -> Hint | None:
    """Return where the boundary lies, as far as the request or the step that the engine died in suggests it."""
    failure = outcome.failure
    if failure and plan.counts_requests and failure.at_once:
        return Hint(failure.sent - failure.at_once, failure.sent)  # one of the requests in flight
    if failure is None or not plan.generated:
        return None
    if step.span:
        return hints.from_decode(step.position, outcome.generated_tokens or 0, outcome.stride, plan.generated)
    if len(failure.scheduled) != 1:
        return None
    (died,) = failure.scheduled
    return hints.from_prefill(step.position, died.computed_tokens, died.scheduled_tokens or 0, plan.generated, plan.k)
