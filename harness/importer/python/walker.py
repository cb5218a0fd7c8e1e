"""Follows the statements of a script in order, and reports each call with the variables that are set by then."""

import ast
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from harness.importer.launch import unresolved
from harness.importer.python.scope import MORE, Scope, name_of
from harness.importer.text import written

_MAX_NESTING = 4  # of calls
_CHANGES_ITS_OWNER = {"append", "extend", "insert", "pop", "remove", "clear", "sort", "reverse"}

_Function = ast.FunctionDef | ast.AsyncFunctionDef
Visit = Callable[[ast.Call, "Walker"], None]


def walk(statements: list[ast.stmt], scope: Scope, visit: Visit) -> None:
    """Follow a program, and then each function that it does not call. Pass every call on the way to `visit`."""
    scope.names["__name__"] = "__main__"
    walker = Walker(visit, scope)
    walker.run(statements)
    while walker.uncalled:
        walker.enter(walker.uncalled.pop(0), None)


@dataclass
class Walker:
    """The state of a script at the statement that is being followed."""

    visit: Visit
    scope: Scope
    env: dict[str, str] = field(default_factory=dict)
    functions: dict[str, _Function] = field(default_factory=dict)
    uncalled: list[_Function] = field(default_factory=list)
    untaken: bool = False  # in a branch that the defaults do not take
    repeated: bool = False  # in a loop
    depth: int = 0

    def run(self, statements: list[ast.stmt]) -> None:
        """Interpret statements in order."""
        for statement in statements:
            self.scope.paste.spend(5)
            match statement:
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    self.functions[statement.name] = statement
                    self.uncalled.append(statement)
                case ast.If(test, body, otherwise):
                    holds = self.scope.truth(test)
                    self._branch(body, holds)
                    self._branch(otherwise, None if holds is None else not holds)
                case ast.For(target, source, body) | ast.AsyncFor(target, source, body):
                    self._calls_in(source)
                    self._assign(target, None, known=False)
                    replace(self, repeated=True)._branch(body, None)
                case ast.While(_, body):
                    replace(self, repeated=True).run(body)
                case ast.With(items, body) | ast.AsyncWith(items, body):
                    self.run([*(ast.Expr(item.context_expr) for item in items), *body])
                case ast.Try(body) | ast.ClassDef(body=body):
                    self.run(body)
                case _:
                    self._simple(statement)

    def enter(self, function: _Function, call: ast.Call | None) -> None:
        """Interpret the body of a function, with the arguments of `call` or else its own defaults."""
        signature = function.args
        names = [each.arg for each in signature.posonlyargs + signature.args]
        only_named = [each.arg for each in signature.kwonlyargs]
        defaults = [*zip(names[::-1], signature.defaults[::-1], strict=False)]
        defaults += [(name, node) for name, node in zip(only_named, signature.kw_defaults, strict=True) if node]
        given: dict[str, Any] = {name: unresolved(name) for name in names + only_named}
        given |= {name: self.scope.value(node) for name, node in defaults}
        keywords = self.scope.keywords(call) if call else {}
        given |= dict(zip(names, map(self.scope.value, call.args if call else ()), strict=False)) | keywords
        if signature.kwarg:
            given[signature.kwarg.arg] = {key: keywords[key] for key in keywords if key not in names + only_named}
        self.scope.paste.spend(len(self.scope.names))
        replace(self, scope=replace(self.scope, names=self.scope.names | given), depth=self.depth + 1).run(
            function.body
        )

    def _branch(self, body: list[ast.stmt], holds: bool | None) -> None:
        """Interpret a branch. If the paste does not decide whether it is taken, what it changes has no value."""
        if holds:
            self.run(body)
            return
        self.scope.paste.spend(len(self.scope.names) + len(self.env))
        scope = replace(self.scope, names=dict(self.scope.names))
        inner = replace(self, scope=scope, env=dict(self.env), untaken=self.untaken or holds is False)
        inner.run(body)
        if holds is None:
            self.scope.names.update(_undecided(self.scope.names, scope.names))
            self.env.update(_undecided(self.env, inner.env))

    def _simple(self, statement: ast.stmt) -> None:
        """Interpret the calls in a statement that has no body, and then its assignment."""
        self._calls_in(statement)
        match statement:
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign(target, self.scope.value(value), known=not _is_opaque(self.scope.value(value)))
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self.scope.value(value))
            case ast.AugAssign(target, ast.BitOr(), value) if name_of(target) == "environ":
                added = self.scope.value(value)
                self._update(target, added if isinstance(added, dict) else {})
            case ast.AugAssign(target, sign, value):
                result = self.scope.value(ast.BinOp(target, sign, value))
                self._assign(target, result, known=not _is_opaque(result))
            case ast.Delete(targets):
                for item in (each for each in targets if isinstance(each, ast.Subscript)):
                    self._change(item.value, "pop", [self.scope.value(item.slice)])

    def _calls_in(self, node: ast.AST) -> None:
        """Interpret the calls in a statement or an expression, in the order in which Python makes them."""
        self.scope.paste.spend(1)
        walker = self
        if isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
            self.scope.paste.spend(len(self.scope.names))
            walker = replace(self, scope=replace(self.scope, names=dict(self.scope.names)), repeated=True)
            for each in node.generators:
                walker._assign(each.target, None, known=False)
        for child in ast.iter_child_nodes(node):
            walker._calls_in(child)
        if isinstance(node, ast.Call):
            self.visit(node, self)
            self._call(node)

    def _assign(self, target: ast.expr, value: Any, known: bool = True) -> None:
        """Store a value. One that is not `known` gets a marker with the name of its variable."""
        match target:
            case ast.Tuple(targets):
                fits = isinstance(value, list) and len(value) == len(targets)
                for at, each in enumerate(targets):
                    self._assign(each, value[at] if fits else None, known=fits)
            case ast.Subscript(owner, key) if name_of(owner) == "environ" or self._holds_mapping(owner):
                self._update(owner, {str(self.scope.value(key)): value if known else unresolved()})
            case ast.Subscript(owner) if isinstance(self.scope.value(owner), list):
                self._assign(owner, None, known=False)
            case ast.Attribute(owner, key) if self._holds_mapping(owner):  # a field of SamplingParams or a config
                self._update(owner, {key: value if known else unresolved(key)})
            case ast.Name() | ast.Attribute():
                self.scope.names[ast.unparse(target)] = value if known else unresolved(name_of(target))

    def _holds_mapping(self, node: ast.expr) -> bool:
        return isinstance(self.scope.value(node), dict)

    def _update(self, owner: ast.expr, entries: dict[str, Any]) -> None:
        """Add entries to a mapping or to `os.environ`."""
        if name_of(owner) == "environ":
            self.env.update({name: written(value) for name, value in entries.items()})
        elif isinstance(earlier := self.scope.value(owner), dict):
            self._assign(owner, earlier | entries)

    def _change(self, owner: ast.expr, method: str, items: list[Any]) -> None:
        """Apply `append` to a list, or `pop` to a mapping. After any other change, the owner has no value."""
        earlier = self.scope.value(owner)
        if name_of(owner) == "environ" and method == "pop" and items:
            self.env.pop(str(items[0]), None)
        elif isinstance(earlier, list) and method == "append":
            self._assign(owner, earlier + items)
        elif isinstance(earlier, dict) and method == "pop":
            self._assign(owner, {key: value for key, value in earlier.items() if key not in items[:1]})
        elif isinstance(earlier, list | dict):
            self._assign(owner, None, known=False)

    def _declare_option(self, call: ast.Call) -> None:
        """Remember the default of the command-line option that a call of argparse's `add_argument` declares."""
        given = self.scope.keywords(call)
        spellings = (str(self.scope.value(each)) for each in call.args)
        option = given.get("dest") or max(spellings, key=len, default="")
        if given.get("action") == "store_true" or "default" in given:
            self.scope.options[str(option).lstrip("-").replace("-", "_")] = given.get("default", False)

    def _call(self, call: ast.Call) -> None:
        """Interpret a call that declares an option, changes a mapping or a list, or enters a function."""
        name = name_of(call.func)
        value = self.scope.value
        match call:
            case ast.Call(ast.Attribute(owner), items) if name in _CHANGES_ITS_OWNER:
                self._change(owner, name, list(map(value, items)))
            case ast.Call(ast.Attribute(_, "add_argument")):
                self._declare_option(call)
            case ast.Call(ast.Attribute(owner, "setdefault"), [key, default]):
                earlier = self.env if name_of(owner) == "environ" else value(owner)
                if isinstance(earlier, dict) and str(value(key)) not in earlier:
                    self._update(owner, {str(value(key)): value(default)})
            case ast.Call(ast.Attribute(owner, "update"), [] | [_] as mappings):
                added = value(mappings[0]) if mappings else {}
                self._update(owner, (added if isinstance(added, dict) else {MORE: added}) | self.scope.keywords(call))
            case ast.Call(ast.Name()) if name in self.functions and self.depth < _MAX_NESTING:
                with suppress(ValueError):
                    self.uncalled.remove(self.functions[name])
                self.enter(self.functions[name], call)


def _is_opaque(value: Any) -> bool:
    """Return True if a value is only the marker for the result of a call or an operation."""
    return bool(value == unresolved())


def _undecided(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """Return a marker for each value that a branch has changed. Of a mapping, mark only the keys that changed."""
    marked: dict[str, Any] = {}
    for name, value in after.items():
        if name in before and before[name] == value:
            continue
        if isinstance(before.get(name), dict) and isinstance(value, dict):
            marked[name] = before[name] | _undecided(before[name], value)
        else:
            marked[name] = unresolved(re.sub(r"\W", "_", name))
    return marked
