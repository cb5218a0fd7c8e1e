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
from harness.report.templating import TEMPLATES
from harness.scenario import axes
from harness.scenario.schema import Point, Scenario

_TRAFFIC = ("trouble", "forms", "prompts", "texts", "compose", "reply", "checks", "captured", "script", "play")
_ALL_MODULES = ("base.decoding", *(f"probe.traffic.{name}" for name in _TRAFFIC))


def may_not_repeat(finding: Finding, case: Case) -> bool:
    """Return True if one try may miss the failure, because it was seen to vary or is of a kind that often does."""
    return case.by_chance or finding.variation is not None or not case.failure.steady


def client_source(scenario: Scenario, finding: Finding, case: Case, mask: Mask) -> str:
    """Return the client's code: a short client for plain requests, and otherwise all of `harness.probe.traffic`."""

    def point(saved: SavedProbe) -> Point:
        return axes.point_at(scenario, finding.variant | saved.settings(finding.axis)).fitted(saved.max_model_len)

    points = [point(saved) for saved in (*case.history, case.failing, case.passing) if saved]
    plain = all(map(spec.is_plain, points))

    def probe(saved: SavedProbe) -> dict[str, Any]:
        whole = spec.probe_of(point(saved), saved.seed, saved.reference)
        if plain:
            return {"seed": saved.seed} | {key: whole["part"]["shape"][key] for key in ("length", "messages", "body")}
        if finding.shrunk and saved.only and not finding.shrunk.masked:
            whole["part"]["captured"] = dict(zip(finding.shrunk.lines, finding.shrunk.requests, strict=True))
        return whole | {"part": _portable(whole["part"], mask), "tolerated": case.tolerated}

    # Each side is sent again at the end, since a request can be answered and kill the engine some requests later.
    more = 0 if case.accumulates else case.lag.requests
    tries = case.trials if may_not_repeat(finding, case) else 1
    sides = {"failing": ([probe(saved) for saved in case.history], probe(case.failing), tries + more)}
    if case.passing:
        sides["passing"] = ([], probe(case.passing), 1 + more)
    limit = finding.resolved.get("max_model_len")
    counted = any(row.measures.ttft_seconds for row in finding.tested)
    prefill = max(Prefills().allowance_for(spec.prefill_load(each, limit), counted=counted) for each in points)
    return TEMPLATES.get_template("client.py.j2" if plain else "traffic.py.j2").render(
        code=_inline_modules("probe.traffic.prompts") if plain else _inline_modules(*_ALL_MODULES),
        counters=COUNTERS,
        tokens=list(case.tokens or FALLBACK_TOKENS),
        sides={name: repr(side) for name, side in sides.items()},
        silence=int(scenario.timeouts.stall + prefill),
    )


def _portable(part: dict[str, Any], mask: Mask) -> dict[str, Any]:
    """Return a part of a workload with `~` for the home folder in the paths of the files that it reads."""

    def from_home(path: Any) -> Any:
        return mask.homes(path, only_own=True) if isinstance(path, str) and path.startswith("/") else path

    if "shape" not in part:
        return part | {key: [_portable(each, mask) for each in parts] for key, parts in part.items() if key != "idle"}
    return part | {
        "replay": None if part["captured"] else from_home(part["replay"]),
        "script": part["script"] and list(map(from_home, part["script"])),
        "path": [],
        "shape": part["shape"] | {"text": from_home(part["shape"]["text"])},
    }


def _inline_modules(*modules: str) -> str:
    """Return the code of these modules as one script, without docstrings and annotations."""
    body = []
    for name in modules:
        body += _Stripper().visit(ast.parse(inspect.getsource(import_module(f"harness.{name}")))).body
    imports = sorted({ast.unparse(node) for node in body if isinstance(node, ast.Import | ast.ImportFrom)})
    rest = [node for node in body if not isinstance(node, ast.Import | ast.ImportFrom)]
    return "\n".join([*imports, ast.unparse(ast.fix_missing_locations(ast.Module(rest, [])))])


class _Stripper(ast.NodeTransformer):
    """Removes what a standalone script does not need: our own imports, docstrings, types and large constants."""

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
