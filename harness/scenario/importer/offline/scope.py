"""Works out the value of an expression at one point of a script, from the variables that are set by then."""

import ast
import json
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from harness.scenario.importer.launch import UNRESOLVED, Paste, unresolved

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: lambda a, b: a ** operator.index(min(b, 64)),
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
}
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "int": int,
    "float": float,
    "str": str,
    "Path": str,
    "loads": json.loads,
}
_LARGEST_NUMBER = 2**63
MORE = "**"  # the key under which a mapping has the marker for keys that the paste does not give


def is_known(value: Any) -> bool:
    """Return False if a value is text that holds the marker for something that the paste does not give."""
    return not (isinstance(value, str) and UNRESOLVED.search(value))


def name_of(node: ast.expr) -> str:
    """Return the last name in an expression such as `vllm.LLM`, or an empty text if it is no name."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


@dataclass
class Scope:
    """The variables of a script, and the defaults of its command-line options, at one point of it."""

    paste: Paste
    names: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    def value(self, node: ast.expr) -> Any:
        """Return the value of an expression as plain data, with a marker for each part that the paste does not give."""
        found = unresolved(name_of(node))
        with suppress(ArithmeticError, LookupError, TypeError, ValueError):
            data = self._data(node)
            found = found if isinstance(data, int | float) and not abs(data) < _LARGEST_NUMBER else data
        self.paste.spend(len(str(found)) // 10 + 1)
        return found

    def truth(self, node: ast.expr) -> bool | None:
        """Return whether a condition holds, or None if the paste does not decide it."""
        value = self.value(node)
        return bool(value) if is_known(value) else None

    def keywords(self, call: ast.Call) -> dict[str, Any]:
        """Return the keyword arguments of a call, with those from `**` among them."""
        return self._mapping([(each.arg, each.value) for each in call.keywords])

    def _mapping(self, items: list[tuple[str | None, ast.expr]]) -> dict[str, Any]:
        """Return the values by their keys. A key of None stands for `**`."""
        found: dict[str, Any] = {}
        for key, node in items:
            value = self.value(node)
            found |= {key: value} if key is not None else value if isinstance(value, dict) else {MORE: value}
        return found

    def _known(self, node: ast.expr) -> Any:
        """Return the value of an expression. Raise ValueError if the paste does not give it."""
        if not is_known(value := self.value(node)):
            raise ValueError
        return value

    def _data(self, node: ast.expr) -> Any:
        """Return the value of a literal or a name. Pass any other expression on."""
        match node:
            case ast.Constant(str() | int() | float() | None as value):
                return value
            case ast.List(items) | ast.Tuple(items):
                return [self.value(item) for item in items]
            case ast.Dict(keys, values):
                names = [str(self.value(key)) if key else None for key in keys]
                return self._mapping(list(zip(names, values, strict=True)))
            case ast.JoinedStr(parts):
                return "".join(str(self.value(part)) for part in parts)
            case ast.Name(name):
                return self.names[name]
            case ast.Attribute(ast.Name("torch" | "CUDAGraphMode" | "AttentionBackendEnum"), member):
                return member
            case ast.Attribute(ast.Name(owner), name):
                return self.names[f"{owner}.{name}"] if f"{owner}.{name}" in self.names else self.options[name]
            case ast.Call():
                return self._result(node)
        return self._computed(node)

    def _computed(self, node: ast.expr) -> Any:
        """Return the value of an operation. Raise ValueError if it is not supported."""
        match node:
            case ast.FormattedValue(inner, -1, None):
                return self.value(inner)
            case ast.Subscript(container, index):
                return self._known(container)[self._known(index)]
            case ast.IfExp(test, then, otherwise):
                return self.value(then if self._known(test) else otherwise)
            case ast.BoolOp(sign, [first, second]):
                return self.value(first if bool(self._known(first)) == isinstance(sign, ast.Or) else second)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._known(operand)
            case ast.UnaryOp(ast.Not(), operand):
                return not self._known(operand)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                sides = self._known(left), self._known(right)
                are_numbers = all(isinstance(side, int | float) for side in sides)
                if are_numbers or not isinstance(sign, ast.Mult | ast.Pow | ast.LShift):
                    return _OPERATORS[type(sign)](*sides)
        raise ValueError

    def _result(self, call: ast.Call) -> Any:
        """Return the result of a conversion, a config class or a look-up with a default."""
        name = name_of(call.func)
        match call.args:
            case [] if name == "dict" or re.fullmatch(r"[A-Z]\w*Config", name):
                return self.keywords(call)
            case [only] if name in _CONVERSIONS:
                return _CONVERSIONS[name](self._known(only))
            case [_, default] if re.fullmatch(r"(?:os\.)?(?:getenv|environ\.get)", ast.unparse(call.func)):
                return self.value(default)
        raise ValueError
