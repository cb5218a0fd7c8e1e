"""The Python inside `repro.sh`. It builds its requests with the harness's own code, so that they are the same."""

import ast
import inspect
import re
from importlib import import_module
from typing import Any

from harness.base.privacy import Mask
from harness.probe import spec
from harness.probe.measures import COUNTERS
from harness.probe.stall import Prefills
from harness.probe.traffic.prompts import FALLBACK_TOKENS
from harness.records.result import Case, Finding, SavedProbe
from harness.report.templating import filled
from harness.scenario import axes
from harness.scenario.schema import Point, Scenario

_TRAFFIC = ("trouble", "prompts", "texts", "compose", "reply", "checks", "captured", "script", "play")


def client_source(scenario: Scenario, finding: Finding, case: Case, mask: Mask) -> str:
    """A short one for a single request, and otherwise all of `harness.probe.traffic`."""

    def point(saved: SavedProbe) -> Point:
        return axes.point_at(scenario, finding.variant | saved.settings(finding.axis))

    points = [point(saved) for saved in (*case.history, case.failing, case.passing) if saved]
    plain = all(map(spec.is_plain, points))

    def probe(saved: SavedProbe) -> dict[str, Any]:
        whole = spec.probe_of(point(saved), saved.seed, saved.reference)
        if plain:
            return {"seed": saved.seed} | {key: whole["part"]["shape"][key] for key in ("length", "messages", "body")}
        if finding.shrunk and saved.only and not finding.shrunk.masked:
            whole["part"]["captured"] = dict(zip(finding.shrunk.lines, finding.shrunk.requests, strict=True))
        return whole | {"part": _portable(whole["part"], mask), "tolerated": case.tolerated}

    # Each side is sent once more at the end, since a request can be answered and leave the engine dead.
    tries, more = case.trials if case.by_chance and not case.needs_fresh else 1, int(not case.accumulates)
    sides = {"failing": ([probe(saved) for saved in case.history], probe(case.failing), tries + more)}
    if case.passing:
        sides["passing"] = ([], probe(case.passing), 1 + more)
    limit = finding.resolved.get("max_model_len")
    counted = any(row.measures.ttft_seconds for row in finding.tested)
    prefill = max(Prefills().allowance_for(spec.prefill_load(each, limit), counted=counted) for each in points)
    return filled(
        "client.py.j2" if plain else "traffic.py.j2",
        code=_flattened("prompts") if plain else _flattened(*_TRAFFIC),
        counters=COUNTERS,
        tokens=list(case.tokens or FALLBACK_TOKENS),
        sides={name: repr(side) for name, side in sides.items()},
        silence=int(scenario.timeouts.stall + prefill),
    )


def _portable(part: dict[str, Any], mask: Mask) -> dict[str, Any]:
    """With `~` for the home folder in the paths that it reads, and only there."""

    def moved(path: Any) -> Any:
        return mask.homes(path, only_own=True) if isinstance(path, str) and path.startswith("/") else path

    if "shape" not in part:
        return {
            key: [_portable(each, mask) for each in value] if key != "idle" else value for key, value in part.items()
        }
    script = part["script"] and list(map(moved, part["script"]))
    shape = part["shape"] | {"text": moved(part["shape"]["text"])}
    return part | {
        "replay": None if part["captured"] else moved(part["replay"]),
        "script": script,
        "path": [],
        "shape": shape,
    }


def _flattened(*modules: str) -> str:
    """Their code as one script, without what only readers and type checkers need."""
    body = []
    for name in modules:
        body += _Plain().visit(ast.parse(inspect.getsource(import_module(f"harness.probe.traffic.{name}")))).body
    imports = sorted({ast.unparse(node) for node in body if isinstance(node, ast.Import | ast.ImportFrom)})
    rest = [node for node in body if not isinstance(node, ast.Import | ast.ImportFrom)]
    return "\n".join([*imports, ast.unparse(ast.fix_missing_locations(ast.Module(rest, [])))])


class _Plain(ast.NodeTransformer):
    def visit_ImportFrom(self, node: ast.ImportFrom) -> Any:
        return None if re.match(r"harness|typing|collections\.abc", node.module or "") else node

    def visit_Expr(self, node: ast.Expr) -> Any:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        return None if "Protocol" in map(ast.unparse, node.bases) else self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> Any:
        return None if ast.unparse(node.targets[0]) in {"Data", "SAMPLE_TEXT", "FALLBACK_TOKENS"} else node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return node.value and ast.Assign([node.target], node.value)

    def visit_arg(self, node: ast.arg) -> Any:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: Any) -> Any:
        node.returns = None
        return self.generic_visit(node)

    visit_AsyncFunctionDef = visit_FunctionDef
