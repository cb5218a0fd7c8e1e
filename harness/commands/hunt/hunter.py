"""Sends a hunt's probes to each variant's server, until one failure needs a run of its own or the hunt is over."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.base.errors import UntestableError
from harness.base.terms import Symptom
from harness.base.text import count_of
from harness.commands.hunt import generator
from harness.commands.hunt.edges import Limits
from harness.commands.hunt.generator import GeneratedProbe
from harness.commands.hunt.log import Log
from harness.commands.hunt.space import PLAIN, Goal, Space, names_in, traffic_of
from harness.commands.hunt.triage import Triage, as_repeat
from harness.journal import journal
from harness.records import events
from harness.records.followups import Reason, Why
from harness.records.hunt import Coverage, Fate, Find
from harness.records.outcome import Status
from harness.records.problem import Purpose
from harness.report.reasons import worded
from harness.rulings.coverage import doubt_from_deaths
from harness.runner.budget import Share
from harness.runner.options import Job
from harness.runner.runner import Runner
from harness.scenario import axes
from harness.search.model import MOST_WASTED

_TO_REDUCE = Share(most_boots=7, part=1 / 3)  # for one failure. Bisecting it needs the larger part
_COUNTING_SECONDS = 1  # between two counts of the coverage


class Hunter:
    def __init__(self, runner: Runner, job: Job, folder: Path, seed: int, given: frozenset[str]) -> None:
        """`given` has the keys that the scenario's `request` sets."""
        self._runner, self._job, self._folder = runner, job, folder
        self._seed, self._given, self._counted_at = seed, given, 0.0
        self.read_journal()
        self._spaces: dict[tuple[int, bool], Space] = {}
        self._trouble: dict[int, str] = {}

    def read_journal(self) -> None:
        """Start again from what the journal has."""
        self.log = Log(journal.each_event(self._folder), axes.variants(self._job.scenario))

    def record(self, find: Find) -> None:
        """Journal what has become of a failure."""
        self._runner.record(events.Triaged(find=find))
        self.log.update(find)

    def hunt(self) -> None:
        """Cover each variant and then, if there is a time limit, send random traffic to each until it is reached."""
        budget, variants = self._runner.budget, range(len(self.log.variants))
        for at_random in (False, True) if budget.seconds_left is not None else (False,):
            for variant in variants:
                left = budget.seconds_left
                ends = None if left is None else time.monotonic() + left / (len(variants) - variant)
                if not self._hunt_on(variant, ends, at_random=at_random):
                    return

    def _hunt_on(self, variant: int, ends: float | None, *, at_random: bool) -> bool:
        """Send probes to one variant until `ends`. Return False if a failure is waiting for a run of its own."""
        wasted, sent = 0, False
        if not self._triage():
            return False
        for probe in self._probes(variant, at_random=at_random):
            status, detail, lasting = self._send(variant, probe)
            wasted, sent = wasted + 1 if status == Status.UNTESTABLE else 0, True
            if wasted >= MOST_WASTED or lasting:
                self._trouble[variant] = detail
                return True
            # A rejection says something of a request only if the server still takes others.
            if status == Status.REJECTED and PLAIN in self._known(variant).covered:
                self._send_witness(variant)
            if not self._triage():
                return False
            if self._known(variant).stopped_serving:
                return True
            if ends and time.monotonic() > ends:
                break
        if sent:  # a request can be answered, and kill the engine afterwards
            self._send_witness(variant, idle=self._job.scenario.timeouts.linger)
        return self._triage()

    def _send_witness(self, variant: int, idle: float = 0) -> None:
        """Send a plain request to the live server, to see that it still serves."""
        space = self._space(variant)
        if self._runner.live_boot and space and (parts := generator.sendable(space, self._known(variant), [[]])):
            self._send(variant, GeneratedProbe([], parts), purpose=Purpose.WITNESS, idle=idle)

    def _probes(self, variant: int, *, at_random: bool) -> Iterator[GeneratedProbe]:
        if variant in self._trouble or not self._boot_for_limits(variant):
            return
        for generates in (True, False):
            if (space := self._space(variant)) and space.generates == generates:
                yield from generator.covering(space, self._seed, self._known(variant))
        if at_random and (space := self._space(variant)):
            yield from generator.at_random(space, f"{self._seed}/{self.log.probes}", self._known(variant))

    def _boot_for_limits(self, variant: int) -> bool:
        """Boot a variant's server if its limits are not known yet. Return False if it does not come up."""
        runner = self._runner
        for _ in range(MOST_WASTED):
            if self._space(variant) or self.log.waiting or self.log.known[variant, True].triggers:
                break
            step = self._step(variant, GeneratedProbe([], [{}]))
            if not runner.start_server(
                axes.point_at(self._job.scenario, self.log.variants[variant]).server, step, fresh=False
            ):
                failed = runner.state.attempts[-1]
                self.log.add(step, failed.outcome, failed.boot, sent=False)
                self._trouble[variant] = failed.failure.message if failed.failure else failed.outcome.detail
                if failed.outcome.lasting:
                    break
        if self._space(variant):
            self._trouble.pop(variant, None)
        return bool(self._space(variant))

    def _space(self, variant: int) -> Space | None:
        """Return what can be sent to a variant, or None if no server of it has come up."""
        job, boots = self._job, self._runner.state.boots.values()
        point = (
            axes.point_at(job.scenario, self.log.variants[variant]) if not self._spaces.get((variant, True)) else None
        )
        boot = next((each for each in boots if each.seconds and each.step.variant == variant), None)
        if point and boot:
            limits = Limits.of(point.server, job.configs, boot.resolved)
            for generates in (True, False):
                self._spaces[variant, generates] = Space(limits, point, self._given, generates=generates)
        request = job.scenario.request
        asks_for_text = (
            bool(self._given - {"prompt_tokens", "prompt", "text", "extra_body"})
            or job.scenario.checks != type(job.scenario.checks)()
        )
        refused = PLAIN in self.log.known[variant, True].rejected and not asks_for_text
        return self._spaces.get((variant, not (refused or request.api == "embeddings")))

    def _known(self, variant: int) -> generator.Known:
        space = self._space(variant)
        return self.log.known[variant, space.generates if space else True]

    def _step(self, variant: int, probe: GeneratedProbe) -> events.Probe:
        where = {"variant": variant, "position": 0, "value": None, "seed": self._seed * 1_000_003 + self.log.probes}
        sent = {"traffic": traffic_of(probe.parts), "features": probe.features}
        return events.Probe(**where, **sent, purpose=Purpose.REPEAT, followup="hunting", sequence="hunt")

    def _send(self, variant: int, probe: GeneratedProbe, **how: Any) -> tuple[Status, str, bool]:
        """Send one probe. Return how it ended, why, and whether its server cannot be had at all.

        `how` are fields of its step.
        """
        space, step = self._space(variant), self._step(variant, probe).model_copy(update=how)
        assert space is not None
        attempt = self._runner.send(space.point(probe.parts), step, None, fresh=False)
        outcome, sent = attempt.outcome, attempt.probe is not None
        self.log.add(step, outcome, attempt.boot, sent=sent)
        if time.monotonic() - self._counted_at > _COUNTING_SECONDS:
            self._counted_at, so_far = time.monotonic(), self.coverage(variant)
            bugs = sum(find.fate == Fate.BUG for find in self.log.finds.values())
            covered = f"{count_of(so_far.covered, 'combination')} covered and {so_far.not_reached} to go"
            self._runner.say(f"hunting: {covered}, {count_of(self.log.requests, 'request')}, {count_of(bugs, 'bug')}")
        status = Status.REJECTED if sent and outcome.lasting else outcome.status
        return status, outcome.detail, outcome.lasting and not sent

    def _triage(self) -> bool:
        """Triage the failures that are waiting. Return False if one of them now needs a run of its own."""
        while (find := self.log.waiting) and find.fate != Fate.REDUCED:
            earlier, steps = (
                [each for each in self.log.finds.values() if each.number < find.number],
                self.log.steps[find.number],
            )
            if find.failure.symptom == Symptom.HOST_RESET and not self._job.options.risk_host_reset:
                raise UntestableError(
                    "the host rebooted during the hunt, and going on may reboot it again; --resume --yes goes on"
                )
            space = self._space(steps[-1].variant)
            largest = {"prompt_tokens": space.limits.served, "concurrency": space.largest_batch} if space else {}
            triage = Triage(self._runner, self._job, find, steps, largest)
            self.record(as_repeat(find, earlier) or triage.run(earlier, _TO_REDUCE))
        return self.log.waiting is None

    def coverage(self, variant: int) -> Coverage:
        """Return what has become of a variant's goals."""
        space, known, settings = self._space(variant), self._known(variant), self.log.variants[variant]
        trouble = self._trouble.get(variant)
        if space is None:
            return Coverage(variant=settings, trouble=trouble or "the hunt ended before its server was up")
        if PLAIN in known.rejected:
            why = self.log.known[variant, True].rejected.get(PLAIN) or known.rejected[PLAIN]
            trouble = f"the server rejects even a short request: {why}"
        if known.stopped_serving:
            trouble = f"the server stopped serving even a short request: {known.stopped_serving}"
        trouble = trouble or self._doubt_about_deaths(variant)
        rest = [goal for goal in space.goals if goal not in known.covered]
        tried = [goal for goal in rest if not known.is_rejected(goal)]
        left = [goal for goal in tried if known.is_open(goal) and not known.keeps_out(space.smallest(goal))]
        return Coverage(
            variant=settings,
            covered=len(space.goals) - len(rest),
            rejected=len(rest) - len(tried),
            kept_out=len(tried) - len(left),
            not_reached=len(left),
            options=[name for name in space.options if (name,) in known.covered],
            edges=[name for name in space.edges if (name,) in known.covered],
            rejected_features={goal[0]: why for goal, why in known.rejected.items() if len(goal) == 1},
            unreached_features=list(
                dict.fromkeys(name for goal in left for name in names_in(goal) if name in space.edges or len(goal) == 1)
            ),
            unserved={goal[0]: why for goal, why in known.rejected.items() if _should_be_served(goal, space, known)},
            trouble=trouble,
        )

    def _doubt_about_deaths(self, variant: int) -> str | None:
        """Say so if a variant's server died and the host was blamed, or if a death could have gone unseen."""
        state = self._runner.state
        own = (each.outcome for each in state.attempts if each.step.variant == variant)
        if died := doubt_from_deaths([outcome.detail for outcome in own if outcome.died and not outcome.stopped]):
            return worded(died)
        is_blind = not all(boot.shows_restarts for boot in state.boots.values())
        return worded(Reason(why=Why.UNSEEN_RESTARTS)) if is_blind else None


def _should_be_served(goal: Goal, space: Space, known: generator.Known) -> bool:
    """Return True if a rejected goal is a plain length that fits, or an option whose reply was cut short.

    A server may refuse an option that it does not support, and a cache hit or a hang-up may not come about.
    """
    if len(goal) != 1:
        return False
    edge = space.edges.get(goal[0])
    return not edge.more if edge else goal in known.cut_short
