"""Mends pasted shell text until a parser takes it as it was meant, one statement at a time.

A parser for bash refuses or misreads the usual damage: a space after a backslash, a comment among continued lines, a
lost backslash, JSON without its quotes, and a placeholder such as <model>.
"""

import re
import shlex
from contextlib import suppress

from tree_sitter import Node

from harness.importer import flags
from harness.importer.launch import Paste
from harness.importer.shell import UnreadableError, parse

PLACEHOLDER = re.compile(
    r"(?<!<)<[A-Za-z\d][\w ./:|-]{0,60}(?<! )(?<! \d)>|(?<!\$)\{[A-Za-z][\w-]*+(?: [\w-]++){1,5}\}"
)

_PIECE = re.compile(
    # A backslash on a command's last line ends it, if an empty line and another command follow.
    r"(?P<end>\n|\Z|\\[ \t]*+\n(?=[ \t]*+(?:\n[ \t]*+)++(?:curl|docker|podman|sleep|echo|export|kubectl) ))"
    r"|(?P<dropped>(?<=\S)\\\n(?=[^\s#-])|(?<!\S)#[^\n]*+)"
    r"|(?P<space>(?:\\{1,2}|(?<=\s)[`^])(?:[ \t]++#[^\n]*+|[ \t]*+)(?:\n|\Z)(?:[ \t]*+(?:#[^\n]*+)?\n)*+"
    r"|(?<=\s)\\[ \t]+|\\[ \t]+(?=--)|`#[^`\n]*`)"
    rf"|(?P<text>{PLACEHOLDER.pattern}|(?<=[A-Za-z])'(?=(?:s|t|d|m|ve|re|ll)[\s.,]))"
    r"""|(?P<json>\{(?=\s*+["'][\w.-]++["']\s*+:)|\[(?="[^"\n]*+"[,\]]))"""
    r"|\$(?P<name>[A-Za-z_]\w*+|\d)"
    r"""|\\.|\$'(?:[^'\\]|\\.)*+'|'[^']*+'|"(?:[^"\\]|\\.)*+"|(?P<unclosed>['"])|[\w/.=-]++|.""",
    re.S,
)
_OPENS = re.compile(r"(?:^|[;&|])\s*(?:if|for|while|until|case|function)\b|^\s*[({]|=\(|\(\)|(?:&&|[|({])\s*$")
_MAY_CLOSE = re.compile(r"\b(?:fi|done|esac)\b|(?<!\S)\}|\)")
_LONGEST_STATEMENT = 1000  # lines
_MORE_FLAGS = re.compile(r"(?:\n[ \t]*+(?:#[^\n]*+)?)++(?=--[A-Za-z]|-[a-zO]{1,3}[\s.=\d])")
_FLAG_THAT_NEEDS_VALUE = re.compile(
    r"-(?:[tpd]p|[sc]c|[qev])|--(?!enable|disable|no-|skip|use|trust)(?:[\w-]+\.[\w.]+|[\w-]*(?:config|len|size|parser"
    r"|dtype|backend|seqs|tokens|utilization|model|name|method|quantization|format|template|mode|bytes|port|host|seed"
    r"|revision|key|overrides|kwargs|prompt|dir|gb|gpus))"
)
_VALUE_LINE = re.compile(r"""\n[ \t]*+(?=['"]?\{|[^\s#`=-]\S*+[ \t]*+(?:-|\\|\n|\Z))""")
_BROKEN_FLAG = re.compile(r"--[\w.-]*[-_]")
_REST_OF_FLAG = re.compile(r"\n[ \t]*+(?=[a-z][\w.-]*+[\s=])")
_OTHER_COMMAND = re.compile(r"[\s$]*+(?:sudo )?(?:curl|wget|docker|podman|vllm|python[\d.]*|pip3?|uv|git|export|hf)\s")
# A line that starts with an image or a model, and has at most one more word before its flags.
_IMAGE_OR_MODEL_LINE = re.compile(
    r"\n[ \t]*+(?=[\w/$~][\w.@${}-]*+[/:][\w./:@${}-]++(?: +[^\s-]\S*+)?[ \t]*+(?:-|\\|\n|vllm |serve ))"
)
_SERVE_LINE = re.compile(r"\n[ \t]*+(?=vllm serve )")
_NEAR_CHARACTERS = 2000


def statement(text: str, start: int, paste: Paste) -> tuple[Node | None, int, bool]:
    """Parse the shell statement that starts at index `start`, with all its lines if it is an `if`, a loop or the like.

    Return its tree or None, the index after it, and whether a line was joined to one that had no backslash. Raise
    UnreadableError if a quote or a bracket in its first line is never closed.
    """
    source, first_end, first_joined = whole_line(text, start, paste)
    tree = parse(source, paste)
    end, joined = first_end, first_joined
    if tree is None and _OPENS.search(source):
        with suppress(UnreadableError):
            for count in range(_LONGEST_STATEMENT):
                if tree or end >= len(text):
                    break
                next_start = end
                more, end, also_joined = whole_line(text, next_start, paste)
                # Empty lines take the place of those that were joined, so that each command keeps its line's number.
                source += "\n" * (text.count("\n", start, next_start) - source.count("\n")) + more
                joined |= also_joined
                tree = parse(source, paste) if count < 3 or _MAY_CLOSE.search(more) else None
    return (tree, end, joined) if tree else (None, first_end, first_joined)


