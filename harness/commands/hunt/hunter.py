"""Sends a hunt's probes to each variant's server, until one failure needs a run of its own or the hunt is over."""

from collections.abc import Iterator, Sequence
from typing import Any

from harness.base import timing
from harness.base.errors import UntestableError
from harness.base.terms import Symptom
from harness.base.text import count_of
from harness.commands.hunt import generator
from harness.commands.hunt.coverage import coverage_of
from harness.commands.hunt.edges import Limits
from harness.commands.hunt.generator import GeneratedProbe
from harness.commands.hunt.space import PLAIN, Space, traffic_of
from harness.commands.hunt.state import HuntState
from harness.commands.hunt.triage import Triage, as_repeat
from harness.journal.state import EndedProbe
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
from harness.search.probes import MOST_WASTED

_TO_REDUCE = Share(most_boots=7, part=1 / 3)  # for one failure. Bisecting it needs the larger part
_SEEDS_APART = 1_000_003  # so that two hunts share no prompt in their first million probes
_KEYS_OF_EMBEDDINGS = {"prompt_tokens", "prompt", "text", "extra_body"}  # of `request`; the rest ask for text
_COUNTING_SECONDS = 1  # between two counts of the coverage


class Hunter:
    """Hunts for as long as the hunt's journal is open, which is until a bug needs a run of its own."""

    def __init__(self, runner: Runner, job: Job, state: HuntState, seed: int, given: frozenset[str]) -> None:
        """`given` has the keys that the scenario's `request` sets."""
        self._runner, self._job, self._state = runner, job, state
        self._seed, self._given, self._counted_at = seed, given, 0.0
        self._spaces: dict[tuple[int, bool], Space] = {}
        self._trouble: dict[int, str] = {}

    def record(self, find: Find) -> None:
        """Journal what has become of a failure."""
        self._runner.record(events.Triaged(find=find))

    def hunt(self) -> None:
        """Cover each variant and then, if there is a time limit, send random traffic to each until it is reached."""
        budget, variants = self._runner.budget, range(len(self._state.variants))
        for at_random in (False, True) if budget.seconds_left is not None else (False,):
            for variant in variants:
                left = budget.seconds_left
                ends = None if left is None else timing.now() + left / (len(variants) - variant)
                if not self._hunt_on(variant, ends, at_random=at_random):
                    return

    def _hunt_on(self, variant: int, ends: float | None, *, at_random: bool) -> bool:
        """Send probes to one variant until `ends`. Return False if a failure is waiting for a run of its own."""
        wasted, has_sent = 0, False  # `wasted` counts the probes in a row that got no answer
        if not self._triage():
            return False
        for probe in self._probes(variant, at_random=at_random):
            ended, has_sent = self._send(variant, probe), True
            status = _status_of(ended)
            wasted = wasted + 1 if status == Status.UNTESTABLE else 0
            cannot_boot = ended.number is None and ended.outcome.lasting
            if wasted >= MOST_WASTED or cannot_boot:
                self._trouble[variant] = ended.outcome.detail
                return True
            # A rejection says something of a request only if the server still takes others.
            if status == Status.REJECTED and PLAIN in self._known(variant).covered:
                self._send_witness(variant)
            if not self._triage():
                return False
            if self._known(variant).stopped_serving:
                return True
            if ends and timing.now() > ends:
                break
        if has_sent:  # a request can be answered, and kill the engine afterwards
            self._send_witness(variant, idle=self._job.scenario.timeouts.linger)
        return self._triage()

    def _send_witness(self, variant: int, idle: float = 0) -> None:
        """Send a plain request to the live server, to see that it still serves."""
        space = self._space(variant)
        if self._runner.live_boot and space and (parts := generator.sendable(space, self._known(variant), [[]])):
            self._send(variant, GeneratedProbe([], parts), purpose=Purpose.WITNESS, idle=idle)

    def _probes(self, variant: int, *, at_random: bool) -> Iterator[GeneratedProbe]:
        """Yield the probes that cover a variant's goals and then, if asked, random ones."""
        if variant in self._trouble or not self._boot_for_limits(variant):
            return
        # A server that turns out to generate no text is then covered with embeddings.
        for generates in (True, False):
            if (space := self._space(variant)) and space.generates == generates:
                yield from generator.covering(space, self._seed, self._known(variant))
        if at_random and (space := self._space(variant)):
            yield from generator.at_random(space, f"{self._seed}/{self._state.probes}", self._known(variant))

    def _boot_for_limits(self, variant: int) -> bool:
        """Boot a variant's server if its limits are not known yet. Return False if it does not come up."""
        server = axes.point_at(self._job.scenario, self._state.variants[variant]).server
        for _ in range(MOST_WASTED):
            if self._space(variant) or self._state.waiting or self._state.known[variant, True].triggers:
                break
            probe = self._for_journal(variant, GeneratedProbe([], [{}]))
            if not self._runner.start_server(server, probe, fresh=False):
                failed = self._runner.state.ended_probes[-1]
                self._trouble[variant] = failed.failure.message if failed.failure else failed.outcome.detail
                if failed.outcome.lasting:
                    break
        if self._space(variant):
            self._trouble.pop(variant, None)
        return bool(self._space(variant))

    def _space(self, variant: int) -> Space | None:
        """Return what can be sent to a variant, or None if no server of it has come up."""
        key = variant, self._generates(variant)
        if key not in self._spaces:
            boots = self._runner.state.boots.values()
            boot = next((each for each in boots if each.seconds and each.probe.variant == variant), None)
            if boot is None:
                return None
            point = axes.point_at(self._job.scenario, self._state.variants[variant])
            limits = Limits.of(point.server, self._job.configs, boot.resolved)
            self._spaces[key] = Space(limits, point, self._given, generates=key[1])
        return self._spaces[key]

    def _generates(self, variant: int) -> bool:
        """Return False if a variant gets embeddings: because the scenario says so, or its server rejects text."""
        scenario = self._job.scenario
        if scenario.request.api == "embeddings":
            return False
        has_checks = scenario.checks != type(scenario.checks)()
        asks_for_text = has_checks or not self._given <= _KEYS_OF_EMBEDDINGS
        return asks_for_text or PLAIN not in self._state.known[variant, True].rejected

    def _known(self, variant: int) -> generator.Known:
        """Return what the probes so far have shown of a variant's server."""
        space = self._space(variant)
        return self._state.known[variant, space.generates if space else True]

    def _for_journal(self, variant: int, probe: GeneratedProbe) -> events.Probe:
        """Return a generated probe as the journal has it, with a seed that no other probe of this hunt has."""
        return events.Probe(
            variant=variant,
            position=0,
            value=None,
            seed=self._seed * _SEEDS_APART + self._state.probes,
            traffic=traffic_of(probe.parts),
            features=probe.features,
            purpose=Purpose.REPEAT,
            followup="hunting",
            sequence="hunt",
        )

    def _send(self, variant: int, generated: GeneratedProbe, **fields: Any) -> EndedProbe:
        """Send one probe. `fields` are changed in the journal's probe."""
        space = self._space(variant)
        assert space is not None
        probe = self._for_journal(variant, generated).model_copy(update=fields)
        ended = self._runner.send(space.point(generated.parts), probe, None, fresh=False)
        if timing.now() - self._counted_at > _COUNTING_SECONDS:
            self._counted_at = timing.now()
            self._show_coverage(variant)
        return ended

    def _show_coverage(self, variant: int) -> None:
        so_far = self.coverage(variant)
        bugs = sum(find.fate == Fate.BUG for find in self._state.finds.values())
        covered = f"{count_of(so_far.covered, 'combination')} covered and {so_far.not_reached} to go"
        self._runner.say(f"hunting: {covered}, {count_of(self._state.requests, 'request')}, {count_of(bugs, 'bug')}")

    def _triage(self) -> bool:
        """Triage the failures that are waiting. Return False if one of them now needs a run of its own."""
        while (find := self._state.waiting) and find.fate != Fate.REDUCED:
            if find.failure.symptom == Symptom.HOST_RESET and not self._job.options.risk_host_reset:
                raise UntestableError(
                    "the host rebooted during the hunt, and going on may reboot it again", cure="--resume --yes goes on"
                )
            earlier = [each for each in self._state.finds.values() if each.number < find.number]
            self.record(as_repeat(find, earlier) or self._reduce(find, earlier))
        return self._state.waiting is None

    def _reduce(self, find: Find, earlier: Sequence[Find]) -> Find:
        """Reduce a failure on a share of the budget, and return what became of it."""
        recent = self._state.lead_ups[find.number]
        space = self._space(recent[-1].variant)
        largest = {"prompt_tokens": space.limits.served, "concurrency": space.largest_batch} if space else {}
        return Triage(self._runner, self._job, find, recent, largest).run(earlier, _TO_REDUCE)

    def coverage(self, variant: int) -> Coverage:
        """Return what has become of a variant's goals."""
        space, settings = self._space(variant), self._state.variants[variant]
        if space is None:
            trouble = self._trouble.get(variant) or "the hunt ended before its server was up"
            return Coverage(variant=settings, trouble=trouble)
        return coverage_of(space, self._known(variant), settings, self._why_incomplete(variant))

    def _why_incomplete(self, variant: int) -> str | None:
        """Return why a variant's server could not be hunted on properly, or None if it could."""
        known = self._known(variant)
        if known.stopped_serving:
            return f"the server stopped serving even a short request: {known.stopped_serving}"
        if PLAIN in known.rejected:
            why = self._state.known[variant, True].rejected.get(PLAIN) or known.rejected[PLAIN]
            return f"the server rejects even a short request: {why}"
        return self._trouble.get(variant) or self._doubt_about_deaths(variant)

    def _doubt_about_deaths(self, variant: int) -> str | None:
        """Say so if a variant's server died and the host was blamed, or if a death could have gone unseen."""
        state = self._runner.state
        own = (each.outcome for each in state.ended_probes if each.probe.variant == variant)
        if died := doubt_from_deaths([outcome.detail for outcome in own if outcome.died and not outcome.stopped]):
            return worded(died)
        is_blind = not all(boot.shows_restarts for boot in state.boots.values())
        return worded(Reason(why=Why.UNSEEN_RESTARTS)) if is_blind else None


def _status_of(ended: EndedProbe) -> Status:
    """Return how a probe ended. One that was sent, and can never be tested, counts as rejected."""
    return Status.REJECTED if ended.number is not None and ended.outcome.lasting else ended.outcome.status
