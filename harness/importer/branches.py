"""Follows `if`, `case`, `&&`, `||`, loops and functions in a pasted script.

Every branch is read, so that a launch in it is found. What a branch leaves behind depends on whether it is taken:

- The defaults take it: its changes stay.
- The defaults do not take it: its changes are undone.
- The paste does not decide: what it adds to a variable is left out, and a variable that it replaces has no value.
"""

from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Protocol

from harness.importer import conditions, flags
from harness.importer.conditions import Truth, both, either, negated
from harness.importer.launch import Paste, PastedLaunch, unresolved
from harness.importer.shell import Variables

_OPENERS = {"if", "elif", "while", "until", "for"}
_CLOSERS = {"fi", "esac", "done", "}"}
_BODY_RUNS: dict[str, Truth] = {"function": None, "unused function": False}
_JOINS = {"&&": both, "||": either}


class Shell(Protocol):
    """The state that a branch may change, and the way to run a command in it."""

    paste: Paste
    variables: Variables
    exported: list[str]
    context: PastedLaunch

    def run(self, words: list[str], line: int) -> None:
        """Interpret one command."""


@dataclass
class _Before:
    """The state of the shell at the start of a branch that may not be taken."""

    is_taken: Truth
    variables: Variables
    exported: list[str]
    context: PastedLaunch


@dataclass
class _Construct:
    """An `if`, `case`, loop or group that is still open, or the command after a `&&` or `||`."""

    end: str  # the word that closes it, or the `&&` or `||`
    taken: Truth = False  # whether one of its branches so far was taken
    before: _Before | None = None
    subject: str = ""  # of a `case`
    patterns: list[str] | None = None  # of a `case`, while those of its next branch are being read


