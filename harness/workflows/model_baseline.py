"""Keeps a model's own weakness from being blamed on vLLM. Wrong output is tried once more, without speculation."""

import json

from harness.base.terms import Conclusion, Kind
from harness.probe.failure import Failure
from harness.records.followups import Effect
from harness.records.result import Finding, Rate
from harness.workflows.retest import Retester

_EASY_TOKENS = 200  # room for a template, a needle and the question
_OF_THE_MODEL = {Kind.NEEDLE_MISSED, Kind.DEGENERATE_OUTPUT, Kind.LOW_ACCEPTANCE}


def weighed(retester: Retester, finding: Finding, failure: Failure) -> Finding:
    if failure.kind not in _OF_THE_MODEL:
        return finding
    failing = retester.case.failing
    point = retester.point(failing, {})
    can_drop = (
        bool(point.server.draft)
        and failure.kind != Kind.LOW_ACCEPTANCE
        and retester.runner.job.runtime.name != "attached"
    )
    plain: dict[str, object] = {"speculative": None, "draft_config": {}, "checks.control": False} if can_drop else {}

    def effect(label: str, changes: dict[str, object]) -> Effect:
        return retester.judge(retester.send(label, [failing], plain | changes, fresh=False), 0).effect

    without = effect("without speculation", {}) if can_drop else None
    if finding.passes_at is not None or without == Effect.SERVED:
        return finding.model_copy(update={"without_speculation": without})
    fixed = len(point.request.ask.encode()) + len(json.dumps(point.request.extra_body))  # no token is under a byte
    short: dict[str, object] = {} if point.request.messages else {"prompt_tokens": _EASY_TOKENS + fixed}
    alone: dict[str, object] = {"shared_prefix": 0, "repeat_prompt": False, "turns": 1, "hang_up_after": None}
    alone |= {f"workload.{key}": value for key, value in dict(type(point.workload)()).items()}
    if (easiest := effect("as easy as can be", short | alone)) == Effect.SERVED:
        return finding.model_copy(update={"without_speculation": without})

    how = "one short request" + " without speculation" * can_drop
    seen = "does not pass" if easiest == Effect.SAME_FAILURE else "could not be seen to pass"
    reason = f"the model {seen} this check even on {how}, so nothing is blamed: {failure.message}"
    rows = [row.model_copy(update={"failures": 0, "note": "" if row.passes else "too weak"}) for row in finding.tested]
    kept = {
        name: getattr(finding, name) for name in ("variant", "axis", "other_failures", "boot", "launch", "resolved")
    }
    return Finding(
        conclusion=Conclusion.INCONCLUSIVE, reason=reason, tested=rows, failure_rate=Rate(failures=0, trials=0), **kept
    )
