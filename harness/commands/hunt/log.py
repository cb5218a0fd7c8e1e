"""What the events of a hunt's journal add up to. It keeps no probe but the last few, so its memory stays flat."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from harness.commands.hunt import triggers
from harness.commands.hunt.generator import Known
from harness.commands.hunt.space import PLAIN, goals_of
from harness.records import events
from harness.records.hunt import Fate, Find
from harness.records.outcome import Outcome, Status
from harness.records.problem import Purpose

_REMEMBERED = 40  # probes before a failure, which it may need


class Log:
    def __init__(self, journal: Iterable[events.Event], variants: list[dict[str, Any]]) -> None:
        self.variants, self.probes, self.requests, self.seconds = variants, 0, 0, 0.0
        # By variant, and by whether the requests generate text: a pooling server rejects all of those that do.
        self.known: dict[tuple[int, bool], Known] = defaultdict(Known)
        self.finds: dict[int, Find] = {}
        self.steps: dict[int, list[events.Probe]] = {}  # by find: the last ones of its boot, its own included
        self.triaged: set[int] = set()
        self._recent: deque[events.Probe] = deque(maxlen=_REMEMBERED)
        self._boot: int | None = None
        sent: dict[int, events.ProbeSent] = {}
        for event in journal:
            match event:
                case events.ProbeSent() if event.step.traffic:
                    sent[event.probe] = event
                case events.ProbeEnded() if probe := sent.pop(event.probe, None):
                    self.add(probe.step, event.outcome, probe.boot)
                case events.NotReady() if event.step.traffic:
                    self.add(event.step, event.outcome, event.boot, sent=False)
                case events.Triaged():
                    self.update(event.find)

    @property
    def waiting(self) -> Find | None:
        """The first failure that has not been triaged to its end."""
        return next((each for number, each in self.finds.items() if number not in self.triaged), None)

    def add(self, step: events.Probe, outcome: Outcome, boot: int | None, *, sent: bool = True) -> None:
        """Note how a probe of the hunt ended. It was not `sent` if its server did not come up."""
        assert step.traffic is not None
        known = self._known_at(step)
        if boot != self._boot:
            self._recent.clear()
        self._boot, self.probes = boot, self.probes + 1
        if sent:
            self._recent.append(step)
            self.requests, self.seconds = self.requests + _requests_in(step.traffic), self.seconds + outcome.seconds
        if outcome.failure:
            number = len(self.finds) + 1
            spent = {"requests": self.requests, "probing_seconds": round(self.seconds, 1), "boot": boot}
            variant = self.variants[step.variant]
            self.finds[number] = Find(
                number=number, variant=variant, traffic=step.traffic, failure=outcome.failure, **spent
            )
            self.steps[number] = list(self._recent) or [step]
        elif outcome.status == Status.PASS:
            known.note_served(step.features)
        elif sent and (outcome.status == Status.REJECTED or outcome.lasting):
            if step.purpose == Purpose.WITNESS and PLAIN in known.covered:
                known.stopped_serving = outcome.detail
            known.note_rejected(step.features, outcome.detail, is_refusal=outcome.refusal is not None)
            self._recent.pop()

    def update(self, find: Find) -> None:
        """Note what triage made of a failure. If no trigger holds its probe, the probe's goals are given up."""
        self.finds[find.number] = find
        if find.fate == Fate.REDUCED or find.number not in self.steps:
            return
        self.triaged.add(find.number)
        step = self.steps.pop(find.number)[-1]
        known = self._known_at(step)
        is_explained = find.trigger and triggers.matches(find.trigger, parts_in(find.traffic))
        # An error that every request gets leaves nothing to hunt for.
        is_harmless = find.trigger and not find.failure.fatal and (any(find.trigger.options) or find.trigger.sizes)
        kept = known.harmless if is_harmless else known.triggers
        if find.trigger and find.trigger not in kept:
            kept.append(find.trigger)
        if is_explained and is_harmless:
            known.note_survived(step.features)
        elif step.features and not is_explained:
            goals = goals_of(step.features) - known.covered
            # A failure that did not come again gets one more chance to show which goal it needs.
            known.lost |= goals & known.doubted
            known.doubted |= goals

    def _known_at(self, step: events.Probe) -> Known:
        return self.known[step.variant, parts_in(step.traffic or {})[0].get("api") != "embeddings"]


def parts_in(traffic: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the settings of each request of a hunt's probe."""
    return traffic["workload"].get("mix") or [traffic["request"] | traffic["workload"]]


def _requests_in(traffic: dict[str, Any]) -> int:
    return sum(max(part.get("requests", 1), part.get("concurrency", 1)) for part in parts_in(traffic))
