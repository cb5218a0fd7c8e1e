"""Splits shell text into commands and words, and fills in the variables that are known.

shlex forgets which quotes a `$` stood in, and a parser for bash refuses or misreads a damaged paste: a space
after a backslash, a comment among continued lines, JSON that has lost its quotes.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from harness.importer import wrapping
from harness.importer.launch import UNRESOLVED, Paste, unresolved

Variables = dict[str, list[str]]  # a plain variable is an array of one

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=")
DECLARATIONS = {"export", "declare", "local", "readonly", "typeset"}
PLACEHOLDER = re.compile(r"<[A-Za-z\d][\w ./:|-]{0,60}(?<! )>")

_MAX_NESTING = 16
_KEYWORDS = {"if", "elif", "while", "until", "then", "else", "do", "{"}  # a command follows each with no separator
_SEPARATOR = re.compile(r";;|&&|\|\||\(\)|[;&|()]")
_IN_TEST = re.compile(r"&&|\|\||[()<>]|(?<==~ )[^\s\"']+")  # inside [[ ]], these are words
_IN_COMPOSE = re.compile(r"\$(?=[$A-Za-z_]|\{[A-Za-z_]\w*+[}:?+-])")  # compose leaves any other $ for the shell
_CONTINUATION = re.compile(
    r"(?:\\{1,2}|(?<=\s)[`^])(?:[ \t]++#[^\n]*+|[ \t]*+)(?:\n|\Z)(?:[ \t]*+(?:#[^\n]*+)?\n)*+"
    r"|(?<=\s)\\[ \t]+|\\[ \t]+(?=--)|`#[^`\n]*`"
)
# A backslash on a command's last line, where an empty line and another command follow.
_LAST_BACKSLASH = re.compile(r"\\[ \t]*+\n[ \t]*+(?=(?:\n[ \t]*+)++(?:curl|docker|podman|sleep|echo|export|kubectl) )")
_BREAK_IN_WORD = re.compile(r"\\\n(?=[^\s#-])")
_REDIRECTION = re.compile(r"(?:\d?>>?|&>>?|\d?<{1,3}-?)(?:&[\d-]|&?[ \t]*[^\s;&|]*)")
_BARE_JSON = re.compile(r"""\{\s*["']|\["[^"\n]*"[,\]]""")
_PLAIN = re.compile(r"""[^\s\\'"$`;&|<>(){\[]+""")
_APOSTROPHE = re.compile(r"(?<=[A-Za-z])'(?=(?:s|t|d|m|ve|re|ll)[\s.,])")  # of a sentence around the launch
_PARAMETER = re.compile(r"(\w+|[@*])(?:\[([@*]|\d{1,4})\])?(?:(:?)([-=+?])(.*)|(,,))?", re.S)
_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#]")
_ESCAPES = {"n": "\n", "t": "\t"}
_LARGEST_NUMBER = 2**63
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if a * b > 0 else -1),  # the shell rounds towards zero
    ast.Mod: lambda a, b: abs(a) % abs(b) * (1 if a > 0 else -1),
    ast.Pow: lambda a, b: int(a ** min(b, 64)),
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
}


class UnreadableError(ValueError):
    """Shell text that cannot be split into words, for example because a quote is never closed."""


@dataclass
class Scanner:
    """Reads shell text, starting from the index `at` and advancing it."""

    text: str
    variables: Variables
    paste: Paste
    at: int = 0
    depth: int = 0
    literal: bool = False  # as compose splits a command: only quotes and spaces count
    joined: bool = False  # whether a line was joined to a line that had no backslash
    separator: str = ""  # what ended the last command, such as && or ;;

    def commands(self) -> Iterator[list[str]]:
        """Yield the words of each command in one logical line. A keyword such as `then` is a command of its own.

        A command is expanded only after the caller has handled the previous one, so it sees that one's assignments.
        """
        words: list[str] = []
        while self.at < len(self.text):
            char = self.text[self.at]
            if self._take(_LAST_BACKSLASH) or char == "\n":
                if not self._join_next_line(words):
                    break
            elif self._take(_CONTINUATION):
                continue
            elif char.isspace():
                self.at += 1
            elif char == "#":
                self._skip_comment()
            elif (test := self._test_words(words)) is not None:
                words += test
            elif self._sees(PLACEHOLDER) or not self._take(_REDIRECTION):
                self.separator = self._take(_SEPARATOR)
                words += [] if self.separator else self._argument(words)
                if self.separator or (len(words) == 1 and words[0] in _KEYWORDS):
                    yield words
                    words = []
        self.at += 1
        self.separator = ""
        yield words

    def _join_next_line(self, words: list[str]) -> bool:
        """At a line break with no backslash, move to the next line if it continues the command, and return True."""
        if not (words and (more := wrapping.continuation(words, self.text, self.at))):
            return False
        self.paste.spend(20)
        self.joined = True
        self.at, in_word = more
        if in_word:
            words[-1] += "".join(self._word())
        return True

    def _test_words(self, before: list[str]) -> list[str] | None:
        """Read the next word inside `[[ ]]`, or a whole `(( ))` as the test that it stands for. Else return None."""
        if "[[" in before[:2] and before[-1] != "]]":
            sign = self._take(_IN_TEST)
            return [sign] if sign else self._word(split=False)
        if not before and self.text.startswith("((", self.at):
            number = _calculate(self._expanded(self._bracketed("(", ")")), self.variables)
            return ["test", unresolved() if number is None else str(number), "-ne", "0"]
        return None

    def words(self, until: str = "") -> list[str]:
        """Return all the words up to the character `until`, or up to the end of the text, across lines."""
        words: list[str] = []
        while self.at < len(self.text):
            char = self.text[self.at]
            if self._take(_CONTINUATION):
                continue
            if char == "#":
                self._skip_comment()
            elif char.isspace() or char == until:
                self.at += 1
                if char == until:
                    return words
            else:
                words += self._word()
        if until:
            raise UnreadableError("a bracket is never closed")
        return words

    def interpolated(self, compose: bool = False) -> str:
        """Return the text with its variables filled in and its quotes kept, as a here-document or compose does."""
        parts = []
        while dollar := (_IN_COMPOSE if compose else re.compile(r"\$")).search(self.text, self.at):
            parts.append(self.text[self.at : dollar.start()])
            self.at = dollar.start()
            parts.append("$" if self._take(re.compile(r"\$\$")) else " ".join(self._expansion()))
        return "".join(parts) + self.text[self.at :]

    def _sees(self, pattern: re.Pattern[str]) -> bool:
        """Return True if `pattern` matches at the current position."""
        return pattern.match(self.text, self.at) is not None

    def _take(self, pattern: re.Pattern[str]) -> str:
        """Advance past a match of `pattern` and return it. Return an empty string if there is no match."""
        match = pattern.match(self.text, self.at)
        self.at = match.end() if match else self.at
        return match[0] if match else ""

    def _skip_comment(self) -> None:
        self._take(re.compile(r"[^\n]*"))

    def _argument(self, before: list[str]) -> list[str]:
        """Read the word that follows the words `before`. Store an array assignment, and return `:` for it."""
        assignment = ASSIGNMENT.match(self.text, self.at)
        if assignment and self.text.startswith("(", assignment.end()):
            self.at = assignment.end() + 1
            earlier = self.variables.get(assignment[1], []) if assignment[2] else []
            self.paste.spend(len(earlier))
            self.variables[assignment[1]] = earlier + self.words(until=")")
            return [":"]
        leading = all(word in DECLARATIONS or ASSIGNMENT.match(word) for word in before[-3:])
        return self._word(split=not (assignment and leading))

    def _word(self, split: bool = True) -> list[str]:
        """Read one written word, and return its fields. A variable in it may expand to none or to several."""
        start = self.at
        fields: list[str | None] = [None]  # None is a field that has no text yet, unlike ''
        while self.at < len(self.text) and (pieces := self._word_part(start, split)) is not None:
            if pieces and pieces[0] is not None:
                fields[-1] = (fields[-1] or "") + pieces[0]
            fields.extend(pieces[1:])
        self.paste.spend(self.at - start)
        return [field for field in fields if field is not None]

    def _word_part(self, start: int, split: bool) -> Sequence[str | None] | None:
        """Read the next part of the word that begins at `start`, or return None at the end of the word.

        The first item continues the current field. Each further item starts a new field.
        """
        char = self.text[self.at]
        if plain := self._take(_PLAIN) or self._take(PLACEHOLDER) or self._take(_APOSTROPHE):
            return [plain]
        if char.isspace() or (char in ";&|<>()" and not self.literal and self.at > start):
            return None
        if self._sees(_CONTINUATION):
            return [] if self._take(_BREAK_IN_WORD) else None
        if char == "\\":
            self.at += 2
            return [self.text[self.at - 1 : self.at]]
        if char == "'":
            return [self._up_to("'")]
        if char == '"':
            return self._double_quoted()
        if self._sees(_BARE_JSON):
            closer = "}" if char == "{" else "]"
            return [char + self._bracketed(char, closer) + closer]
        if char in "$`" and not self.literal:
            return self._unquoted_expansion(split)
        self.at += 1
        return [char]

    def _unquoted_expansion(self, split: bool) -> Sequence[str | None]:
        """Read `$'...'`, a variable or a command outside quotes. With `split`, spaces in a value separate fields."""
        if self.text.startswith("$'", self.at):
            if not (quoted := self._take(re.compile(r"\$'(?:[^'\\]|\\.)*+'", re.S))):
                raise UnreadableError("a quote is never closed")
            return [re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), quoted[2:-1])]
        value = " ".join(self._expansion())
        return [piece or None for piece in re.split(r"\s+", value)] if split else [value]

    def _up_to(self, closer: str) -> str:
        """Advance past a quoted text that ends at `closer`, and return it without its quotes."""
        start = self.at + 1
        end = self.text.find(closer, self.at + 1)
        if end < 0:
            raise UnreadableError("a quote is never closed")
        self.at = end + 1
        return self.text[start:end]

    def _bracketed(self, opener: str, closer: str) -> str:
        """Advance past a pair of matching brackets, and return the text between them."""
        start = self.at + 1
        level = 0
        for match in re.compile(f"[\\{opener}\\{closer}]").finditer(self.text, self.at):
            level += 1 if match[0] == opener else -1
            if not level:
                self.at = match.end()
                return self.text[start : match.start()]
        raise UnreadableError("a bracket is never closed")

    def _double_quoted(self) -> list[str]:
        """Read a text in double quotes, and return its fields. An array in it may expand to none or to several."""
        fields = [""]
        vanished = False
        self.at += 1
        while self.at < len(self.text):
            if self._take(re.compile('"')):
                return [] if vanished and fields == [""] else fields
            if escape := self._take(re.compile(r'\\(?:[$`"\\]|[ \t]*\n)')):
                fields[-1] += escape[1:].strip()
            elif self.text[self.at] in "$`" and not self.literal:
                values = self._expansion()
                vanished = not values
                fields[-1:] = [fields[-1] + "".join(values[:1]), *values[1:]]
            else:
                fields[-1] += self._take(re.compile(r'.[^"\\$`]*', re.S))
        raise UnreadableError("a quote is never closed")

    def _expansion(self) -> list[str]:
        """Read a variable, arithmetic or a command substitution, and return its values."""
        if self.text[self.at] == "`":
            values = [_command_output(self._up_to("`"))]
        elif self._take(re.compile(r"\$(?=\()")):
            inner = self._bracketed("(", ")")
            number = _calculate(self._expanded(inner), self.variables) if inner.startswith("(") else None
            values = [_command_output(inner) if number is None else str(number)]
        elif self._take(re.compile(r"\$(?=\{)")):
            values = self._parameter(self._bracketed("{", "}"))
        else:
            self.at += 1
            name = self._take(_NAME)
            values = self._parameter(name) if name else ["$"]
        self.paste.spend(sum(len(value) + 1 for value in values))
        return values

    def _expanded(self, text: str) -> str:
        """Return a nested text, such as the default in `${A:-$B}`, with its variables filled in."""
        self.paste.spend(len(text))
        if self.depth > _MAX_NESTING:
            raise UnreadableError("its variables are nested too deeply")
        return Scanner(text, self.variables, self.paste, depth=self.depth + 1).interpolated()

    def _parameter(self, text: str) -> list[str]:
        """Return the values of `${text}`, which may have an index or a default."""
        if count := re.fullmatch(r"#(?:(\w+)\[[@*]\])?", text):
            return [str(len(self.variables.get(count[1] or "@", [])))]
        match = _PARAMETER.fullmatch(text)
        if not match:
            return [unresolved()]
        name, index, colon, sign, other, lower = match.groups()
        values = self._values(name, index)
        if values and lower:
            values = _lowered(values)
        is_missing = _is_missing(values, empty_too=bool(colon))
        if sign == "+":  # ${A:+other}
            return [""] if is_missing else [self._alternative(other)]
        if is_missing and sign in {"-", "="}:  # ${A:-other}, or ${A:=other}, which also sets A
            values = [self._alternative(other)]
            if sign == "=":
                self.variables[name] = values
        if values is not None:
            return values
        return ["." if name == "PWD" else unresolved(name)]

    def _alternative(self, text: str) -> str:
        """Return the `text` of `${A:-text}` without its quotes. Variables are filled in, except in single quotes."""
        if text.startswith("'") and text.endswith("'"):
            return text[1:-1]
        if text.startswith('"') and text.endswith('"'):
            text = text[1:-1]
        return self._expanded(text)

    def _values(self, name: str, index: str | None) -> list[str] | None:
        """Return the values of a variable, an array or an argument of the script, or None if it is not set."""
        self.paste.use(name)
        if re.fullmatch(r"[1-9]", name):
            return self.variables.get("@", [])[int(name) - 1 :][:1] or None
        values = self.variables.get("@", []) if name in {"@", "*"} else self.variables.get(name)
        if not values or "@" in (index, name):
            return values
        return [" ".join(values)] if "*" in (index, name) else values[int(index or 0) :][:1]


