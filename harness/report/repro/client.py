"""The Python inside `repro.sh`. It sends the requests of the run, and says how they ended."""

import ast
import inspect
import re
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from harness.base.terms import Kind
from harness.probe import spec
from harness.probe.stall import Prefills
from harness.probe.traffic.prompts import FALLBACK_TOKENS
from harness.records.measures import COUNTERS
from harness.records.result import Case, Finding
from harness.report.repro.sent import Sent
from harness.report.templating import TEMPLATES

_TRAFFIC = ("trouble", "forms", "prompts", "texts", "compose", "reply", "checks", "captured", "script", "play")
_ALL_MODULES = ("base.decoding", *(f"probe.traffic.{name}" for name in _TRAFFIC))


def may_not_repeat(finding: Finding, case: Case) -> bool:
    """Return True if one try may miss the failure, because it was seen to vary or is of a kind that often does."""
    return case.by_chance or finding.variation is not None or not case.failure.steady


def is_short(case: Case, probes: Sequence[Sent]) -> bool:
    """Return True if the short client can repeat these probes: each is one request, and is judged by its text alone."""
    return case.failure.kind not in {Kind.LOW_ACCEPTANCE, Kind.DIFFERS_FROM_CONTROL} and all(
        each.single for each in probes
    )


def times_to_send(finding: Finding, case: Case) -> tuple[int, int]:
    """Return how often to send the failing probe, and how often the passing one."""
    # Each side is sent again at the end, since a request can be answered and kill the engine some requests later.
    more = 0 if case.accumulates else case.lag.requests
    return (case.trials if may_not_repeat(finding, case) else 1) + more, 1 + more


def longest_silence(finding: Finding, probes: Sequence[Sent], stall: float) -> int:
    """Return the seconds without an answer after which these probes have hung: `stall`, and time for a prefill."""
    limit = finding.resolved.get("max_model_len")
    counted = any(row.measures.ttft_seconds for row in finding.tested)
    loads = (spec.prefill_load(each.point, limit) for each in probes)
    return int(stall + max(Prefills().allowance_for(load, counted=counted) for load in loads))


def client_source(
    finding: Finding, case: Case, failing: Sequence[Sent], passing: Sent | None, stall: float, read: Sequence[str]
) -> str:
    """Return the client's code: a short client for single requests, and otherwise all of `harness.probe.traffic`.

    `failing` has the probes that must come first, and then the one that fails. `stall` is the silence that is a hang.
    `read` are the variables that stand for hidden values in the probes' paths and scripts.
    """
    failing_times, passing_times = times_to_send(finding, case)
    sides = {"failing": (failing, failing_times)}
    if passing:
        sides["passing"] = ([passing], passing_times)
    everything = [each for probes, _ in sides.values() for each in probes]
    short = is_short(case, everything)
    builders = list(dict.fromkeys((tuple(one.given), one.code) for each in everything if (one := each.single)))

    def as_data(sent: Sent) -> dict[str, Any]:
        if not (short and (one := sent.single)):
            return sent.probe
        how = {"builder": builders.index((tuple(one.given), one.code)), "given": one.given, "key": one.key}
        more = {name: it for name, it in (("after", one.hang_up_after), ("secret", one.secret)) if it is not None}
        return {"route": one.route, "body": one.body, "length": one.length, **more} | (how if one.code else {})

    return TEMPLATES.get_template("client.py.j2" if short else "traffic.py.j2").render(
        builders=builders,
        kind=case.failure.kind,
        hangs_up=any(each.single and each.single.hang_up_after is not None for each in everything),
        code="" if short else _inline_modules(*_ALL_MODULES),
        read=list(read),
        counters=COUNTERS,
        tokens=list(case.tokens or FALLBACK_TOKENS),
        sides={name: repr((list(map(as_data, probes)), times)) for name, (probes, times) in sides.items()},
        silence=longest_silence(finding, everything, stall),
    )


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
