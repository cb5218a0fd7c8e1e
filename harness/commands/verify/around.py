"""Tries a fix around the old edge, for `verify`, for a night and for a ladder over builds alike.

A pass costs no boot. So the server that has just served the failing request also gets other prompts, the ladder, values
past the edge and the longest that fits, and its drafting and its replies are looked at.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.commands.verify.probes import FixProbe, ProbeMaker
from harness.commands.verify.tester import FixTester
from harness.records.followups import Effect, Retest, Role
from harness.records.measures import Counts
from harness.rulings import drafting, replies
from harness.scenario.speculative import always_drafts

_MOST_PROMPTS = 59  # passes that miss a failure of 1 request in 20 at most 1 time in 20
_CHEAP_PASSES = 16  # if so many are free, many values are tried past the edge


@dataclass(frozen=True)
class OldEdge:
    """Where a failure was, as far as one server can answer for it."""

    failing: FixProbe
    passing: FixProbe | None = None
    rungs: Sequence[FixProbe] = ()  # the others that are still to be sent, in order
    span: tuple[int, int] | None = None  # the lowest and the highest rung, on a request axis of numbers
    direction: int = 1  # -1 if the smaller values are the ones that fail

    def is_inside(self, probe: FixProbe) -> bool:
        """Return True if a request lies between the rungs, where any failure counts against a fix."""
        return bool(self.span and not probe.extra and self.span[0] <= probe.saved.value <= self.span[1])

    def is_on_failing_side(self, probe: FixProbe) -> bool:
        """Return True unless a request lies on the side of the edge that passed."""
        return self.passing is None or (probe.saved.position - self.passing.saved.position) * self.direction > 0


def try_around(tester: FixTester, edge: OldEdge) -> None:
    """Send all that can show a false fix to the server that has answered the failing request."""
    failing, maker = edge.failing, tester.maker
    is_served, free = failing in tester.served, tester.free_passes(failing)
    past = _past_the_edge(maker, edge, many=free >= _CHEAP_PASSES)
    if maker.point(failing).checks.control:  # it answers for all of them on one boot, and has only one prompt
        tester.retester.run_controls([probe.saved for probe in past], maker.changes)
    elif is_served and free:
        _send_other_prompts(tester, failing, min(free, _MOST_PROMPTS))
    for rung in edge.rungs:
        send_rung(tester, rung, may_be_rejected=edge.is_on_failing_side(rung))
    for probe in filter(edge.is_inside, past):
        tester.send(Role.NEAR, [probe], may_be_rejected=True)
    if tester.evidence.accept_rejection:
        _send_what_fits(tester, failing)
    if tester.served:
        _look_at_what_is_served(tester, edge, failing if is_served else None)
    _send_beyond(tester, edge, past)


def _past_the_edge(maker: ProbeMaker, edge: OldEdge, *, many: bool) -> list[FixProbe]:
    """Return the probes beyond the one that failed, the nearest first, without those that are rungs anyway."""
    rungs = [maker.at(rung) for rung in edge.rungs]
    past = maker.past_the_edge(edge.failing, edge.direction, many=many)
    if maker.point(edge.failing).checks.control:  # a control answers only for values of the axis
        past = [probe for probe in past if not probe.extra]
    return [probe for probe in past if maker.at(probe) not in rungs]


def _send_other_prompts(tester: FixTester, failing: FixProbe, count: int) -> None:
    """Send the failing request with so many other prompts."""
    case = tester.retester.case
    # Where the failure comes with the amount of traffic, more of it lies past the edge.
    role = Role.NEAR if case.accumulates or case.history else Role.OTHER_PROMPTS
    tester.send(role, [tester.new_prompt(failing) for _ in range(count)])


def _look_at_what_is_served(tester: FixTester, edge: OldEdge, at_the_edge: FixProbe | None) -> None:
    """Look at the output at the edge, if that is served, and at the farthest value. Then wait for a late death."""
    farthest = max(reversed(tester.served), key=lambda probe: probe.saved.position * edge.direction)
    _look_at_output(tester, edge, at_the_edge or farthest, farthest)
    if len(tester.served) > 1 or tester.retester.case.accumulates:
        tester.send(Role.AFTER_A_WAIT, [farthest], wait=True)


def send_rung(tester: FixTester, probe: FixProbe, *, may_be_rejected: bool, wait: bool = False) -> None:
    """Send a rung `repeats` times. One that is too long for a lowered limit may be rejected, whatever its side."""
    request, limit = tester.maker.point(probe).request, tester.maker.limit
    is_too_long = 0 < limit < (request.longest or 0) + request.generated
    prompts = [probe, *(tester.new_prompt(probe) for _ in range(tester.retester.scenario.repeats - 1))]
    tester.send(Role.LADDER, prompts, may_be_rejected=may_be_rejected or is_too_long, wait=wait)


def _send_what_fits(tester: FixTester, failing: FixProbe) -> None:
    """Send what must still be served where rejections are accepted: the longest under a new limit, or any request."""
    old, new = tester.evidence.limits
    if 0 < new < old and (longest := tester.maker.longest(failing)):
        tester.send(Role.FITS, [longest, tester.new_prompt(longest)])
    elif not tester.served:
        tester.send(Role.FITS, [tester.maker.plain(failing)])


def _send_beyond(tester: FixTester, edge: OldEdge, past: Sequence[FixProbe]) -> None:
    """Send the probes that lie past the rungs too, up to the first that ends the server. Then wait for a late death."""
    probes = [probe for probe in past if not edge.is_inside(probe)]
    nearest = None
    if len(probes) == len(past):
        # No value inside the rungs has shown that the edge has not just moved by a token, so the nearest one must.
        nearest = next((probe for probe in past if tester.maker.has_other_length(probe, edge.failing)), None)
    for probe in probes:
        role = Role.NEXT if probe is nearest else Role.BEYOND
        is_served = tester.send(role, [probe], may_be_rejected=True, wait=probe is probes[-1])
        if _has_ended_the_server(tester.evidence.rows[-1].after):
            return
        if probe is nearest and is_served:
            _look_at_output(tester, edge, probe, probe)
        if probe is probes[-1] and not is_served and tester.served:
            tester.send(Role.BEYOND, [tester.served[-1]], wait=True)


def _has_ended_the_server(found: Retest | None) -> bool:
    """Return True if a request has killed its server, or has found none to answer it."""
    if found is None:
        return False
    return found.effect == Effect.UNTESTED or bool(found.failure and found.failure.fatal)


def _look_at_output(tester: FixTester, edge: OldEdge, nearest: FixProbe, farthest: FixProbe) -> None:
    """Look at the drafting and the replies, at the edge and at the farthest value that was served."""
    passing = edge.passing if edge.passing in tester.served and edge.passing != nearest else None
    look_at_drafting(tester, nearest)
    _look_at_replies(tester, nearest, passing, is_far=False)
    if tester.maker.at(farthest) != tester.maker.at(nearest):
        look_at_drafting(tester, farthest)
        _look_at_replies(tester, farthest, passing, is_far=True)


def look_at_drafting(tester: FixTester, probe: FixProbe) -> None:
    """See that the server still drafts at a request that it serves, with a longer reply if that is needed."""
    if not (tester.before.speculated and tester.is_open):
        return
    draft, counts = tester.maker.point(probe).server.draft, tester.counts_at(probe)
    if draft and not drafting.can_tell(counts):
        counts = measure_drafting(tester, probe, _with_longer_reply(tester, probe))
    seen = drafting.Drafting(tester.before.counts, counts, always_drafts(draft), not draft, tester.maker.at(probe))
    tester.evidence.drafting.append(seen)


def measure_drafting(tester: FixTester, probe: FixProbe, longer: FixProbe, prompts: int = 1) -> Counts:
    """Return the counters of a request with a `longer` reply, or those of a plain one if that reply does not fit."""

    def send(role: Role, first: FixProbe) -> bool:
        return tester.send(role, [first, *(tester.new_prompt(first) for _ in range(prompts - 1))])

    has_room = tester.maker.length(probe) is not None  # only a prompt of one generated length can give way
    if not send(Role.LONGER_REPLY if has_room else Role.REPLY, longer) and not has_room:
        longer = tester.maker.plain(probe)
        send(Role.LONGER_REPLY, longer)
    return tester.counts_at(longer)


def _with_longer_reply(tester: FixTester, probe: FixProbe) -> FixProbe:
    """Return a probe with a longer reply. Where the fix may reject long requests, its prompt is shorter by as much."""
    return tester.maker.longer_reply(probe, may_grow=not tester.evidence.accept_rejection)


def _look_at_replies(tester: FixTester, probe: FixProbe, passing: FixProbe | None, *, is_far: bool) -> None:
    """Set the replies to a request beside those of the passing side, and beside those from before the change."""
    maker, point = tester.maker, tester.maker.point(probe)
    if not point.request.generated or point.workload.replay or point.workload.script or point.checks.control:
        return
    if passing is None:
        length = maker.length(probe)
        passing = maker.with_prompt(probe, max(length // 2, 1)) if length else maker.plain(probe)
    # A side whose replies were too short to judge is sent with longer ones.
    own, other = (each if tester.flaws_at(each) else _with_longer_reply(tester, each) for each in (probe, passing))

    def compared(beside: Sequence[str]) -> replies.Replies:
        seen = tester.flaws_at(own)[: 1 if point.request.is_literal else replies.PROMPTS]
        return replies.Replies(seen, beside[: replies.PROMPTS], is_far, point.request.is_literal, maker.at(probe))

    # One more prompt at a time, for as long as the replies could still turn out to be garbage.
    while side := replies.side_to_sample(compared(tester.flaws_at(other)), tester.before.flaws[: replies.PROMPTS]):
        sampled = own if side == "seen" else other
        known = len(tester.flaws_at(sampled))
        tester.send(Role.REPLY, [tester.new_prompt(sampled)], may_be_rejected=True)
        if len(tester.flaws_at(sampled)) == known:
            break
    tester.evidence.replies += [compared(tester.flaws_at(other)), compared(tester.before.flaws)]
