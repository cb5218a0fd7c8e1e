"""Keeps a model's own weakness from being blamed on vLLM, by trying a failed output check in easier conditions."""

import json

from harness.base.terms import Conclusion
from harness.commands.shared.retest import Changes, Retester
from harness.records.followups import Effect
from harness.records.result import SearchResult
from harness.runner.options import Job
from harness.scenario.schema import Point
from harness.scenario.workload import Workload
from harness.traffic.checks import check_that_finds

_EASY_TOKENS = 200  # room for a template, a needle and the question


def against_model_baseline(job: Job, retester: Retester, finding: SearchResult) -> tuple[SearchResult, Effect | None]:
    """Return a search's result, and what its failing probe does without speculation if that was tried.

    If the model never passes the check, the result is one that blames nothing.
    """
    failure, failing = finding.failure, retester.case.failing
    check = failure and check_that_finds(failure.kind)
    if not (failure and check and check.a_weak_model_fails):
        return finding, None
    point = retester.point(failing, {})
    can_drop_draft = bool(point.server.draft) and not check.needs_draft and job.runtime.starts_server
    plain: Changes = {"speculative": None, "draft_config": {}, "checks.control": False} if can_drop_draft else {}

    def effect(label: str, changes: Changes) -> Effect:
        return retester.judge(retester.send(label, [failing], {**plain, **changes}, fresh=False), 0).effect

    without = effect("without speculation", {}) if can_drop_draft else None
    if finding.passes_at is not None or without == Effect.SERVED:
        return finding, without
    easiest = effect("one short request", _one_short_request(point))
    if easiest == Effect.SERVED:
        return finding, without
    how = "one short request without speculation" if can_drop_draft else "one short request"
    seen = "does not pass" if easiest == Effect.SAME_FAILURE else "could not be seen to pass"
    reason = f"the model {seen} this check even on {how}, so nothing is blamed: {failure.message}"
    return _blaming_nothing(finding, reason), None


def _blaming_nothing(result: SearchResult, reason: str) -> SearchResult:
    """Return an inconclusive result, in which each value that only failed is marked as too hard for the model."""
    rows = [row.model_copy(update={"failures": 0, "note": "" if row.passes else "too weak"}) for row in result.tested]
    kept = result.model_dump(include={"variant", "axis", "other_failures", "boot", "launch", "resolved"})
    return SearchResult(conclusion=Conclusion.INCONCLUSIVE, reason=reason, tested=rows, **kept)


def _one_short_request(point: Point) -> Changes:
    """Return the changes that make a point one request with the shortest prompt that holds its check."""
    fixed = len(point.request.ask.encode()) + len(json.dumps(point.request.extra_body))  # no token is under a byte
    short = {} if point.request.is_literal else {"prompt_tokens": _EASY_TOKENS + fixed}
    alone = {"shared_prefix": 0, "repeat_prompt": False, "turns": 1, "hang_up_after": None}
    return {**short, **alone, **{f"workload.{key}": value for key, value in Workload()}}
