"""Works out the values in pasted Python code from its syntax tree. Nothing in it is run."""

import ast
import operator
import re
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from harness.scenario.importer.text import blocks

UNKNOWN: Any = ...  # stands for a value that the paste does not give

_LARGEST = 2_000_000  # characters or items, in all the values of one script
_LONGEST_SCRIPT = 200_000
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
# A call of one of these is as good as the mapping of its keywords.
_RECORDS = re.compile(r"dict|\w*(?:Params|Config|Prompt)")


def scripts(text: str, cue: re.Pattern[str]) -> Iterator[tuple[int, str, ast.Module | None]]:
    """Yield the first line, the source and the tree of each block with the cue. A broken one has no tree."""
    for block in blocks(text):
        source, tree = textwrap.dedent("\n".join(block.lines)), None
        if len(source) <= _LONGEST_SCRIPT and cue.search(source):
            with (
                suppress(SyntaxError, ValueError, RecursionError, MemoryError),
                warnings.catch_warnings(action="ignore"),
            ):
                tree = ast.parse(re.sub(r"(?m)^(?:>>>|\.\.\.)(?: |$)", "", source))
            yield block.line, source, tree


class Values:
    """The values of one script's expressions. A name has one only if the script sets it once, and never changes it."""

    def __init__(self, tree: ast.Module) -> None:
        self._room = _LARGEST
        self._assigned: dict[str, list[ast.expr | None]] = defaultdict(list)
        given = {id(target): value for target, value in _assignments(tree)}
        for node in ast.walk(tree):
            match node:
                case ast.Name(name, ast.Store()):
                    self._assigned[name].append(given.get(id(node)))
                case ast.Subscript(ast.Name(name), _, ast.Store()) | ast.Attribute(ast.Name(name), _, ast.Store()):
                    self._assigned[name].append(None)
                case ast.Attribute(ast.Name(name), "append" | "extend" | "insert" | "update" | "pop"):
                    self._assigned[name].append(None)

    def of(self, node: ast.expr | None) -> Any:
        """Return an expression's value as JSON-like data, with UNKNOWN for each part that is not constant."""
        self._room -= 1
        try:
            return self._evaluate(node) if self._room > 0 else UNKNOWN
        except (TypeError, ValueError, ArithmeticError, RecursionError):
            return UNKNOWN

    def keywords(self, call: ast.Call) -> dict[str, Any]:
        """Return a call's keyword arguments, with those of `**name` among them."""
        found: dict[str, Any] = {}
        for keyword in call.keywords:
            value = self.of(keyword.value)
            spread = value if isinstance(value, dict) else {f"**{ast.unparse(keyword.value)[:40]}": UNKNOWN}
            found |= {keyword.arg: value} if keyword.arg else spread
        return found

    def _evaluate(self, node: ast.expr | None) -> Any:
        match node:
            case ast.Constant(str() | int() | float() | None as value):
                return self._counted(value, len(str(value)))
            case ast.Name(name) if len(self._assigned[name]) == 1:
                return self.of(self._assigned[name][0])
            case ast.List(items) | ast.Tuple(items):
                return [self.of(item) for item in items]
            case ast.Dict(keys, items):
                names = [str(self.of(key)) if isinstance(key, ast.Constant) else UNKNOWN for key in keys]
                return UNKNOWN if UNKNOWN in names else dict(zip(names, map(self.of, items), strict=True))
            case ast.UnaryOp(ast.USub(), operand):
                return -self.of(operand)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return self._arithmetic(sign, self.of(left), self.of(right))
            case ast.JoinedStr(parts):
                return "".join(map(self._formatted, parts))
            case ast.Call():
                return self._call(node)
        return UNKNOWN

    def _call(self, call: ast.Call) -> Any:
        name = ast.unparse(call.func).rpartition(".")[2]
        if name == "dumps" and len(call.args) == 1:  # a body, which is wanted as data
            return self.of(call.args[0])
        return self.keywords(call) if _RECORDS.fullmatch(name) and not call.args else UNKNOWN

    def _formatted(self, part: ast.expr) -> str:
        """Return one part of an f-string. Raise TypeError unless it is text or a whole number."""
        is_plain = isinstance(part, ast.FormattedValue) and part.conversion < 0 and not part.format_spec
        value = self.of(part.value if isinstance(part, ast.FormattedValue) and is_plain else part)
        if not isinstance(value, str | int):
            raise TypeError
        return str(value)

    def _arithmetic(self, sign: ast.operator, left: Any, right: Any) -> Any:
        if isinstance(sign, ast.Mult):
            sized, times = (left, right) if isinstance(left, str | list) else (right, left)
            if isinstance(sized, str | list):
                self._counted(
                    sized, (len(sized) if isinstance(sized, str) else len(repr(sized)) // 16 + 1) * max(times, 0)
                )
        result = _OPERATORS[type(sign)](left, right)
        return UNKNOWN if isinstance(result, int | float) and not abs(result) < 2**63 else result

    def _counted(self, value: Any, size: int) -> Any:
        """Return a value after charging its size. Raise ValueError if the script has used up its room."""
        if size > self._room:
            raise ValueError
        self._room -= size
        return value


def _assignments(tree: ast.Module) -> Iterator[tuple[ast.expr, ast.expr | None]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            yield from ((target, node.value) for target in node.targets)
        elif isinstance(node, ast.AnnAssign):
            yield node.target, node.value
