"""What a hunt's probes and failures add up to. It keeps no probe but the last few, so its memory stays flat."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from itertools import filterfalse
from typing import Any

from harness.commands.hunt import triggers
from harness.commands.hunt.generator import Known
from harness.commands.hunt.scout import Scout
from harness.commands.hunt.space import PLAIN, goals_of
from harness.journal.state import EndedProbe
from harness.records import compared, events
from harness.records.compared import Compared
from harness.records.hunt import Fate, Find, Trigger
from harness.records.looked import Looked, in_all
from harness.records.outcome import Outcome, Status
from harness.records.problem import Purpose

_Pass = tuple[events.Probe, Outcome]
_REMEMBERED = 40  # probes before a failure, which it may need


class HuntState:
    """Follows the state of the hunt's run, which tells it of each probe and triage, both saved and new."""

    def __init__(self, variants: list[dict[str, Any]]) -> None:
        self.variants = variants
        self.probes, self.requests, self.seconds = 0, 0, 0.0  # the totals so far
        self.last_variant = 0  # that was hunted on
        # By variant, and by whether the requests generate text: a pooling server rejects all of those that do.
        self.known: dict[tuple[int, bool], Known] = defaultdict(Known)
        self.scouts: dict[tuple[int, bool], Scout] = {}  # the same, of the servers that recover
        self.looked: dict[int, Looked | None] = {}  # by variant: what the sanitizer has checked
        self.compared: dict[int, Compared | None] = {}  # by variant: how much of the output has been
        # By variant, by shape of traffic and by the bits of its size: the largest probe that has passed.
        self.passes: dict[int, dict[tuple[bool, bool], dict[int, _Pass]]] = defaultdict(lambda: defaultdict(dict))
        self.finds: dict[int, Find] = {}
        self.lead_ups: dict[int, list[events.Probe]] = {}  # by find: its boot's last probes, ending with its own
        self.exceptions: Counter[int] = Counter()  # by variant: the stock servers that one in the step has killed
        self._waiting: set[int] = set()  # the finds that need a triage
        self._recent: deque[events.Probe] = deque(maxlen=_REMEMBERED)  # the last probes of the present boot
        self._boot: int | None = None  # the number of that boot

    @property
    def waiting(self) -> Find | None:
        """The first failure that needs a triage."""
        return self.finds[min(self._waiting)] if self._waiting else None

    def waits(self, find: Find) -> bool:
        return find.number in self._waiting

    @property
    def reduced(self) -> list[Find]:
        """The failures that wait for a run of their own."""
        return [find for find in self.finds.values() if find.fate == Fate.REDUCED or find.run_is_due]

    def scout(self, key: tuple[int, bool]) -> Scout:
        """Return the scout for a key of `known`, which begins now if there is none."""
        if key not in self.scouts:
            self.scouts[key] = Scout(self.known[key])
        return self.scouts[key]

    def probe_ended(self, ended: EndedProbe) -> None:
        """Count a probe of the hunt, and note what it showed.

        A failure becomes a new find, which is kept with the probes that led up to it on that boot. A pass covers the
        probe's goals, and a rejection counts against them. Probes that the hunt did not make up, such as those of a
        reduction, have no `traffic` and are ignored. So is a changed server that does not come up.
        """
        probe, outcome, boot = ended.probe, ended.outcome, ended.boot
        was_sent = ended.number is not None  # or else its server did not come up
        if not probe.traffic or (probe.recovers and not was_sent):
            return
        known = self._known_at(probe)
        if boot != self._boot:
            self._recent.clear()
        self._boot, self.probes, self.last_variant = boot, self.probes + 1, probe.variant
        if was_sent:
            self._recent.append(probe)
            self.requests, self.seconds = self.requests + _requests_in(probe.traffic), self.seconds + outcome.seconds
        if was_sent and not probe.recovers:
            self._note_stock(ended, known)
        if outcome.failure:
            number = len(self.finds) + 1
            self.finds[number] = Find(
                number=number,
                variant=self.variants[probe.variant],
                boot=boot,
                first=was_sent and ended.fresh,
                is_hint=probe.recovers,
                requests=self.requests,
                probing_seconds=round(self.seconds, 1),
                traffic=probe.traffic,
                failure=outcome.failure,
            )
            self.lead_ups[number] = list(self._recent) or [probe]
            self._waiting.add(number)
        elif outcome.status == Status.PASS:
            known.note_served(probe.features)
        elif was_sent and (outcome.status == Status.REJECTED or outcome.lasting):
            self._note_rejected(probe, outcome, known)

    def _note_rejected(self, probe: events.Probe, outcome: Outcome, known: Known) -> None:
        # A witness is a plain request. If one was served before, the server has changed, and no option is at fault.
        if probe.purpose == Purpose.WITNESS and PLAIN in known.covered:
            known.stopped_serving = outcome.detail
        if outcome.recovered:
            self.scout(_key_of(probe)).note_excused(probe.features, outcome.detail)
        else:
            known.note_rejected(probe.features, outcome.detail, is_refusal=outcome.refusal is not None)
        self._recent.pop()  # a rejected probe is left out of the lead-up to a later failure

    def _note_stock(self, ended: EndedProbe, known: Known) -> None:
        """Note what only a stock server can show: first requests, what was checked, and the deaths that cost a boot."""
        probe, outcome = ended.probe, ended.outcome
        if scout := self.scouts.get(_key_of(probe)):
            scout.is_done = True
        known.opened.update(*probe.features if ended.fresh else ())
        self.looked[probe.variant] = in_all([self.looked.get(probe.variant), outcome.looked])
        self.exceptions[probe.variant] += outcome.recoverable
        if outcome.status == Status.PASS:
            self._note_pass(probe, outcome)

    def _note_pass(self, probe: events.Probe, outcome: Outcome) -> None:
        """Count what a passing probe compared. If it is plain enough to be sampled, keep it for that."""
        self.compared[probe.variant] = compared.in_all([self.compared.get(probe.variant), outcome.compared])
        part, *others = parts_in(probe.traffic or {})
        if others or "hang_up_after" in part or any(len(names) > 1 for names in probe.features):
            return
        shape = part.get("concurrency", 1) > 1, bool(part.get("shared_prefix") or part.get("repeat_prompt"))
        of_its_shape = self.passes[probe.variant][shape]
        bits = _size(probe).bit_length()
        rivals = filter(None, [of_its_shape.get(bits), (probe, outcome)])
        of_its_shape[bits] = max(
            rivals, key=lambda each: (-len(_only_part(each[0]).get("extra_body", ())), _size(each[0]))
        )

    def find_triaged(self, find: Find) -> None:
        """Store a find's fate, and use it to steer the rest of the hunt.

        Its trigger, which is the traffic that sets it off, is kept out from now on, unless the server survives the
        error. If no trigger explains the failing probe, each of the probe's goals is tried alone, and is given up if it
        is in such a probe again.
        """
        number, before = find.number, self.finds[find.number]
        was_steered_by = not self.waits(find) and not (before.fate == Fate.REDUCED and find.trigger is None)
        self.finds[number] = find
        self._waiting = self._waiting | {number} if find.fate == Fate.REOPENED else self._waiting - {number}
        probe = self.lead_ups[number][-1]
        known, key = self._known_at(probe), _key_of(probe)
        here = [each for each in self.finds.values() if each.trigger and _key_of(self.lead_ups[each.number][-1]) == key]
        _steer(self.known[key], [each for each in here if not each.is_hinted_repeat])
        if key in self.scouts:
            _steer(self.scouts[key].known, here)
        if find.fate == Fate.REPEAT:  # there may be thousands
            self.lead_ups[number] = [probe]
        if was_steered_by or find.fate == Fate.REOPENED:
            return
        is_explained = find.trigger and triggers.matches(find.trigger, parts_in(find.traffic))
        if is_explained and is_harmless(find):
            known.note_survived(probe.features)
        elif probe.features and not is_explained:
            goals = goals_of(probe.features) - known.covered
            # A failure that did not come again gets one more chance to show which goal it needs.
            known.lost |= goals & known.doubted
            known.doubted |= goals

    def _known_at(self, probe: events.Probe) -> Known:
        """Return what is known of the kind of server that a probe goes to."""
        return self.scout(_key_of(probe)).known if probe.recovers else self.known[_key_of(probe)]


