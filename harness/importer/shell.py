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

ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)(?P<appends>\+?)=")
DECLARATIONS = {"export", "declare", "local", "readonly", "typeset"}
PLACEHOLDER = re.compile(r"<[A-Za-z\d][\w ./:|-]{0,60}(?<! )>")

_MAX_NESTING = 16
_KEYWORDS = {"if", "elif", "while", "until", "then", "else", "do", "{"}  # a command follows each with no separator
_SEPARATOR = re.compile(r";;|&&|\|\||\(\)|[;&|()]")
_SIGN_IN_TEST = re.compile(r"&&|\|\||[()<>]|(?<==~ )[^\s\"']+")  # inside [[ ]], these are words
_COMPOSE_DOLLAR = re.compile(r"\$(?=[$A-Za-z_]|\{[A-Za-z_]\w*+[}:?+-])")  # compose leaves any other $ for the shell
_LINE_CONTINUATION = re.compile(
    r"(?:\\{1,2}|(?<=\s)[`^])(?:[ \t]++#[^\n]*+|[ \t]*+)(?:\n|\Z)(?:[ \t]*+(?:#[^\n]*+)?\n)*+"
    r"|(?<=\s)\\[ \t]+|\\[ \t]+(?=--)|`#[^`\n]*`"
)
# A backslash on a command's last line, where an empty line and another command follow.
_BACKSLASH_AT_COMMAND_END = re.compile(
    r"\\[ \t]*+\n[ \t]*+(?=(?:\n[ \t]*+)++(?:curl|docker|podman|sleep|echo|export|kubectl) )"
)
_BREAK_IN_WORD = re.compile(r"\\\n(?=[^\s#-])")
_REDIRECTION = re.compile(r"(?:\d?>>?|&>>?|\d?<{1,3}-?)(?:&[\d-]|&?[ \t]*[^\s;&|]*)")
_BARE_JSON = re.compile(r"""\{\s*["']|\["[^"\n]*"[,\]]""")
_ORDINARY_CHARACTERS = re.compile(r"""[^\s\\'"$`;&|<>(){\[]+""")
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
    """Reads shell text, starting from the index `position` and advancing it."""

    text: str
    variables: Variables
    paste: Paste
    position: int = 0
    depth: int = 0
    literal: bool = False  # as compose splits a command: only quotes and spaces count
    joined: bool = False  # whether a line was joined to a line that had no backslash
    separator: str = ""  # what ended the last command, such as && or ;;

    def commands(self) -> Iterator[list[str]]:
        """Yield the words of each command in one line of shell text and in the lines that continue it.

        A keyword such as `then` is yielded as a command of its own. Comments and redirections are skipped. At each
        yield, `self.separator` is what ended the command, such as `&&`. A command's variables are filled in only after
        the caller has handled the previous command, so that it sees that one's assignments.
        """
        words: list[str] = []
        while self.position < len(self.text):
            char = self.text[self.position]
            if self._consume(_BACKSLASH_AT_COMMAND_END) or char == "\n":
                if not self._join_next_line(words):
                    break
            elif self._consume(_LINE_CONTINUATION):
                continue
            elif char.isspace():
                self.position += 1
            elif char == "#":
                self._skip_comment()
            elif (condition_words := self._words_of_condition(words)) is not None:
                words += condition_words
            elif self._is_at(PLACEHOLDER) or not self._consume(_REDIRECTION):  # <your-model> is no redirection
                self.separator = self._consume(_SEPARATOR)
                if not self.separator:
                    words += self._argument(words)
                if self.separator or (len(words) == 1 and words[0] in _KEYWORDS):
                    yield words
                    words = []
        self.position += 1  # past the line break that ended the last command
        self.separator = ""
        yield words

    def _join_next_line(self, words: list[str]) -> bool:
        """At a line break with no backslash, move to the next line if it seems to continue the command.

        Return whether it does. `words` is the command so far. If the break cuts its last word in two, that word is
        completed in place.
        """
        if not (words and (continuation := wrapping.continuation(words, self.text, self.position))):
            return False
        self.paste.count_toward_work_limit(20)
        self.joined = True
        self.position, breaks_a_word = continuation
        if breaks_a_word:
            words[-1] += "".join(self._word())
        return True

    def _words_of_condition(self, before: list[str]) -> list[str] | None:
        """Read the next part of a shell condition, or return None if the scanner is not in one.

        `before` has the command's words so far. Inside `[[ ]]` the next word is read, and a sign such as `&&` counts as
        a word. `(( ))` is true unless its result is 0, so it is returned as the command `test RESULT -ne 0`.
        """
        in_double_brackets = "[[" in before[:2] and before[-1] != "]]"
        if in_double_brackets:
            sign = self._consume(_SIGN_IN_TEST)
            return [sign] if sign else self._word(split=False)
        if not before and self.text.startswith("((", self.position):
            number = _calculate(self._expanded(self._bracketed("(", ")")), self.variables)
            return ["test", unresolved() if number is None else str(number), "-ne", "0"]
        return None

    def words(self, until: str = "") -> list[str]:
        """Read and return all the words up to the end of the text, across lines and without comments.

        With `until`, a closing bracket, stop after that. Raise UnreadableError if it never comes.
        """
        words: list[str] = []
        while self.position < len(self.text):
            char = self.text[self.position]
            if self._consume(_LINE_CONTINUATION):
                continue
            if char == "#":
                self._skip_comment()
            elif char.isspace() or char == until:
                self.position += 1
                if char == until:
                    return words
            else:
                words += self._word()
        if until:
            raise UnreadableError("a bracket is never closed")
        return words

    def interpolated(self, compose: bool = False) -> str:
        """Return the rest of the text with its variables filled in and its quotes kept, as a here-document does.

        `$$` becomes `$`. With `compose`, only the forms of `$` that Docker Compose knows are filled in.
        """
        parts = []
        while dollar := (_COMPOSE_DOLLAR if compose else re.compile(r"\$")).search(self.text, self.position):
            parts.append(self.text[self.position : dollar.start()])
            self.position = dollar.start()
            is_escaped = self._consume(re.compile(r"\$\$"))
            parts.append("$" if is_escaped else " ".join(self._expansion()))
        return "".join(parts) + self.text[self.position :]

    def _is_at(self, pattern: re.Pattern[str]) -> bool:
        """Return True if `pattern` matches at the current position."""
        return pattern.match(self.text, self.position) is not None

    def _consume(self, pattern: re.Pattern[str]) -> str:
        """Advance past a match of `pattern` and return it. Return an empty string if there is no match."""
        match = pattern.match(self.text, self.position)
        self.position = match.end() if match else self.position
        return match[0] if match else ""

    def _skip_comment(self) -> None:
        self._consume(re.compile(r"[^\n]*"))

    def _argument(self, before: list[str]) -> list[str]:
        """Read the next word of a command whose earlier words are `before`, and return the words that it expands to.

        An array assignment, `A=(x y)` or `A+=(x y)`, is stored at once, and becomes the shell's empty command `:`.
        """
        assignment = ASSIGNMENT.match(self.text, self.position)
        if assignment and self.text.startswith("(", assignment.end()):
            self.position = assignment.end() + 1
            earlier = self.variables.get(assignment["name"], []) if assignment["appends"] else []
            self.paste.count_toward_work_limit(len(earlier))
            self.variables[assignment["name"]] = earlier + self.words(until=")")
            return [":"]
        # Only the last three words are checked, so that a long command stays quick to read.
        precedes_program = all(word in DECLARATIONS or ASSIGNMENT.match(word) for word in before[-3:])
        # As in a shell, `A=$B` before the program stays one word, even if B has spaces.
        return self._word(split=not (assignment and precedes_program))

    def _word(self, split: bool = True) -> list[str]:
        """Read one word as it is written, and return the words that the shell makes of it, which it calls fields.

        A variable may expand to no field or to several. With `split`, spaces in an unquoted variable separate fields.
        """
        start = self.position
        fields: list[str | None] = [None]  # None is a field that has no text yet, unlike ''
        while self.position < len(self.text) and (pieces := self._word_part(start, split)) is not None:
            if pieces and pieces[0] is not None:
                fields[-1] = (fields[-1] or "") + pieces[0]
            fields.extend(pieces[1:])  # only the first piece continues the current field
        self.paste.count_toward_work_limit(self.position - start)
        return [field for field in fields if field is not None]

    def _word_part(self, start: int, split: bool) -> Sequence[str | None] | None:
        """Read the next part of a shell word, such as a quoted text or a variable. Return None at the end of the word.

        The first item returned continues the word, and each further item starts a new one, as in `"${ARRAY[@]}"`.
        `start` is the index at which the word began. With `split`, spaces in an unquoted variable separate words.
        """
        char = self.text[self.position]
        if plain := self._consume(_ORDINARY_CHARACTERS) or self._consume(PLACEHOLDER) or self._consume(_APOSTROPHE):
            return [plain]
        is_operator = char in ";&|<>()" and not self.literal and self.position > start
        if char.isspace() or is_operator:
            return None
        if self._is_at(_LINE_CONTINUATION):
            # A backslash and a line break in the middle of a word add nothing to it. Any other such break ends it.
            return [] if self._consume(_BREAK_IN_WORD) else None
        if char == "\\":
            self.position += 2  # past the backslash and the character that it escapes
            return [self.text[self.position - 1 : self.position]]
        if char == "'":
            return [self._quoted_until("'")]
        if char == '"':
            return self._double_quoted()
        if self._is_at(_BARE_JSON):  # JSON that has lost its outer quotes stays one word
            closer = "}" if char == "{" else "]"
            return [char + self._bracketed(char, closer) + closer]
        if char in "$`" and not self.literal:
            return self._unquoted_expansion(split)
        self.position += 1
        return [char]

    def _unquoted_expansion(self, split: bool) -> Sequence[str | None]:
        """Read `$'...'`, a variable or a command substitution outside quotes, and return its value as pieces of words.

        With `split`, the value is cut at spaces. None stands for the empty piece beside a leading or trailing space.
        """
        if self.text.startswith("$'", self.position):
            if not (quoted := self._consume(re.compile(r"\$'(?:[^'\\]|\\.)*+'", re.S))):
                raise UnreadableError("a quote is never closed")
            return [re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), quoted[2:-1])]
        value = " ".join(self._expansion())
        return [piece or None for piece in re.split(r"\s+", value)] if split else [value]

    def _quoted_until(self, closer: str) -> str:
        """Advance past a quoted text that ends at `closer`, and return it without its quotes."""
        start = self.position + 1
        end = self.text.find(closer, self.position + 1)
        if end < 0:
            raise UnreadableError("a quote is never closed")
        self.position = end + 1
        return self.text[start:end]

    def _bracketed(self, opener: str, closer: str) -> str:
        """Advance past a pair of matching brackets, and return the text between them."""
        start = self.position + 1
        depth = 0
        for match in re.compile(f"[\\{opener}\\{closer}]").finditer(self.text, self.position):
            depth += 1 if match[0] == opener else -1
            if not depth:
                self.position = match.end()
                return self.text[start : match.start()]
        raise UnreadableError("a bracket is never closed")

    def _double_quoted(self) -> list[str]:
        """Read a shell text in double quotes, fill in its variables, and return the words that it becomes.

        That is usually one word, but `"${ARRAY[@]}"` gives one for each item, and so none for an empty array.
        """
        words = [""]
        array_was_empty = False
        self.position += 1
        while self.position < len(self.text):
            if self._consume(re.compile('"')):
                return [] if array_was_empty and words == [""] else words
            if escape := self._consume(re.compile(r'\\(?:[$`"\\]|[ \t]*\n)')):
                words[-1] += escape[1:].strip()  # an escaped line break adds nothing
            elif self.text[self.position] in "$`" and not self.literal:
                values = self._expansion()
                array_was_empty = not values
                words[-1] += "".join(values[:1])
                words += values[1:]
            else:
                words[-1] += self._consume(re.compile(r'.[^"\\$`]*', re.S))
        raise UnreadableError("a quote is never closed")

    def _expansion(self) -> list[str]:
        """Read `$NAME`, `${...}`, `$((arithmetic))`, `$(command)` or a command in backticks, and return its values.

        Only an array has several values or none. No command is run: a value that is not known is a marker.
        """
        if self.text[self.position] == "`":
            values = [_command_output(self._quoted_until("`"))]
        elif self._consume(re.compile(r"\$(?=\()")):
            inner = self._bracketed("(", ")")
            number = _calculate(self._expanded(inner), self.variables) if inner.startswith("(") else None
            values = [_command_output(inner) if number is None else str(number)]
        elif self._consume(re.compile(r"\$(?=\{)")):
            values = self._parameter(self._bracketed("{", "}"))
        else:
            self.position += 1
            name = self._consume(_NAME)
            values = self._parameter(name) if name else ["$"]
        self.paste.count_toward_work_limit(sum(len(value) + 1 for value in values))
        return values

    def _expanded(self, text: str) -> str:
        """Return a nested text, such as the default in `${A:-$B}`, with its variables filled in."""
        self.paste.count_toward_work_limit(len(text))
        if self.depth > _MAX_NESTING:
            raise UnreadableError("its variables are nested too deeply")
        return Scanner(text, self.variables, self.paste, depth=self.depth + 1).interpolated()

    def _parameter(self, text: str) -> list[str]:
        """Return the values of the shell expression `${text}`, or a marker if it is not set or not supported.

        It may be a name, an item of an array, a count such as `${#A[@]}`, a name with a default, or `${A,,}`, which is
        A in lower case. `$PWD` becomes `.` unless the paste sets it.
        """
        if count := re.fullmatch(r"#(?:(?P<array>\w+)\[[@*]\])?", text):
            return [str(len(self.variables.get(count["array"] or "@", [])))]  # `$#` counts the script's arguments
        match = _PARAMETER.fullmatch(text)
        if not match:
            return [unresolved()]
        name, index, colon, sign, other, to_lower_case = match.groups()
        values = self._values(name, index)
        if values and to_lower_case:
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
        """Return the values of a shell variable, or None if it is not set. `index` is what stands in `${name[index]}`.

        Each variable is stored as a list, and the script's arguments under the name `@`. As a name or an index, `@`
        gives all the items, and `*` gives them joined. Otherwise one item is returned, by default the first.
        """
        self.paste.use(name)  # notes for the user any change to it by a branch that was undone
        if re.fullmatch(r"[1-9]", name):  # $1 to $9
            return self.variables.get("@", [])[int(name) - 1 :][:1] or None
        values = self.variables.get("@", []) if name in {"@", "*"} else self.variables.get(name)
        if not values or "@" in (index, name):
            return values
        if "*" in (index, name):
            return [" ".join(values)]
        return values[int(index or 0) :][:1]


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
    """Evaluate the whole-number arithmetic of `$((...))`. Return None if it is too long, not supported or overflows."""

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
