"""What a hunt's probes and failures add up to. It keeps no probe but the last few, so its memory stays flat."""

from collections import defaultdict, deque
from typing import Any

from harness.commands.hunt import triggers
from harness.commands.hunt.generator import Known
from harness.commands.hunt.space import PLAIN, goals_of
from harness.journal.state import EndedProbe
from harness.records import events
from harness.records.hunt import Fate, Find
from harness.records.outcome import Status
from harness.records.problem import Purpose

_REMEMBERED = 40  # probes before a failure, which it may need


class HuntState:
    """Follows the state of the hunt's run, which tells it of each probe and triage, both saved and new."""

    def __init__(self, variants: list[dict[str, Any]]) -> None:
        self.variants, self.probes, self.requests, self.seconds = variants, 0, 0, 0.0
        # By variant, and by whether the requests generate text: a pooling server rejects all of those that do.
        self.known: dict[tuple[int, bool], Known] = defaultdict(Known)
        self.finds: dict[int, Find] = {}
        self.lead_ups: dict[int, list[events.Probe]] = {}  # by find: the last ones of its boot, its own included
        self._triaged: set[int] = set()
        self._recent: deque[events.Probe] = deque(maxlen=_REMEMBERED)
        self._boot: int | None = None

    @property
    def waiting(self) -> Find | None:
        """The first failure that has not been triaged to its end."""
        return next((each for number, each in self.finds.items() if number not in self._triaged), None)

    def probe_ended(self, ended: EndedProbe) -> None:
        """Note how a probe ended, if it is one that the hunt made up."""
        probe, outcome, boot = ended.probe, ended.outcome, ended.boot
        if not probe.traffic:
            return
        sent = ended.number is not None  # or else its server did not come up
        known = self._known_at(probe)
        if boot != self._boot:
            self._recent.clear()
        self._boot, self.probes = boot, self.probes + 1
        if sent:
            self._recent.append(probe)
            self.requests, self.seconds = self.requests + _requests_in(probe.traffic), self.seconds + outcome.seconds
        if outcome.failure:
            number = len(self.finds) + 1
            self.finds[number] = Find(
                number=number,
                variant=self.variants[probe.variant],
                boot=boot,
                requests=self.requests,
                probing_seconds=round(self.seconds, 1),
                traffic=probe.traffic,
                failure=outcome.failure,
            )
            self.lead_ups[number] = list(self._recent) or [probe]
        elif outcome.status == Status.PASS:
            known.note_served(probe.features)
        elif sent and (outcome.status == Status.REJECTED or outcome.lasting):
            if probe.purpose == Purpose.WITNESS and PLAIN in known.covered:
                known.stopped_serving = outcome.detail
            known.note_rejected(probe.features, outcome.detail, is_refusal=outcome.refusal is not None)
            self._recent.pop()

    def find_triaged(self, find: Find) -> None:
        """Note what triage made of a failure. If no trigger holds its probe, the probe's goals are given up."""
        self.finds[find.number] = find
        if find.fate == Fate.REDUCED or find.number not in self.lead_ups:
            return
        self._triaged.add(find.number)
        probe = self.lead_ups.pop(find.number)[-1]
        known = self._known_at(probe)
        is_explained = find.trigger and triggers.matches(find.trigger, parts_in(find.traffic))
        # An error that every request gets leaves nothing to hunt for.
        is_harmless = find.trigger and not find.failure.fatal and (any(find.trigger.options) or find.trigger.sizes)
        kept = known.harmless if is_harmless else known.triggers
        if find.trigger and find.trigger not in kept:
            kept.append(find.trigger)
        if is_explained and is_harmless:
            known.note_survived(probe.features)
        elif probe.features and not is_explained:
            goals = goals_of(probe.features) - known.covered
            # A failure that did not come again gets one more chance to show which goal it needs.
            known.lost |= goals & known.doubted
            known.doubted |= goals

    def _known_at(self, probe: events.Probe) -> Known:
        return self.known[probe.variant, parts_in(probe.traffic or {})[0].get("api") != "embeddings"]


def parts_in(traffic: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the settings of each request of a hunt's probe."""
    return traffic["workload"].get("mix") or [traffic["request"] | traffic["workload"]]


def _requests_in(traffic: dict[str, Any]) -> int:
    return sum(max(part.get("requests", 1), part.get("concurrency", 1)) for part in parts_in(traffic))
