"""Sends a hunt's probes to each variant's server, until failures need their own runs or the hunt is over."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from harness.base import timing
from harness.base.terms import Symptom
from harness.base.text import count_of
from harness.commands.hunt import generator
from harness.commands.hunt.coverage import coverage_of
from harness.commands.hunt.edges import Limits
from harness.commands.hunt.finds import Finds
from harness.commands.hunt.generator import GeneratedProbe
from harness.commands.hunt.space import PLAIN, Space, point_with, traffic_of
from harness.commands.hunt.state import HuntState
from harness.commands.shared.sample import Sampler
from harness.commands.shared.sample_traffic import Passed
from harness.journal.state import EndedProbe
from harness.records import events
from harness.records.followups import Reason, Why
from harness.records.hunt import Coverage, Fate
from harness.records.outcome import Status
from harness.records.problem import Purpose
from harness.records.result import SavedProbe
from harness.records.sample import together
from harness.report.reasons import worded
from harness.rulings.coverage import doubt_from_deaths, doubt_from_sample
from harness.runner.options import Job
from harness.runner.runner import Runner
from harness.scenario import axes
from harness.scenario.schema import Server
from harness.search.probes import MOST_WASTED

_SEEDS_APART = 1_000_003  # so that two hunts share no prompt in their first million probes
_KEYS_OF_EMBEDDINGS = {"prompt_tokens", "prompt", "text", "extra_body"}  # of `request`; the rest ask for text
_EXCEPTIONS_TO_EXPLORE = 2  # deaths of stock servers, after which more are likely
_COUNTING_SECONDS = 1  # between two counts of the coverage


class Hunter:
    """Hunts for as long as the hunt's journal is open, which is until a bug needs a run of its own."""

    def __init__(self, runner: Runner, job: Job, state: HuntState, seed: int, request_keys: frozenset[str]) -> None:
        """`request_keys` are the keys that the scenario's `request` sets. The hunt does not vary those."""
        self._runner, self._job, self._state = runner, job, state
        self._seed, self._request_keys = seed, request_keys
        self._coverage_shown_at = 0.0
        self._spaces: dict[tuple[int, bool], Space] = {}  # by variant, and by whether the requests generate text
        self._trouble: dict[int, str] = {}  # by variant: why its server cannot be hunted on
        self.finds = Finds(runner, job, state, self._space)

    def hunt(self, *, is_resumed: bool, has_run: bool) -> None:
        """Send each variant the probes that cover its goals. If there is a time limit, then send random traffic.

        Each variant gets an equal share of the time that is left. Returns early if failures need their own runs.
        The next call then begins with that variant, or each bug would give the earlier ones another share.
        `has_run` says that such a run has just ended. No server is up then, so the others follow at once.
        """
        if has_run and not self.finds.triage(may_put_off=False):
            for variant in range(len(self._state.variants)):
                self.finds.check_hints(variant)
            return
        if is_resumed:
            self.finds.finish()
        has_time_limit = self._runner.budget.seconds_left is not None
        is_covered = self._round(self._state.last_variant if has_time_limit else 0, at_random=False)
        if is_covered and has_time_limit and not self._state.reduced:
            self._round(0, at_random=True)

    def _round(self, first: int, *, at_random: bool) -> bool:
        """Hunt on each variant from the `first`. Return False if failures need their own runs before it is done."""
        count = len(self._state.variants)
        for variant in range(first, count):
            seconds_left = self._runner.budget.seconds_left
            deadline = None if seconds_left is None else timing.now() + seconds_left / (count - variant)
            goes_on = self._hunt_variant(variant, deadline, at_random=at_random)
            # A trigger that stock does not bear out has kept out goals that are open again.
            while self.finds.check_hints(variant) and goes_on:
                goes_on = self._hunt_variant(variant, deadline, at_random=at_random)
            if not goes_on:
                return False
        return True

    def _hunt_variant(self, variant: int, deadline: float | None, *, at_random: bool) -> bool:
        """Send probes to one variant, and triage each failure. Return False if failures need their own runs now.

        Return True when the hunt can go on to the next variant: the probes have run out, the `deadline` has passed, or
        this server cannot be used. A witness is a plain request which checks that the server still serves.
        """
        wasted, has_sent = 0, False  # `wasted` counts the probes in a row that got no answer
        triage = partial(self.finds.triage, may_put_off=not at_random)
        if not triage():  # first deal with any failure that is still waiting
            return False
        halfway = deadline and (timing.now() + deadline) / 2
        for probe in self._probes(variant, halfway, at_random=at_random):
            ended, has_sent = self._send(variant, probe), True
            status = _status_of(ended)
            wasted = wasted + 1 if status == Status.UNTESTABLE and not ended.puts_recovery_in_doubt else 0
            cannot_boot = ended.number is None and ended.outcome.lasting and not probe.recovers
            if wasted >= MOST_WASTED or cannot_boot:
                self._trouble[variant] = ended.outcome.detail
                return triage()
            # A rejection says something of a request only if the server still takes others.
            if status == Status.REJECTED and PLAIN in self._known(variant).covered:
                self._send_witness(variant)
            if not triage():
                return False
            if self._known(variant).stopped_serving:
                return True
            if deadline and timing.now() > deadline:
                break
            if halfway and timing.now() > halfway:
                self._sample(variant)
        if has_sent:  # a request can be answered, and kill the engine afterwards
            self._send_witness(variant, idle=self._job.scenario.timeouts.linger)
            self._sample(variant)
        return triage()

    def _sample(self, variant: int) -> None:
        """Take the default sample of the output once, of each shape of traffic that has passed.

        One that is wrong is sent again as a probe of the hunt, and so gets its triage like any other failure.
        """
        space, runner = self._space(variant), self._runner
        is_due = self._job.scenario.checks.takes_sample and not runner.state.samples[variant]
        if not (space and runner.has_stock_server and is_due):
            return
        self._send_witness(variant)  # so that a late death is blamed on the probe that caused it
        base = space.point([{}])
        for of_one_shape in self._state.passes[variant].values():
            passes = [
                Passed(
                    SavedProbe(position=0, value=None, seed=probe.seed), point_with(base, probe.traffic or {}), outcome
                )
                for _, (probe, outcome) in sorted(of_one_shape.items(), reverse=True)
            ]
            if runner.live_boot and (wrong := Sampler(runner, self._job, variant).take(passes)):
                traffic = wrong.point.model_dump(mode="json", exclude={"server"}, exclude_defaults=True)
                traffic["request"] = {"max_tokens": wrong.point.request.max_tokens} | traffic["request"]
                probe = self._for_journal(variant, GeneratedProbe(features=[], parts=[{}]))
                runner.send(wrong.point, probe.model_copy(update={"traffic": {"workload": {}} | traffic}), fresh=False)
                return

    def _send_witness(self, variant: int, idle: float = 0) -> None:
        """Send a plain request to the live server, after `idle` seconds, to see that it still serves."""
        space = self._space(variant)
        plain: list[list[str]] = [[]]  # one request, with no option and no edge
        if not (space and self._runner.live_boot):
            return
        recovers = self._runner.has_recovering_server
        scout = self._state.scouts.get((variant, space.generates))
        if recovers and not scout:  # that server has had only a triage
            return
        if parts := generator.parts_if_sendable(space, self._known(variant), plain):
            probe = GeneratedProbe(features=[], parts=parts, recovers=recovers)
            self._send(variant, probe, purpose=Purpose.WITNESS, idle=idle)

    def _probes(self, variant: int, explore_until: float | None, *, at_random: bool) -> Iterator[GeneratedProbe]:
        """Yield the probes that cover a variant's goals and then, with `at_random`, random ones.

        Nothing is yielded if its server does not come up, or has been given up.
        """
        if variant in self._trouble or not self._boot_for_limits(variant):
            return
        # If the server rejects text in the first round, `_space` gives embedding requests in the second.
        for generates in (True, False):
            if (space := self._space(variant)) and space.generates == generates:
                yield from self._covering(variant, space, explore_until)
        if at_random and (space := self._space(variant)):
            for probe in generator.at_random(space, f"{self._seed}/{self._state.probes}", self._known(variant)):
                yield self._opening(variant) or probe

    def _covering(self, variant: int, space: Space, explore_until: float | None) -> Iterator[GeneratedProbe]:
        """Yield the probes that cover a variant's goals.

        Where exceptions keep killing its server, the goals first go to one that recovers, to learn what to keep out.
        All are then sent to a stock server too.
        """
        while True:
            if self._explores(variant, space, explore_until):
                scout = self._state.scout((variant, space.generates))
                for probe in generator.covering(space, self._seed, scout.known):
                    if not self._explores(variant, space, explore_until):
                        break
                    yield replace(probe, recovers=True)
                scout.is_done = True
            for probe in generator.covering(space, self._seed, self._known(variant)):
                if self._explores(variant, space, explore_until):
                    break
                yield self._opening(variant) or probe
            else:
                return

    def _explores(self, variant: int, space: Space, until: float | None) -> bool:
        """Return True if a variant's next goal should go to a server that recovers. None does after `until`."""
        scout = self._state.scouts.get((variant, space.generates))
        if self._state.exceptions[variant] < _EXCEPTIONS_TO_EXPLORE or self._job.scenario.fresh:
            return False
        if scout and (scout.is_done or scout.known.stopped_serving):
            return False
        is_in_time = until is None or timing.now() < until
        return is_in_time and not self._runner.has_stock_server and self._runner.can_recover(space.point([{}]))

    def _opening(self, variant: int) -> GeneratedProbe | None:
        """Return a boot's own first request if the next probe would be a stock server's first, and otherwise None.

        The goal of a probe that gives way to it is still open, so it comes again.
        """
        space = self._space(variant)
        is_fresh = self._job.scenario.fresh or self._runner.would_be_first(self._server(variant))
        return generator.opening(space, self._known(variant)) if space and is_fresh else None

    def _server(self, variant: int) -> Server:
        return axes.point_at(self._job.scenario, self._state.variants[variant]).server

    def _boot_for_limits(self, variant: int) -> bool:
        """Boot a variant's server, unless one has come up before, to learn its limits. Return True if they are known.

        A boot that fails is tried a few times, and the reason is kept for the report. It is not tried again while a
        failure waits for triage, or once the variant has a known bug.
        """
        server = self._server(variant)
        for _ in range(MOST_WASTED):
            if self._space(variant) or self._state.waiting or self._state.known[variant, True].triggers:
                break
            # This empty probe is not sent. The journal keeps with each boot the probe that it was started for.
            probe = self._for_journal(variant, GeneratedProbe(features=[], parts=[{}]))
            self._runner.expect([server] * self._runner.room)
            if not self._runner.start_server(server, probe, fresh=False):
                failed = self._runner.state.ended_probes[-1]
                self._trouble[variant] = failed.failure.message if failed.failure else failed.outcome.detail
                if failed.outcome.lasting:
                    break
        if self._space(variant):
            self._trouble.pop(variant, None)
        return bool(self._space(variant))

    def _space(self, variant: int) -> Space | None:
        """Return the options and edges that can be sent to a variant, or None if no server of it has come up yet.

        They depend on the limits that its first server reported, so they are worked out once and kept.
        """
        generates = self._is_asked_for_text(variant)
        key = variant, generates
        if key not in self._spaces:
            # `seconds` is how long a boot took to come up, and 0 if it never did.
            came_up = (record for record in self._runner.state.boots.values() if record.seconds > 0)
            boot = next((record for record in came_up if record.probe.variant == variant), None)
            if boot is None:
                return None
            point = axes.point_at(self._job.scenario, self._state.variants[variant])
            limits = Limits.of(point.server, self._job.configs, boot.resolved)
            self._spaces[key] = Space(limits, point, self._request_keys, generates=generates)
        return self._spaces[key]

    def _is_asked_for_text(self, variant: int) -> bool:
        """Return True if a variant is sent requests for text, and False if it is sent requests for embeddings.

        It gets embeddings if the scenario asks for them. It also does once its server has rejected a plain request for
        text, unless the scenario has checks or settings that make sense only for text.
        """
        scenario = self._job.scenario
        if scenario.request.api == "embeddings":
            return False
        has_checks = any(scenario.checks.turned_on())
        asks_for_text = has_checks or not self._request_keys <= _KEYS_OF_EMBEDDINGS
        known_of_text = self._state.known[variant, True]
        return asks_for_text or PLAIN not in known_of_text.rejected

    def _known(self, variant: int) -> generator.Known:
        """Return what the probes so far have shown of a variant's server."""
        space = self._space(variant)
        return self._state.known[variant, space.generates if space else True]

    def _for_journal(self, variant: int, probe: GeneratedProbe) -> events.Probe:
        """Return a generated probe as the journal has it, with a seed that no other probe of this hunt has."""
        return events.Probe(
            variant=variant,
            position=0,  # a hunt has no ladder, and so no position or value
            value=None,
            seed=self._seed * _SEEDS_APART + self._state.probes,
            traffic=traffic_of(probe.parts),
            features=probe.features,
            recovers=probe.recovers,
            purpose=Purpose.REPEAT,
            followup="hunting",
            sequence="hunt",
        )

    def _send(self, variant: int, generated: GeneratedProbe, **fields: Any) -> EndedProbe:
        """Send one probe and return how it ended. Now and then, also show the coverage so far.

        `fields` replace those of the probe as it is journalled, such as its `purpose`.
        """
        space = self._space(variant)
        assert space is not None
        probe = self._for_journal(variant, generated).model_copy(update=fields)
        fresh = self._job.scenario.fresh and probe.purpose != Purpose.WITNESS
        point = space.point(generated.parts)
        self._runner.expect([point.server] * self._runner.room)  # any probe may kill its server
        ended = self._runner.send(point, probe, fresh=fresh)
        if timing.now() - self._coverage_shown_at > _COUNTING_SECONDS:
            self._coverage_shown_at = timing.now()
            self._show_coverage(variant)
        return ended

    def _show_coverage(self, variant: int) -> None:
        """Print a progress line with the variant's coverage, and the hunt's requests and bugs so far."""
        so_far = self.coverage(variant)
        bugs = sum(find.fate == Fate.BUG for find in self._state.finds.values())
        covered = f"{count_of(so_far.covered, 'combination')} covered and {so_far.not_reached} to go"
        doing = "exploring on a changed server" if self._runner.has_recovering_server else "hunting"
        self._runner.say(f"{doing}: {covered}, {count_of(self._state.requests, 'request')}, {count_of(bugs, 'bug')}")

    def coverage(self, variant: int) -> Coverage:
        """Return how many of a variant's goals are covered so far, or why its server never came up."""
        space, settings = self._space(variant), self._state.variants[variant]
        if space is None:
            trouble = self._trouble.get(variant) or "the hunt ended before its server was up"
            return Coverage(variant=settings, trouble=trouble)
        coverage = coverage_of(space, self._known(variant), settings, self._why_incomplete(variant))
        gpu_paths = self._server(variant).gpu_paths
        first = [edge for edge in space.first_edges if edge in self._known(variant).opened]
        return coverage.model_copy(
            update={
                "first": first,
                "looked": self._state.looked.get(variant),
                "compared": self._state.compared.get(variant),
                "sample": together(self._runner.state.samples[variant]),
                "gpu_paths": gpu_paths,
            }
        )

    def _why_incomplete(self, variant: int) -> str | None:
        """Return why a variant's server could not be hunted on properly, or None if it could."""
        known = self._known(variant)
        if known.stopped_serving:
            return f"the server stopped serving even a short request: {known.stopped_serving}"
        if PLAIN in known.rejected:
            known_of_text = self._state.known[variant, True]  # text is tried before embeddings
            why = known_of_text.rejected.get(PLAIN) or known.rejected[PLAIN]
            return f"not even a short request passes: {why}"
        settings = self._state.variants[variant]
        symptoms = {find.failure.symptom for find in self._state.finds.values() if find.variant == settings}
        sample = together(self._runner.state.samples[variant])
        if doubt := doubt_from_sample(sample, is_bisected=Symptom.WRONG_OUTPUT in symptoms):
            return worded(doubt)
        return self._trouble.get(variant) or self._doubt_about_deaths(variant)

    def _doubt_about_deaths(self, variant: int) -> str | None:
        """Return a sentence on why a variant's server may have crashed without a bug being found, or else None.

        Either it died and the host was blamed, or some server of the hunt could have restarted without that being seen.
        """
        state = self._runner.state
        outcomes = (
            ended.outcome for ended in state.ended_probes if ended.probe.variant == variant and not ended.probe.recovers
        )
        if doubt := doubt_from_deaths([outcome.detail for outcome in outcomes if outcome.died and not outcome.stopped]):
            return worded(doubt)
        may_hide_restarts = not all(boot.shows_restarts for boot in state.boots.values())
        return worded(Reason(why=Why.UNSEEN_RESTARTS)) if may_hide_restarts else None


def _status_of(ended: EndedProbe) -> Status:
    """Return how a probe ended. One that was sent, and can never be tested, counts as rejected."""
    return Status.REJECTED if ended.number is not None and ended.outcome.lasting else ended.outcome.status