def as_plain_words(text: str, start: int, paste: Paste) -> Node | None:
    """Parse a line that is not valid shell, such as a command with a remark in brackets, with those as plain text."""
    source = whole_line(text, start, paste)[0].strip("|&<> ")
    source = re.sub(
        r"""('[^']*+'|"(?:[^"\\]|\\.)*+"|\\.|\$\([^()]*+\))|[()`<]""", lambda match: match[1] or f"\\{match[0]}", source
    )
    return parse(source, paste) or parse(f"\\{source}", paste)  # the backslash makes a keyword a plain word


def compose_words(text: str, paste: Paste) -> list[str]:
    """Split a command as Docker Compose does, where only quotes and spaces count."""
    words: list[str] = []
    at = 0
    while at < len(text):
        source, at, _ = whole_line(text, at, paste)
        words += shlex.split(source.removesuffix("\\"))
    return words


def whole_line(text: str, start: int, paste: Paste) -> tuple[str, int, bool]:
    """Return the line at index `start` and those that continue it, mended into one line without comments.

    Also return the index after them, and whether a line was joined to one that had no backslash.
    """
    source = ""
    joined = False
    at = start
    while piece := _PIECE.match(text, at):
        paste.count_toward_work_limit(1 + len(piece[0]) // 20)
        at = piece.end()
        if piece.lastgroup == "end":
            paste.count_toward_work_limit(len(source) // 20)
            words = re.split(r"&&|[;&|](?:\s|$)", source[-_NEAR_CHARACTERS * 5 :])[-1].split()
            if not (words and piece[0] == "\n" and (more := _continuation(words, text, piece.start()))):
                break
            at, breaks_a_word = more
            source += "" if breaks_a_word else " "
            joined = True
        elif piece.lastgroup == "json":
            at = _after_closing_bracket(text, piece.start(), paste)
            source += shlex.quote(text[piece.start() : at])
        elif piece.lastgroup == "unclosed":
            paste.count_toward_work_limit((len(text) - at) // 20)  # all the rest was searched for its end
            raise UnreadableError("a quote is never closed")
        else:
            # Without braces, the parser cuts `$A/b/$C` in the wrong place.
            mended = {"dropped": "", "space": " ", "text": shlex.quote(piece[0]), "name": f"${{{piece['name']}}}"}
            source += mended.get(piece.lastgroup or "", piece[0])
    return source, at, joined


def _after_closing_bracket(text: str, start: int, paste: Paste) -> int:
    depth = 0
    for bracket in re.compile(r"[{}]" if text[start] == "{" else r"[\[\]]").finditer(text, start):
        paste.count_toward_work_limit(1)
        depth += 1 if bracket[0] == text[start] else -1
        if not depth:
            return bracket.end()
    paste.count_toward_work_limit((len(text) - start) // 20)
    raise UnreadableError("a bracket is never closed")


def _continuation(words: list[str], text: str, at: int) -> tuple[int, bool] | None:
    """Guess whether a command goes on after the line break at index `at`, which has no backslash before it.

    It does if the next line starts with a flag, or has what the command still lacks, such as a flag's value. `words` is
    the command so far. Return None if it ends here. Otherwise return the index at which it goes on, and whether the
    break cuts its last word in two.
    """
    if more_flags := _MORE_FLAGS.match(text, at):
        return None if _starts_a_sentence(text, more_flags) else (more_flags.end(), False)
    serve = _SERVE_LINE.match(text, at)
    if serve and _ends_with_image(words):
        return serve.end(), False
    if _OTHER_COMMAND.match(text, at):
        return None
    missing_parts = (
        (_lacks_model(words), _IMAGE_OR_MODEL_LINE),
        (_BROKEN_FLAG.fullmatch(words[-1]), _REST_OF_FLAG),
        (_FLAG_THAT_NEEDS_VALUE.fullmatch(words[-1]), _VALUE_LINE),
    )
    for is_missing, next_line_pattern in missing_parts:
        match = next_line_pattern.match(text, at) if is_missing else None
        if match:
            return match.end(), next_line_pattern is _REST_OF_FLAG
    return None


def _starts_a_sentence(text: str, line_break: re.Match[str]) -> bool:
    """Return True if the flag after a line break is the start of prose, as in "--enforce-eager makes it go away".

    `line_break` is a match in `text` that ends where the flag starts. After an empty line, the sentence may be wrapped,
    so a following line of plain words is read with it.
    """
    start = line_break.end()
    line, next_line = f"{text[start : start + _NEAR_CHARACTERS]}\n".split("\n")[:2]
    if line.rstrip().endswith("\\"):
        return False
    is_wrapped_paragraph = "\n\n" in line_break[0] and re.fullmatch(r"[a-z]+ [a-z ]+\.?", next_line)
    return flags.is_sentence(f"{line} {next_line}" if is_wrapped_paragraph else line)


def _is_docker_run(words: list[str]) -> bool:
    """Return True if a command is `docker run` or `podman run`, perhaps after `sudo`."""
    return "run" in words[1:3] and not {"docker", "podman"}.isdisjoint(words[:2])


def _ends_with_image(words: list[str]) -> bool:
    """Return True if a command is a `docker run` that is not interactive, and whose last word is an image of vLLM."""
    is_interactive = {"-it", "-ti"} & set(words[:200])
    return _is_docker_run(words) and not is_interactive and bool(re.search(r"vllm[\w-]{0,40}:", words[-1]))


def _lacks_model(words: list[str]) -> bool:
    """Return True if a command ends with `serve`, or is a `docker run` with no --model so far."""
    if words[-1] == "serve":
        return True
    # Only the last 200 words are checked, so that a huge command stays quick to read.
    return _is_docker_run(words) and not any(word.startswith("--model") for word in words[-200:])
