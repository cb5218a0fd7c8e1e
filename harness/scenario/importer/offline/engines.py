"""Finds the engines that a pasted Python script creates with `LLM(...)` or `EngineArgs(...)`. It is never run."""

import ast
import re
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from harness.scenario.importer import flags
from harness.scenario.importer.launch import unresolved
from harness.scenario.importer.offline.scope import MORE, Scope, name_of
from harness.scenario.importer.script import Script
from harness.scenario.importer.text import Block, written

_ENGINES = {"LLM", "EngineArgs", "AsyncEngineArgs"}
_CALL = re.compile(r"\b(?:LLM|(?:Async)?EngineArgs)\(")
_OF_A_CLIENT = {"base_url", "api_base", "api_key", "temperature"}  # other libraries have a class LLM too
_PROMPT = re.compile(r"^(?:>>>|\.\.\.|In \[\d+\]:) ")
_ONE_LINER = re.compile(r""".{0,500}?\bpython[\d.]* -c (["'])(.*)\1\s*""")
_STATEMENT = re.compile(
    r"""[ \t]*+(?:(?:async )?def |(?:class|from|import|return) |(?:if|for|with|try)\b"""
    r"""|[A-Za-z_][\w.,\[\]"' :]{0,80}[=(])"""
)
_LONGEST_STATEMENT = 200  # lines
_NEAR = 4  # blocks, with the prose between them
_MAX_NESTING = 4  # of calls

_Function = ast.FunctionDef | ast.AsyncFunctionDef


def read(block: Block, earlier: list[Block], script: Script) -> None:
    """Record a launch for each engine that the code in a block creates. `earlier` blocks may set its variables."""
    if not _has_engine(block):
        return
    reader = _Reader(script, Scope(script.paste, {"__name__": "__main__"}))
    setup = [each for each in earlier[-_NEAR:] if len(each.lines) < _LONGEST_STATEMENT and not _has_engine(each)]
    reader.run([statement for each in (*setup, block) for statement in _statements(each, script)])
    while reader.uncalled:
        reader.enter(reader.uncalled.pop(0), None)


def _has_engine(block: Block) -> bool:
    return any(map(_CALL.search, block.lines))


def _statements(block: Block, script: Script) -> Iterator[ast.stmt]:
    """Yield the statements in a block, with their lines in the paste. Skip prose, output and damaged code."""
    lines = [code[2] if (code := _ONE_LINER.fullmatch(line[:2000])) else _PROMPT.sub("", line) for line in block.lines]
    at = 0
    while at < len(lines):
        end = at + 1
        in_traceback = at > 0 and re.search(r'File "[^"]*", line \d', lines[at - 1])
        if _STATEMENT.match(lines[at]) and not in_traceback:
            end, tree = _parse_from(lines, at, script)
            if tree:
                yield from ast.increment_lineno(tree, block.line + at - 1).body
            elif re.search(rf"= ?(?:\w+\.)?{_CALL.pattern}", lines[at]):
                script.paste.problems.append(f"line {block.line + at}: this Python call is cut short or damaged")
        at = end


