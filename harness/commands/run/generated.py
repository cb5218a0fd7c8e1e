"""Tries a replay's failing requests with generated text. If they fail alike, a report can post them."""

import json
import tempfile
from pathlib import Path

from harness.base.errors import UntestableError
from harness.commands.shared.retest import Retester
from harness.logs.bug import Bug
from harness.probe.lookalike import Lookalikes
from harness.records.events import Probe
from harness.records.followups import Effect, Generated
from harness.records.problem import Purpose
from harness.runner.runner import Runner
from harness.standalone.replayer.replay import Data
from harness.traffic.captured_file import read_captured

_LABEL = "generated text"


def try_generated(runner: Runner, retester: Retester) -> Generated:
    """Send a case's replayed requests to a new server with generated text in place of the real, and return the result.

    The real text may be private. If the copies fail in the same way, a report can post them.
    """
    case = retester.case
    point = retester.point(case.failing, {})
    where = {name: getattr(case.failing, name) for name in ("position", "value", "seed")}
    probe = Probe(variant=case.variant, purpose=Purpose.REPEAT, followup=_LABEL, **where)
    if not (tokenizer := runner.tokenizer(point.server, probe)):
        return Generated(effect=Effect.UNTESTED, detail="the server did not come up")
    captured, lookalikes = read_captured(point.workload.replay or ""), Lookalikes(tokenizer)
    try:
        requests = {line: lookalikes.of(captured[line]) for line in point.workload.only or captured}
    except UntestableError as error:
        return Generated(effect=Effect.UNTESTED, detail=str(error))
    with tempfile.TemporaryDirectory(prefix="crashladder-") as folder:
        file = Path(folder, "generated.jsonl")
        file.write_text(_on_their_lines(requests), encoding="utf-8")
        retest = retester.retest(_LABEL, {"replay": str(file)}, should_fail=True)
    # The error's message may quote the text, so the same exception from the same line counts as the same failure.
    if retest.failure and Bug(case.failure).is_raised_like(retest.failure):
        retest = retest.model_copy(update={"effect": Effect.SAME_FAILURE})
    return Generated(**dict(retest), requests=list(requests.values()))


def _on_their_lines(requests: dict[int, Data]) -> str:
    """Return a replay that has each request on the line of its original, since a case names them by their lines."""
    records = {line: json.dumps({"url": each["route"], "body": each["body"]}) for line, each in requests.items()}
    return "\n".join(records.get(line, "") for line in range(1, max(records) + 1))
