"""Tries a fix around the old edge, for `verify`, for a night and for a ladder over builds alike.

A pass costs no boot. So the server that has just served the failing request also gets other prompts, the ladder, values
past the edge and the longest that fits, and its drafting and its replies are looked at.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.commands.verify.shots import Shot
from harness.commands.verify.trial import FixTrial
from harness.records.followups import Effect, Role
from harness.records.measures import Counts
from harness.rulings import drafting, replies
from harness.scenario.speculative import always_drafts

_MOST_PROMPTS = 59  # passes that miss a failure of 1 request in 20 at most 1 time in 20
_CHEAP_PASSES = 16  # if so many are free, many values are tried past the edge


@dataclass(frozen=True)
class Edge:
    """Where a failure was, as far as one server can answer for it."""

    failing: Shot
    passing: Shot | None = None
    rungs: Sequence[Shot] = ()  # the others that are still to be sent, in order
    span: tuple[int, int] | None = None  # the lowest and the highest rung, on a request axis of numbers
    direction: int = 1  # -1 if the smaller values are the ones that fail

    def is_inside(self, shot: Shot) -> bool:
        """Return True if a request lies between the rungs, where any failure counts against a fix."""
        return bool(self.span and not shot.extra and self.span[0] <= shot.saved.value <= self.span[1])

    def is_on_failing_side(self, shot: Shot) -> bool:
        """Return True unless a request lies on the side of the edge that passed."""
        return self.passing is None or (shot.saved.position - self.passing.saved.position) * self.direction > 0


def try_around(trial: FixTrial, edge: Edge) -> None:
    """Send all that can show a false fix to the server that has answered the failing request."""
    failing, shots = edge.failing, trial.shots
    is_served, free = failing in trial.served, trial.free_passes(failing)
    past = shots.past_the_edge(failing, edge.direction, many=free >= _CHEAP_PASSES)
    past = [shot for shot in past if all(shots.at(shot) != shots.at(rung) for rung in edge.rungs)]
    if shots.point(failing).checks.control:  # it answers for all of them on one boot, and has only one prompt
        past = [shot for shot in past if not shot.extra]
        trial.retester.run_controls([shot.saved for shot in past], shots.changes)
    elif is_served and free:
        case = trial.retester.case
        role = Role.NEAR if case.accumulates or case.history else Role.OTHER_PROMPTS  # more of it lies past the edge
        trial.send(role, [trial.new_prompt(failing) for _ in range(min(free, _MOST_PROMPTS))])
    for shot in edge.rungs:
        send_rung(trial, shot, may_be_rejected=edge.is_on_failing_side(shot))
    for shot in filter(edge.is_inside, past):
        trial.send(Role.NEAR, [shot], may_be_rejected=True)
    if trial.evidence.accept_rejection:
        _send_what_fits(trial, failing)
    if trial.served:
        farthest = max(reversed(trial.served), key=lambda shot: shot.saved.position * edge.direction)
        _look_at_output(trial, edge, failing if is_served else farthest, farthest)
        if len(trial.served) > 1 or trial.retester.case.accumulates:
            trial.send(Role.AFTER_A_WAIT, [farthest], wait=True)
    beyond = [shot for shot in past if not edge.is_inside(shot)]
    longer = next((shot for shot in past if shots.has_other_length(shot, failing)), None)
    _send_beyond(trial, edge, beyond, None if any(map(edge.is_inside, past)) else longer)


def send_rung(trial: FixTrial, shot: Shot, *, may_be_rejected: bool, wait: bool = False) -> None:
    """Send a rung `repeats` times. One that is too long for a lowered limit may be rejected, whatever its side."""
    request, limit = trial.shots.point(shot).request, trial.shots.limit
    is_too_long = 0 < limit < (request.longest or 0) + request.generated
    prompts = [shot, *(trial.new_prompt(shot) for _ in range(trial.retester.scenario.repeats - 1))]
    trial.send(Role.LADDER, prompts, may_be_rejected=may_be_rejected or is_too_long, wait=wait)


def _send_what_fits(trial: FixTrial, failing: Shot) -> None:
    """Send what must still be served where rejections are accepted: the longest under a new limit, or any request."""
    old, new = trial.evidence.limits
    if 0 < new < old and (longest := trial.shots.longest(failing)):
        trial.send(Role.FITS, [longest, trial.new_prompt(longest)])
    elif not trial.served:
        trial.send(Role.FITS, [trial.shots.plain(failing)])


def _send_beyond(trial: FixTrial, edge: Edge, shots: Sequence[Shot], nearest: Shot | None) -> None:
    """Send requests past the rungs, up to the first that ends the server, and then wait for a late death.

    `nearest` is the one of them that must show that the edge has not just moved by a token and gone silent.
    """
    for shot in shots:
        role = Role.NEXT if shot is nearest else Role.BEYOND
        is_served = trial.send(role, [shot], may_be_rejected=True, wait=shot is shots[-1])
        after = trial.evidence.rows[-1].after
        if after and (after.effect == Effect.UNTESTED or (after.failure and after.failure.fatal)):
            return
        if shot is nearest and is_served:
            _look_at_output(trial, edge, shot, shot)
        if shot is shots[-1] and not is_served and trial.served:
            trial.send(Role.BEYOND, [trial.served[-1]], wait=True)


def _look_at_output(trial: FixTrial, edge: Edge, nearest: Shot, farthest: Shot) -> None:
    """Look at the drafting and the replies, at the edge and at the farthest value that was served."""
    passing = edge.passing if edge.passing in trial.served and edge.passing != nearest else None
    look_at_drafting(trial, nearest)
    _look_at_replies(trial, nearest, passing, is_far=False)
    if trial.shots.at(farthest) != trial.shots.at(nearest):
        look_at_drafting(trial, farthest)
        _look_at_replies(trial, farthest, passing, is_far=True)


def look_at_drafting(trial: FixTrial, shot: Shot) -> None:
    """See that the server still drafts at a request that it serves, with a longer reply if that is needed."""
    if not (trial.before.speculated and trial.is_open):
        return
    draft, counts = trial.shots.point(shot).server.draft, trial.counts_at(shot)
    if draft and not drafting.can_tell(counts):
        counts = measure_drafting(trial, shot, _with_longer_reply(trial, shot))
    seen = drafting.Drafting(trial.before.counts, counts, always_drafts(draft), not draft, trial.shots.at(shot))
    trial.evidence.drafting.append(seen)


def measure_drafting(trial: FixTrial, shot: Shot, longer: Shot, prompts: int = 1) -> Counts:
    """Return the counters of a request with a `longer` reply, or those of a plain one if that reply does not fit."""

    def send(role: Role, first: Shot) -> bool:
        return trial.send(role, [first, *(trial.new_prompt(first) for _ in range(prompts - 1))])

    has_room = trial.shots.length(shot) is not None  # only a prompt of one generated length can give way
    if not send(Role.LONGER_REPLY if has_room else Role.REPLY, longer) and not has_room:
        send(Role.LONGER_REPLY, longer := trial.shots.plain(shot))
    return trial.counts_at(longer)


def _with_longer_reply(trial: FixTrial, shot: Shot) -> Shot:
    return trial.shots.longer_reply(shot, may_grow=not trial.evidence.accept_rejection)


def _look_at_replies(trial: FixTrial, shot: Shot, passing: Shot | None, *, is_far: bool) -> None:
    """Set the replies to a request beside those of the passing side, and beside those from before the change."""
    shots, point = trial.shots, trial.shots.point(shot)
    if not point.request.generated or point.workload.replay or point.workload.script or point.checks.control:
        return
    length = shots.length(shot)
    passing = passing or (shots.with_prompt(shot, max(length // 2, 1)) if length else shots.plain(shot))
    own, other = (each if trial.flaws_at(each) else _with_longer_reply(trial, each) for each in (shot, passing))

    def compared(beside: Sequence[str]) -> replies.Replies:
        seen = trial.flaws_at(own)[: 1 if point.request.is_literal else replies.PROMPTS]
        return replies.Replies(seen, beside[: replies.PROMPTS], is_far, point.request.is_literal, shots.at(shot))

    # One more prompt at a time, for as long as the replies could still turn out to be garbage.
    while side := replies.side_to_sample(compared(trial.flaws_at(other)), trial.before.flaws[: replies.PROMPTS]):
        sampled = own if side == "seen" else other
        known = len(trial.flaws_at(sampled))
        trial.send(Role.REPLY, [trial.new_prompt(sampled)], may_be_rejected=True)
        if len(trial.flaws_at(sampled)) == known:
            break
    trial.evidence.replies += [compared(trial.flaws_at(other)), compared(trial.before.flaws)]
