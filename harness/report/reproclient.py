"""The Python inside `repro.sh`. It builds its prompts with the harness's own code, so that they are the same."""

import ast
import inspect
from types import ModuleType
from typing import Any

from harness.probe import bodies, prompts
from harness.probe.stall import Prefills
from harness.report.templating import filled
from harness.result import Case, Finding, Shot
from harness.scenario import axes
from harness.scenario.schema import Point, Scenario


def client_source(scenario: Scenario, finding: Finding, case: Case) -> str:
    def probe(shot: Shot) -> dict[str, Any]:
        return _probe(axes.point_at(scenario, finding.variant | shot.settings(finding.axis)), shot.seed)

    tries = case.trials if case.by_chance and not case.needs_fresh else 1
    # Each side is sent once more at the end, since a request can be answered and leave the engine dead.
    sides = {"failing": ([probe(shot) for shot in case.history], probe(case.failing), tries + 1)}
    if case.passing:
        sides["passing"] = ([], probe(case.passing), 2)
    longest = max(each["length"] or 0 for history, last, _ in sides.values() for each in (*history, last))
    return filled(
        "client.py.j2",
        prompt_code=_source(prompts, "_HEAD", "_BODY_PERIOD", "prompt"),
        tokens=list(case.tokens or prompts.FALLBACK_TOKENS),
        sides={name: repr(side) for name, side in sides.items()},
        silence=int(scenario.timeouts.stall + Prefills().allowance(longest)),
    )


def _probe(point: Point, seed: int) -> dict[str, Any]:
    route, body = bodies.without_prompt(point.request)
    workload = point.workload
    counts = {"requests": workload.total, "concurrency": workload.concurrency}
    return {"route": route, "length": point.request.length, "seed": seed, **counts, "body": body}


def _source(module: ModuleType, *names: str) -> str:
    """Some of a module's definitions, without their docstrings and annotations."""
    kept: list[ast.stmt] = []
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in names:
            kept.append(node)
        elif isinstance(node, ast.FunctionDef) and node.name in names:
            node.body, node.returns = node.body[bool(ast.get_docstring(node)) :], None
            for argument in node.args.args:
                argument.annotation = None
            kept.append(node)
    return ast.unparse(ast.Module(kept, []))
