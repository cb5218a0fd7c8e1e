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
_FUNCTION_BODY_RUNS: dict[str, Truth] = {"function": None, "unused function": False}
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
class _SavedState:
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
    before: _SavedState | None = None
    subject: str = ""  # of a `case`
    patterns: list[str] | None = None  # of a `case`, while those of its next branch are being read


@dataclass
class Branches:
    """Gives each command of a script to `shell`, and undoes what the branches that are not taken have changed."""

    shell: Shell
    constructs: list[_Construct] = field(default_factory=list)
    pending_keyword: str = ""  # the keyword whose `then`, `do` or `{` is awaited
    last_succeeded: Truth = True  # whether the last command, or list of commands, succeeded

    def follow(self, words: list[str], separator: str, line: int) -> None:
        """Interpret one command or keyword of a shell script, and track the `if`, `case` or loop that it is in.

        `separator` is what ends it. After `&&` or `||` the next command is a branch, `;;` ends a branch of `case`, and
        `()` makes the word the name of a function. `line` is its line in the paste.
        """
        self.shell.paste.count_toward_work_limit(len(self.constructs))
        if words[:1] == ["case"] and "in" in words[1:3]:
            in_index = words.index("in")
            self.constructs.append(
                _Construct(end="esac", subject=self._by_default("".join(words[1:in_index])), patterns=[])
            )
            words = words[in_index + 1 :]
        awaits_case_patterns = self.constructs and self.constructs[-1].patterns is not None
        if awaits_case_patterns and words != ["esac"]:
            self._read_patterns(self.constructs[-1], words, separator)
            return
        if len(words) == 1 and separator == "()":
            self.pending_keyword = "function" if self.shell.paste.may_call(words[0]) else "unused function"
        elif words and not self._follow_keyword(words):
            self._run(words, line)
        if separator in _JOINS:
            self._open_construct(separator, self.last_succeeded if separator == "&&" else negated(self.last_succeeded))
        elif separator == ";;" and (case := self._unwind_to("esac")):
            self._leave_branch(case)
            case.patterns = []  # those of the next branch follow

    def close(self) -> None:
        """End whatever is still open, as at the end of a script that was cut short."""
        while self.constructs:
            self._leave_branch(self.constructs.pop())
        self.pending_keyword = ""

    def _run(self, words: list[str], line: int) -> None:
        """Give an ordinary command to the simulated shell, and record whether it succeeds.

        A test, or the condition of an `if` or a loop, is decided from the script's default values where that is
        possible. Any other command is assumed to succeed.
        """
        self.shell.run(words, line)
        is_test = words[0] in conditions.TESTS or self.pending_keyword
        self._set_status(conditions.succeeds(list(map(self._by_default, words))) if is_test else True)

    def _by_default(self, word: str) -> str:
        return conditions.by_default(word, self.shell.paste.undecided)

    def _read_patterns(self, case: _Construct, words: list[str], separator: str) -> None:
        """Collect `words` as patterns of the next branch of a shell `case`, as in `a | b)`.

        The separator `)` ends the patterns. The branch is then entered, and holds if any of them matches.
        """
        case.patterns = [*(case.patterns or ()), *words]
        self.shell.paste.count_toward_work_limit(len(case.patterns))
        if separator == ")":
            matches = [conditions.matches(case.subject, self._by_default(pattern)) for pattern in case.patterns]
            case.patterns = None
            self._enter_branch(case, reduce(either, matches) if matches else False)

    def _follow_keyword(self, words: list[str]) -> bool:
        """Apply a shell keyword such as `if`, `then` or `fi`, and return True. Return False for an ordinary command.

        A keyword such as `if` is only remembered until its body starts at `then` or `do`.
        """
        word = words[0]
        if word == "for" and "in" in words[2:3]:
            self.pending_keyword = word
            # Over no items the body never runs. Otherwise it counts as a branch that may be taken.
            self.last_succeeded = None if words[3:] else False
        elif len(words) > 1:
            return False
        elif word in {"then", "do", "{"}:
            self._start_body(word)
        elif word in _CLOSERS:
            if self._unwind_to(word):
                self._leave_branch(self.constructs.pop())
                self._set_status(succeeded=True)
        elif word in {"elif", "else"} and (construct := self._unwind_to("fi")):
            self._leave_branch(construct)
            self.pending_keyword = "" if word == "else" else word
            if word == "else":
                self._enter_branch(construct, holds=True)
        elif word in _OPENERS:
            self.pending_keyword = word
        return word in _OPENERS | _CLOSERS | {"then", "else", "do", "{"}

    def _start_body(self, word: str) -> None:
        """Enter the body that `word` starts, which is `then`, `do` or `{`.

        The body of an `if` or a loop runs according to the condition that was just read. That of a function may run,
        unless nothing calls it. A `then` or `do` with no keyword such as `if` before it is prose, and is ignored.
        """
        keyword = self.pending_keyword
        self.pending_keyword = ""
        if word == "{":
            self._open_construct("}", _FUNCTION_BODY_RUNS.get(keyword, True))
        elif word == "do" and keyword:
            self._open_construct("done", negated(self.last_succeeded) if keyword == "until" else self.last_succeeded)
        elif keyword == "elif" and (construct := self._unwind_to("fi")):
            self._enter_branch(construct, self.last_succeeded)
        elif keyword:
            self._open_construct("fi", self.last_succeeded)

    def _set_status(self, succeeded: Truth) -> None:
        """Record whether the command that has just ended succeeded. None means that the paste does not decide it.

        If it is the right side of `&&` or `||`, close that branch, and record the result of both sides together.
        """
        if self.constructs and self.constructs[-1].end in _JOINS:
            join = self.constructs.pop()
            self._leave_branch(join)
            # The right side of && runs if the left succeeded, and that of || if it failed.
            left_succeeded = join.taken if join.end == "&&" else negated(join.taken)
            succeeded = _JOINS[join.end](left_succeeded, succeeded)
        self.last_succeeded = succeeded

    def _unwind_to(self, end: str) -> _Construct | None:
        """Return the innermost open `if`, `case`, loop or group that the word `end` closes, such as `fi`.

        Whatever is still open inside it is closed first. If there is none, change nothing and return None.
        """
        if all(each.end != end for each in self.constructs):
            return None
        while self.constructs[-1].end != end:
            self._leave_branch(self.constructs.pop())
        return self.constructs[-1]

    def _open_construct(self, end: str, holds: Truth) -> None:
        self.constructs.append(_Construct(end))
        self._enter_branch(self.constructs[-1], holds)

    def _enter_branch(self, construct: _Construct, holds: Truth) -> None:
        """Start the next branch of a shell construct such as `if`. `holds` is its condition, or None if undecided.

        It is taken if it holds and no earlier branch was taken. Unless that is certain, the shell's state is saved, so
        that the branch's changes can be undone. If it is certainly not taken, its launches are marked `untaken`.
        """
        shell = self.shell
        is_taken = both(negated(construct.taken), holds)
        construct.taken = either(construct.taken, holds)
        if not is_taken:
            shell.paste.count_toward_work_limit(
                len(shell.variables) + len(shell.exported) + len(shell.context.left_out)
            )
            construct.before = _SavedState(
                is_taken=is_taken, variables=dict(shell.variables), exported=list(shell.exported), context=shell.context
            )
        if is_taken is False:
            shell.context = replace(shell.context, untaken=True, left_out=list(shell.context.left_out))

    def _leave_branch(self, construct: _Construct) -> None:
        """End the current branch of a shell construct such as `if`, and undo its changes unless it was certainly taken.

        If it was certainly not taken, the exports and the settings that a launch inherits are restored too.
        """
        shell = self.shell
        saved = construct.before
        construct.before = None
        if saved is None:  # the branch was certainly taken
            return
        for name, value in list(shell.variables.items()):
            old = saved.variables.get(name)
            if value != old:
                self._undo(name, old, saved.is_taken)
        if saved.is_taken is False:
            shell.exported = saved.exported
            shell.context = saved.context

    def _undo(self, name: str, old: list[str] | None, is_taken: Truth) -> None:
        """Take back a branch's change to the shell variable `name`, whose value was `old`, or None if it was not set.

        `is_taken` is False, or None if the paste does not decide it. In that case a value that the branch replaced, and
        did not only add to, becomes unknown. A change that may matter gets a note, which the user sees once the
        variable is used. An exported variable counts as used.
        """
        shell = self.shell
        old_words = " ".join(old or ()).split()
        new_words = " ".join(shell.variables.pop(name)).split()
        shell.paste.count_toward_work_limit(len(old_words) + len(new_words))
        only_adds = old is not None and new_words[: len(old_words)] == old_words
        added_flags = flags.named_in(" ".join(new_words[len(old_words) :] if only_adds else new_words))
        what = f"what a branch puts in {name}" + (f" ({added_flags})" if added_flags else "")
        if is_taken is None:
            old = old if only_adds else [unresolved(name)]
            shell.paste.undecided.add(name)
            shell.paste.undone[name] = f"{what}: the paste does not say whether that branch is taken"
        elif added_flags or name in shell.exported:
            shell.paste.undone[name] = f"{what}: the script's defaults do not take that branch"
        if old is not None:
            shell.variables[name] = old
        if name in shell.exported:
            shell.paste.use(name)  # passes the note in `undone` on to the user