def _parse_from(lines: list[str], start: int, script: Script) -> tuple[int, ast.Module | None]:
    """Parse the statement that starts at a line. Return the index of the line after it, and its tree if it has one."""
    margin = len(lines[start]) - len(lines[start].lstrip())
    for end in range(start + 1, min(len(lines), start + _LONGEST_STATEMENT) + 1):
        following = lines[end] if end < len(lines) else "."
        if not following[: margin + 1].strip() or re.match(r"\s*(?:#|(?:else|elif|except|finally)\b)", following):
            continue
        source = textwrap.dedent("\n".join(lines[start:end]))
        script.paste.spend(len(source) // 20 + 30)
        try:
            with warnings.catch_warnings(action="ignore"):
                return end, ast.parse(source)
        except SyntaxError as error:
            if not re.search(r"never closed|unterminated triple", error.msg):
                break
        except (ValueError, RecursionError, MemoryError):
            break
    return start + 1, None


@dataclass
class _Reader:
    """Follows the statements of a script in order, and records each engine that it creates."""

    script: Script
    scope: Scope
    env: dict[str, str] = field(default_factory=dict)
    functions: dict[str, _Function] = field(default_factory=dict)
    uncalled: list[_Function] = field(default_factory=list)
    untaken: bool = False  # in a branch that the defaults do not take
    depth: int = 0

    def run(self, statements: list[ast.stmt]) -> None:
        """Interpret statements in order."""
        for statement in statements:
            self.script.paste.spend(5)
            match statement:
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    self.functions[statement.name] = statement
                    self.uncalled.append(statement)
                case ast.If(test, body, otherwise):
                    holds = self.scope.truth(test)
                    self._branch(body, holds)
                    self._branch(otherwise, None if holds is None else not holds)
                case ast.For(target, _, body) | ast.AsyncFor(target, _, body):
                    self._assign(target, None, known=False)
                    self._branch(body, None)
                case ast.With(items, body) | ast.AsyncWith(items, body):
                    self.run([*(ast.Expr(item.context_expr) for item in items), *body])
                case ast.Try(body) | ast.ClassDef(body=body) | ast.While(body=body):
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
        self.script.paste.spend(len(self.scope.names))
        replace(self, scope=replace(self.scope, names=self.scope.names | given), depth=self.depth + 1).run(
            function.body
        )

    def _branch(self, body: list[ast.stmt], holds: bool | None) -> None:
        """Interpret a branch. If the paste does not decide whether it is taken, what it changes has no value."""
        if holds:
            self.run(body)
            return
        self.script.paste.spend(len(self.scope.names) + len(self.env))
        scope = replace(self.scope, names=dict(self.scope.names))
        inner = replace(self, scope=scope, env=dict(self.env), untaken=self.untaken or holds is False)
        inner.run(body)
        if holds is None:
            self.scope.names.update(_undecided(self.scope.names, scope.names))
            self.env.update(_undecided(self.env, inner.env))

    def _simple(self, statement: ast.stmt) -> None:
        """Interpret the calls in a statement that has no body, and then its assignment."""
        nodes = list(ast.walk(statement))
        self.script.paste.spend(len(nodes))
        for node in nodes:
            if isinstance(node, ast.Call):
                self._call(node)
        match statement:
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign(target, self.scope.value(value), known=not _is_opaque(self.scope.value(value)))
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self.scope.value(value))
            case ast.AugAssign(target, sign, value):
                self._assign(target, self.scope.value(ast.BinOp(target, sign, value)))

    def _assign(self, target: ast.expr, value: Any, known: bool = True) -> None:
        """Store a value. One that is not `known` gets a marker with the name of its variable."""
        match target:
            case ast.Tuple(targets):
                fits = isinstance(value, list) and len(value) == len(targets)
                for at, each in enumerate(targets):
                    self._assign(each, value[at] if fits else None, known=fits)
            case ast.Subscript(owner, key):
                self._update(owner, {str(self.scope.value(key)): value})
            case ast.Name() | ast.Attribute():
                self.scope.names[ast.unparse(target)] = value if known else unresolved(name_of(target))

    def _update(self, owner: ast.expr, entries: dict[str, Any]) -> None:
        """Add entries to a mapping or to `os.environ`."""
        if name_of(owner) == "environ":
            self.env.update({name: written(value) for name, value in entries.items()})
        elif isinstance(earlier := self.scope.value(owner), dict):
            self._assign(owner, earlier | entries)

    def _call(self, call: ast.Call) -> None:
        """Interpret a call that creates an engine, declares an option, changes a mapping or enters a function."""
        name, value = name_of(call.func), self.scope.value
        match call:
            case _ if name in _ENGINES:
                self._record(call)
            case ast.Call(ast.Attribute(_, "add_argument"), options):
                given = self.scope.keywords(call)
                option = given.get("dest") or max((str(value(each)) for each in options), key=len, default="")
                if given.get("action") == "store_true" or "default" in given:
                    self.scope.options[str(option).lstrip("-").replace("-", "_")] = given.get("default", False)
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

    def _record(self, call: ast.Call) -> None:
        """Record the launch that the arguments of `LLM(...)` stand for."""
        given = dict(zip(("model",), map(self.scope.value, call.args), strict=False)) | self.scope.keywords(call)
        if given.keys() & _OF_A_CLIENT:
            return
        launch = self.script.new_launch(call.lineno)
        launch.env |= self.env
        launch.untaken = self.untaken
        self.script.paste.named += self.env.items()
        if given.pop(MORE, None) is not None or call.args[1:]:
            launch.cautions.append(f"line {call.lineno} passes further arguments, which the paste does not give")
            launch.doubtful = not given
            given.setdefault("model", unresolved("model"))
        if given.pop("disable_log_stats", False):
            launch.left_out.append("disable_log_stats: crashladder reads the server's statistics")
        if isinstance(given.get("compilation_config"), int):
            given["O"] = given.pop("compilation_config")
        launch.flags = flags.from_mapping(given)
        launch.cautions.append("the paste runs vLLM offline; a server's defaults for the size of a batch may differ")
        if launch not in self.script.paste.launches:
            self.script.paste.launches.append(launch)
        self.script.paste.spend(1000)


def _is_opaque(value: Any) -> bool:
    """Return True if a value is only the marker for the result of a call or an operation."""
    return bool(value == unresolved())


def _undecided(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """Return a marker for each value that a branch has changed. Of a mapping, mark only the keys that changed."""
    changed = {name: value for name, value in after.items() if name not in before or before[name] != value}
    return {
        name: before[name] | _undecided(before[name], value)
        if isinstance(before.get(name), dict) and isinstance(value, dict)
        else unresolved(re.sub(r"\W", "_", name))
        for name, value in changed.items()
    }