def _lowered(values: list[str]) -> list[str]:
    """Return the values in lower case, except those that hold the marker of an unresolved variable."""
    return [value if UNRESOLVED.search(value) else value.lower() for value in values]


def _is_missing(values: list[str] | None, empty_too: bool) -> bool:
    """Return True if a variable is not set or, with `empty_too`, if its value is empty or unknown."""
    if values is None:
        return True
    return empty_too and (not any(values) or bool(UNRESOLVED.fullmatch(values[0])))


def value_of(name: str, variables: Variables) -> str:
    """Return a variable's value as one text, or the marker for an unresolved value if it is not set."""
    return " ".join(variables.get(name, [unresolved(name)]))


def _command_output(command: str) -> str:
    """Return `.` as the output of `pwd`. Mark the output of any other command as unresolved."""
    return "." if command.strip() == "pwd" else unresolved()


def _calculate(text: str, variables: Variables) -> int | None:
    """Evaluate the whole-number arithmetic of `$((...))`. Return None if it is not supported or overflows."""

    def value(node: ast.expr) -> int:
        """Evaluate one node of the arithmetic. Raise an error if it is not supported or overflows."""
        match node:
            case ast.Constant(int(number)):
                result = number
            case ast.Name(name):
                result = int(variables[name][0])
            case ast.UnaryOp(ast.USub(), operand):
                result = -value(operand)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                result = int(_OPERATORS[type(sign)](value(left), value(right)))
            case _:
                raise ValueError
        if abs(result) >= _LARGEST_NUMBER:
            raise OverflowError
        return result

    try:
        return value(ast.parse(text.strip(), mode="eval").body) if len(text) < 200 else None
    except (SyntaxError, ValueError, LookupError, ArithmeticError):
        return None
