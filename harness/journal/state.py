"""A run's state: what the events of its journal add up to."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

from harness.base.terms import Kind, Symptom
from harness.logs.bug import group_of
from harness.probe.measuring import total
from harness.records import events
from harness.records.deployment import Deployment
from harness.records.environment import Environment, Host
from harness.records.failure import Failure
from harness.records.followups import Reduction
from harness.records.hunt import Find
from harness.records.measures import Counts
from harness.records.outcome import Outcome, Status
from harness.records.problem import Hint
from harness.records.requests import RequestId
from harness.records.result import CrossChecks, FollowUps, SearchResult
from harness.records.sample import Sample
from harness.search import hints
from harness.search.probes import Score, ScoredProbe
from harness.traffic.plan import PLAIN_SEED

CONTROL = "the control"  # the label of its boots
EXPLORING = "exploring"  # the label of a search's probes on a server that recovers
_MOST_COMPARED = 200  # failures of a search with which a new one is compared. A scan can have many thousands


@dataclass
class BootRecord:
    """What is known of one boot. Times are in seconds of the run."""

    number: int
    mark: str
    probe: events.Probe  # the one that it was booted for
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

    @property
    def is_control(self) -> bool:
        return self.probe.followup == CONTROL


@dataclass(frozen=True)
class EndedProbe:
    """A probe and its outcome. If its server did not come up, the outcome is that of the boot."""

    probe: events.Probe
    outcome: Outcome
    boot: int | None
    number: int | None = None  # None if it was never sent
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
        return self.probe.seed == PLAIN_SEED and not self.probe.followup

    @property
    def puts_recovery_in_doubt(self) -> bool:
        """True if its server was to go on after an exception, and has been lost in any way, or has not come up."""
        outcome = self.outcome
        if self.number is None:  # a boot that was only cut off may work the next time
            return self.probe.recovers and bool(outcome.failure or outcome.lasting)
        return self.probe.recovers and outcome.ended_server

    @cached_property
    def scored(self) -> ScoredProbe:
        """The probe as the search sees it.

        One that neither passed nor failed is LOST if another try may work, and otherwise SKIP. A reset of the host
        counts as `served`, so that it is blamed on this probe and not on the one before.
        """
        probe, outcome, failure = self.probe, self.outcome, self.failure
        score_if_no_answer = Score.LOST if outcome.status == Status.UNTESTABLE and not outcome.lasting else Score.SKIP
        return ScoredProbe(
            value=probe.position,
            purpose=probe.purpose,
            outcome={Status.PASS: Score.PASS, Status.FAILURE: Score.FAIL}.get(outcome.status, score_if_no_answer),
            boot=self.boot or 0,
            fresh=self.fresh,
            seed=probe.seed,
            replay=probe.replay,
            span=probe.span,
            idle=probe.idle,
            at=self.at,
            seconds=outcome.cost,
            token_seconds=_token_seconds(outcome),
            pointer=self.pointer,
            boot_seconds=self.boot_seconds,
            trouble=outcome.lasting and not outcome.refused,
            absent=outcome.absent,
            at_boot=self.number is None,
            signature=self.group,
            wanted=outcome.wanted,
            served=outcome.first_token_seconds is not None or bool(failure and failure.symptom == Symptom.HOST_RESET),
            fatal=not outcome.server_survives,
            recoverable=outcome.recoverable,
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
        """Record which follow-ups a limit has cut short, or add the results of some to those that are already there."""
        if isinstance(event, events.Dropped):
            self.dropped = event.what
        else:
            done = {name: result for name, result in event.results if result is not None}
            self.follow_ups = self.follow_ups.model_copy(update=done)


class Follower(Protocol):
    """Keeps its own account of a run, as a hunt does. It hears of the saved events first, and then of each new one."""

    def probe_ended(self, ended: EndedProbe) -> None: ...

    def find_triaged(self, find: Find) -> None: ...


class RunState:
    """All that a journal's events add up to. This is the only reader of what they mean."""

    def __init__(self, journal: Iterable[events.Event], follower: Follower | None = None) -> None:
        """Build the state by applying a journal's events in order. A `follower` is told of each probe that ends."""
        self._follower = follower
        first, *rest = journal
        assert isinstance(first, events.Started)
        self.started, self.host, self.hardware, self.elapsed = first, first.host, first.hardware, first.at
        self.private = set(first.private)
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.plans: dict[int, events.Planned] = {}  # by variant
        self.boots: dict[int, BootRecord] = {}  # in the order of their use
        self.spares: dict[int, BootRecord] = {}  # that have not been used
        self.ended_probes: list[EndedProbe] = []
        self.evidence: list[list[EndedProbe]] = [[] for _ in first.variants]  # the probes of each variant's search
        self.sequences: dict[str, list[EndedProbe]] = defaultdict(list)  # the probes of follow-ups
        self.references: dict[tuple[int, int, int], dict[str, Any]] = {}  # by variant, position and seed
        self.samples: list[list[Sample]] = [[] for _ in first.variants]
        self.begun_after: dict[int, int] = {}  # by variant: the number of the last probe before its search began anew
        self.probes = 0  # how many have been sent
        self.in_flight: dict[int, events.ProbeSent] = {}  # by the probe's number
        self.findings: dict[int, FindingParts] = {}  # by variant
        self.ended: events.Ended | None = None
        self.reduction: Reduction | None = None
        self.doubts_recovery = False  # a server that was to go on after an exception has been lost, or has misled
        self.quotes_others = False  # `reduce` wrote captured requests into the scenario
        for event in rest:
            self.add(event)

    @property
    def boot_seconds(self) -> float | None:
        """The shortest time in which a server came up. The first boot may also have filled caches."""
        return min((boot.seconds for boot in self.boots.values() if boot.seconds), default=None)

    def scored_probes(self, variant: int) -> list[ScoredProbe]:
        """Return the probes of a variant's search, as the search sees them.

        A replay that passed is scored as SKIP if the server rejected a request of it that it takes at other times,
        since that request was not exercised.
        """
        always_rejected = self.always_rejected(variant)
        scored = []
        for ended in self.evidence[variant]:
            is_incomplete = ended.outcome.status == Status.PASS and not always_rejected.issuperset(
                ended.outcome.rejected
            )
            scored.append(replace(ended.scored, outcome=Score.SKIP) if is_incomplete else ended.scored)
        return scored

    def always_rejected(self, variant: int) -> set[RequestId]:
        """Return the requests of a replay that the server has rejected, and was never seen to accept.

        A request was accepted if a passing probe did not have it rejected, or if it was in flight at a failure.
        """
        outcomes = [ended.outcome for ended in self.evidence[variant]]
        rejected = {name for outcome in outcomes for name in outcome.rejected}
        for outcome in outcomes:
            if outcome.status == Status.PASS:
                rejected &= set(outcome.rejected)
            elif outcome.failure:
                rejected -= {each.which for each in outcome.failure.in_flight}
        return rejected

    def searched(self, variant: int) -> list[EndedProbe]:
        """Return every probe of a variant's search, also those that a resume has dropped from its evidence."""
        return [each for each in self.ended_probes if each.probe.variant == variant and not each.probe.followup]

    def ended_like(self, probe: events.Probe) -> list[EndedProbe]:
        """Return the probes of the search or the follow-up sequence that a probe belongs to."""
        return self.sequences[probe.sequence] if probe.followup else self.evidence[probe.variant]

    def is_finished(self, variant: int) -> bool:
        """Return True if the variant has a finding from a search that came to its end."""
        return variant in self.findings and self.findings[variant].result.reason is None

    def has_reset_host(self, variant: int) -> bool:
        """Return True if the host rebooted during any probe of the variant."""
        failures = (ended.failure for ended in self.ended_probes if ended.probe.variant == variant)
        return any(failure and failure.symptom == Symptom.HOST_RESET for failure in failures)

    def add(self, event: events.Event) -> EndedProbe | None:
        """Apply the next event. Return the probe that it ends, if it ends one."""
        self.elapsed = event.at
        match event:
            case events.ProbeSent():
                self.probes = max(self.probes, event.number)
                self.in_flight[event.number] = event
            case events.ProbeEnded() | events.NotReady():
                return self._add_ended(event)
            case events.Booting() | events.Taken():
                self._add_boot(event)
            case events.Launched() | events.Ready() | events.EnvironmentCollected() | events.Stopped():
                self._update_boot(self.boots.get(event.boot) or self.spares[event.boot], event)
            case events.Planned() | events.Concluded() | events.FollowedUp() | events.Dropped():
                self._update_search(event)
            case events.Compared() | events.Settled() | events.Sampled():
                self._add_comparison(event)
            case events.Noted():
                self._add_note(event)
            case events.Reduced():
                self.reduction, self.quotes_others = event.reduction, event.quotes_others
            case events.Triaged():
                self._add_find(event.find)
            case events.Resumed():
                self._resume(event)
            case events.Ended():
                self.ended = event
        return None

    def _add_comparison(self, event: events.Compared | events.Settled | events.Sampled) -> None:
        """Save what the control gave, a sample, or the outcome that the control has given to an earlier probe."""
        if isinstance(event, events.Compared):
            self.references[event.variant, event.position, event.seed] = event.reference
        elif isinstance(event, events.Sampled):
            self.samples[event.variant].append(event.sample)
        else:
            failure, probe = event.outcome.failure, event.probe
            group = self._group_of(probe.variant, failure) if failure and not probe.followup else ""
            for probes in (self.ended_probes, self.ended_like(probe)):
                probes[:] = [
                    replace(each, outcome=event.outcome, group=group) if each.number == event.number else each
                    for each in probes
                ]

    def _add_find(self, find: Find) -> None:
        self.doubts_recovery |= find.puts_recovery_in_doubt
        if self._follower:
            self._follower.find_triaged(find)

    def _add_note(self, event: events.Noted) -> None:
        if event.text not in (*self.warnings, *self.notes):
            kept = self.warnings if event.warning else self.notes
            kept.append(event.text)

    def _update_search(self, event: events.Planned | events.Concluded | events.FollowedUp | events.Dropped) -> None:
        """Save a variant's plan, its finding, or a follow-up of that finding. A new plan drops an earlier finding."""
        if isinstance(event, events.Planned):
            if event.added and event.variant not in self.begun_after:  # its passes so far did not look at the output
                self.begun_after[event.variant] = self.probes
                self.evidence[event.variant].clear()
            self.plans[event.variant] = event
            self.findings.pop(event.variant, None)
        elif isinstance(event, events.Concluded):
            self.findings[event.variant] = FindingParts(event.result, event.checks)
        elif event.variant in self.findings:
            self.findings[event.variant].add(event)

    def _add_boot(self, event: events.Booting | events.Taken) -> None:
        """Record a boot that begins, among the spares if it is one, or move a spare that is put to use to `boots`."""
        if isinstance(event, events.Taken):
            self.boots[event.boot] = replace(self.spares.pop(event.boot), probe=event.probe)
        else:
            record = BootRecord(event.boot, event.mark, event.probe, self.host, event.at)
            (self.spares if event.spare else self.boots)[event.boot] = record

    def _update_boot(self, boot: BootRecord, event: events.Event) -> None:
        """Copy into a boot's record what an event says of it. It is `pending` until it comes up, fails to, or stops."""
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

    def _add_ended(self, event: events.ProbeEnded | events.NotReady) -> EndedProbe:
        """Record and return a probe that has ended, or whose server never came up (`NotReady`).

        The follower, if any, is told of it. In a search, a failure is put in a group with those that may be the same
        bug. The probe then joins the evidence of its search, or its follow-up's sequence.
        """
        if isinstance(event, events.ProbeEnded):
            sent = self.in_flight.pop(event.number)
            probe = sent.probe
            pointer = _crash_hint(self.plans[probe.variant], probe, event.outcome) if _searches(probe) else None
            ended = EndedProbe(
                probe,
                event.outcome,
                boot=sent.boot,
                number=sent.number,
                fresh=sent.fresh,
                boot_seconds=self.boots[sent.boot].seconds,
                pointer=pointer,
                at=event.at,
            )
        else:
            ended = EndedProbe(event.probe, event.outcome, event.boot)
            if event.boot is not None:
                self.boots[event.boot].pending = False
        self.doubts_recovery |= ended.puts_recovery_in_doubt
        if self._follower:
            self._follower.probe_ended(ended)
        if ended.probe.traffic and event.outcome.status in {Status.PASS, Status.REJECTED}:
            return ended  # only a hunt's probes have `traffic`, and it sends too many to keep
        if ended.failure and _searches(ended.probe):
            ended = replace(ended, group=self._group_of(ended.probe.variant, ended.failure))
        self.ended_probes.append(ended)
        search_or_sequence = self.ended_like(ended.probe)  # the state's own list, and not a copy
        search_or_sequence.extend(self._new_evidence(ended))
        return ended

    def _new_evidence(self, last: EndedProbe) -> list[EndedProbe]:
        """Return the probes that become evidence now that `last` has ended. Usually that is `last` alone.

        Probes with the plain prompt, one token over and over, are held back while they pass or are rejected. If one
        then meets a bug that the search has met before, that bug comes by chance, and so they all count.
        """
        evidence = self.ended_like(last.probe)
        if not last.is_plain or any(each.is_plain for each in evidence):
            return [last]
        if last.outcome.status in {Status.PASS, Status.REJECTED}:
            return []
        if not (last.failure and any(each.group == last.group for each in evidence)):
            return [last]
        return [each for each in self.searched(last.probe.variant) if each.is_plain and each.boot == last.boot]

    def _group_of(self, variant: int, failure: Failure) -> str:
        """Return the group of a new failure in a variant's search."""
        earlier = [(each.group, each.failure) for each in self.evidence[variant] if each.failure]
        return group_of(failure, earlier[:_MOST_COMPARED])

    def _resume(self, event: events.Resumed) -> None:
        """Go on with a resumed run, and forget the untestable probes of unfinished work, since their cause may be gone.

        So go those that the control never judged. A follow-up keeps those that vLLM itself refused.
        An unfinished search also loses its provisional finding.
        """
        self.host, self.ended = event.host, None
        # Once a server has been booted, the run keeps the hardware that it had then.
        self.hardware = self.hardware if self.boots else event.hardware
        self.private |= set(event.private)
        for probes in self.sequences.values():
            probes[:] = [each for each in probes if _stands(each.outcome) or each.outcome.refused]
        for variant, probes in enumerate(self.evidence):
            if not self.is_finished(variant):
                self.findings.pop(variant, None)
                probes[:] = [each for each in probes if _stands(each.outcome)]


