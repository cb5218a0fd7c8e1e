"""Keeps each function of the package simple enough to be read alone."""

import ast
from pathlib import Path

import pytest
from radon.complexity import cc_visit_ast

import harness

PACKAGE = Path(harness.__file__).parent
# Radon also counts each `and`, `or`, conditional expression and comprehension, which ruff's own limit does not.
MOST_BRANCHES = 20


@pytest.fixture(scope="module")
def modules():
    return {file.relative_to(PACKAGE.parent): ast.parse(file.read_bytes()) for file in sorted(PACKAGE.rglob("*.py"))}


def too_dense(tree):
    """Yield the line, the name and the score of each function over the limit, also of one inside another."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            (function,) = cc_visit_ast(node)
            if function.complexity > MOST_BRANCHES:
                yield f"{node.lineno}: {node.name} scores {function.complexity}"


def chained(tree):
    """Yield the line of each conditional expression that has another inside it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.IfExp) and sum(isinstance(inner, ast.IfExp) for inner in ast.walk(node)) > 1:
            yield node.lineno


def test_no_function_has_too_many_branches(modules):
    found = [f"{file}:{function}" for file, tree in modules.items() for function in too_dense(tree)]
    assert not found, "give some of the cases a helper with a name:\n" + "\n".join(found)


def test_no_conditional_expression_is_inside_another(modules):
    found = [f"{file}:{line}" for file, tree in modules.items() for line in chained(tree)]
    assert not found, "write an `if` for each case:\n" + "\n".join(found)


def test_both_checks_find_what_they_look_for():
    dense = " or ".join("x" * (MOST_BRANCHES + 1))
    tree = ast.parse(f"def outer():\n  def inner():\n    return {dense}\n  return a if b else c if d else e")
    assert list(too_dense(tree)) == ["2: inner scores 21"]
    assert list(chained(tree)) == [4]