def _key_of(probe: events.Probe) -> tuple[int, bool]:
    """Return a probe's variant, and whether it asks for text and not for embeddings."""
    return probe.variant, parts_in(probe.traffic or {})[0].get("api") != "embeddings"


def _steer(known: Known, finds: list[Find]) -> None:
    """Give `known` the triggers of these finds, in place of those that it had."""
    known.harmless = _triggers_of(filter(is_harmless, finds))
    known.triggers = _triggers_of(filterfalse(is_harmless, finds))


def is_harmless(find: Find) -> bool:
    """Return True if a find's traffic may be sent again. A trigger that matches every request never counts as that."""
    return bool(find.trigger and not find.failure.fatal and (any(find.trigger.options) or find.trigger.sizes))


def _triggers_of(finds: Iterable[Find]) -> list[Trigger]:
    return list({repr(find.trigger): find.trigger for find in finds if find.trigger}.values())


def parts_in(traffic: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the settings of each request of a hunt's probe."""
    return traffic["workload"].get("mix") or [traffic["request"] | traffic["workload"]]


def _only_part(probe: events.Probe) -> dict[str, Any]:
    return parts_in(probe.traffic or {})[0]


def _size(probe: events.Probe) -> int:
    """Return how many prompt tokens a probe of one part has in flight."""
    part = _only_part(probe)
    return int(part.get("concurrency", 1) * part.get("prompt_tokens", 1))


def _requests_in(traffic: dict[str, Any]) -> int:
    return sum(max(part.get("requests", 1), part.get("concurrency", 1)) for part in parts_in(traffic))