@dataclass
class Branches:
    """Gives each command of a script to `shell`, and undoes what the branches that are not taken have changed."""

    shell: Shell
    constructs: list[_Construct] = field(default_factory=list)
    opener: str = ""  # the keyword whose `then`, `do` or `{` is awaited
    status: Truth = True  # whether the last command, or list of commands, succeeded

    def follow(self, words: list[str], separator: str, line: int) -> None:
        """Interpret a keyword or a command, which `separator` ends."""
        self.shell.paste.spend(len(self.constructs))
        if words[:1] == ["case"] and "in" in words[1:3]:
            at = words.index("in")
            self.constructs.append(_Construct("esac", subject=self._by_default("".join(words[1:at])), patterns=[]))
            words = words[at + 1 :]
        if self.constructs and self.constructs[-1].patterns is not None and words != ["esac"]:
            self._read_patterns(self.constructs[-1], words, separator)
            return
        if len(words) == 1 and separator == "()":
            self.opener = "function" if self.shell.paste.may_call(words[0]) else "unused function"
        elif words and not self._follow_keyword(words):
            self._run(words, line)
        if separator in _JOINS:
            self._open(separator, self.status if separator == "&&" else negated(self.status))
        elif separator == ";;" and (case := self._innermost("esac")):
            self._leave(case)
            case.patterns = []

    def close(self) -> None:
        """End whatever is still open, as at the end of a script that was cut short."""
        while self.constructs:
            self._leave(self.constructs.pop())
        self.opener = ""

    def _run(self, words: list[str], line: int) -> None:
        """Give an ordinary command to the shell, and record whether it succeeds. One that is no test is taken to."""
        self.shell.run(words, line)
        is_test = words[0] in conditions.TESTS or self.opener
        self._finish(conditions.succeeds(list(map(self._by_default, words))) if is_test else True)

    def _by_default(self, word: str) -> str:
        return conditions.by_default(word, self.shell.paste.undecided)

    def _read_patterns(self, case: _Construct, words: list[str], separator: str) -> None:
        """Collect the patterns of a branch of `case`, and enter the branch after the last."""
        case.patterns = [*(case.patterns or ()), *words]
        self.shell.paste.spend(len(case.patterns))
        if separator == ")":
            found = [conditions.matches(case.subject, self._by_default(pattern)) for pattern in case.patterns]
            case.patterns = None
            self._enter(case, reduce(either, found) if found else False)

    def _follow_keyword(self, words: list[str]) -> bool:
        """Apply a keyword. Return False if the words are an ordinary command."""
        word = words[0]
        if word == "for" and "in" in words[2:3]:
            self.opener = word
            self.status = None if words[3:] else False
        elif len(words) > 1:
            return False
        elif word in {"then", "do", "{"}:
            self._start_body(word)
        elif word in _CLOSERS:
            if self._innermost(word):
                self._leave(self.constructs.pop())
                self._finish(True)
        elif word in {"elif", "else"} and (construct := self._innermost("fi")):
            self._leave(construct)
            self.opener = "" if word == "else" else word
            if word == "else":
                self._enter(construct, True)
        elif word in _OPENERS:
            self.opener = word
        return word in _OPENERS | _CLOSERS | {"then", "else", "do", "{"}

    def _start_body(self, word: str) -> None:
        """Apply `then`, `do` or `{`. Without the keyword that goes before it, `then` or `do` is prose."""
        opener = self.opener
        self.opener = ""
        if word == "{":
            self._open("}", _BODY_RUNS.get(opener, True))
        elif word == "do" and opener:
            self._open("done", negated(self.status) if opener == "until" else self.status)
        elif opener == "elif" and (construct := self._innermost("fi")):
            self._enter(construct, self.status)
        elif opener:
            self._open("fi", self.status)

    def _finish(self, succeeded: Truth) -> None:
        """Record the result of a command, joined with that of the list that it belongs to."""
        if self.constructs and self.constructs[-1].end in _JOINS:
            last = self.constructs.pop()
            self._leave(last)
            succeeded = _JOINS[last.end](last.taken if last.end == "&&" else negated(last.taken), succeeded)
        self.status = succeeded

    def _innermost(self, end: str) -> _Construct | None:
        """Return the innermost open construct that `end` closes, after closing all that is inside it."""
        if all(each.end != end for each in self.constructs):
            return None
        while self.constructs[-1].end != end:
            self._leave(self.constructs.pop())
        return self.constructs[-1]

    def _open(self, end: str, holds: Truth) -> None:
        self.constructs.append(_Construct(end))
        self._enter(self.constructs[-1], holds)

    def _enter(self, construct: _Construct, holds: Truth) -> None:
        """Start the next branch of a construct. `holds` says whether its own condition is true."""
        shell = self.shell
        is_taken = both(negated(construct.taken), holds)
        construct.taken = either(construct.taken, holds)
        if not is_taken:
            shell.paste.spend(len(shell.variables) + len(shell.exported) + len(shell.context.left_out))
            construct.before = _Before(is_taken, dict(shell.variables), list(shell.exported), shell.context)
        if is_taken is False:
            shell.context = replace(shell.context, untaken=True, left_out=list(shell.context.left_out))

    def _leave(self, construct: _Construct) -> None:
        """End the current branch of a construct. Undo its changes, unless it was certainly taken."""
        shell = self.shell
        before = construct.before
        construct.before = None
        if before is None:
            return
        for name, value in list(shell.variables.items()):
            old = before.variables.get(name)
            if value != old:
                self._undo(name, old, before.is_taken)
        if before.is_taken is False:
            shell.exported, shell.context = before.exported, before.context

    def _undo(self, name: str, old: list[str] | None, is_taken: Truth) -> None:
        """Take back a branch's change to a variable, and keep a note for when the variable is used."""
        shell = self.shell
        earlier, new = " ".join(old or ()).split(), " ".join(shell.variables.pop(name)).split()
        shell.paste.spend(len(earlier) + len(new))
        only_adds = old is not None and new[: len(earlier)] == earlier
        added = flags.named_in(" ".join(new[len(earlier) :] if only_adds else new))
        what = f"what a branch puts in {name}" + (f" ({added})" if added else "")
        if is_taken is None:
            old = old if only_adds else [unresolved(name)]
            shell.paste.undecided.add(name)
            shell.paste.undone[name] = f"{what}: the paste does not say whether that branch is taken"
        elif added or name in shell.exported:
            shell.paste.undone[name] = f"{what}: the script's defaults do not take that branch"
        if old is not None:
            shell.variables[name] = old
        if name in shell.exported:
            shell.paste.use(name)
