"""The whole-number arithmetic of `$((...))`."""

import ast
import operator
from collections.abc import Callable, Mapping

_LARGEST = 2**63
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if a * b > 0 else -1),  # the shell rounds towards zero
    ast.Mod: lambda a, b: abs(a) % abs(b) * (1 if a > 0 else -1),
    ast.Pow: lambda a, b: int(a ** min(b, 64)),
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
}


def calculate(text: str, variables: Mapping[str, list[str]]) -> int | None:
    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                result = number
            case ast.Name(name):
                result = int(variables[name][0])
            case ast.UnaryOp(ast.USub(), operand):
                result = -value(operand)
            case ast.BinOp(left, sign, right):
                result = _OPERATORS[type(sign)](value(left), value(right))
            case _:
                raise ValueError
        if abs(result) >= _LARGEST:
            raise OverflowError
        return result

    try:
        return value(ast.parse(text.strip(), mode="eval").body) if len(text) < 200 else None
    except (SyntaxError, ValueError, LookupError, ArithmeticError):
        return None