def _searches(probe: events.Probe) -> bool:
    """Return True if a search asked for a probe, as evidence or to explore."""
    return probe.followup in {"", EXPLORING}


def _stands(outcome: Outcome) -> bool:
    return outcome.status != Status.UNTESTABLE and not outcome.is_pending


def counts_of(probes: Sequence[EndedProbe]) -> Counts:
    """Return how much each of vLLM's counters grew over the probes."""
    return total(ended.outcome.counted for ended in probes)


def _token_seconds(outcome: Outcome) -> float:
    """Return the time for each generated token after the first, or 0 if the probe does not show it."""
    generated, first = outcome.generated_tokens or 0, outcome.first_token_seconds
    if outcome.status != Status.PASS or generated < 2 or first is None:
        return 0
    # It is kept above 0, which would mean that it is unknown.
    return max(outcome.seconds - first, 1e-6) / (generated - 1)


def _crash_hint(plan: events.Planned, probe: events.Probe, outcome: Outcome) -> Hint | None:
    """Return a guess at where the boundary lies, from where in a probe the engine died, or None if there is none.

    On an axis of request counts, it is among the requests that were in flight. On an axis of prompt lengths, where
    `plan.generated` is set, it follows from how far a sweep (`span`) had generated, or from the prefill chunk of the
    only request that was scheduled.
    """
    failure = outcome.failure
    if failure and plan.counts_requests and failure.at_once:
        return Hint(failure.sent - failure.at_once, failure.sent)  # one of the requests in flight
    if failure is None or not plan.generated:
        return None
    if probe.span:
        return hints.from_decode(probe.position, outcome.generated_tokens or 0, outcome.stride, plan.generated)
    if len(failure.scheduled) != 1:
        return None
    (request,) = failure.scheduled
    return hints.from_prefill(
        probe.position, request.computed_tokens, request.scheduled_tokens or 0, plan.generated, plan.k
    )
