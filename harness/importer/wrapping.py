"""Detects a command that continues on the next line without a backslash."""

import re
from collections.abc import Iterator

from harness.importer import flags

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
_COMMENT_OR_STATEMENT = re.compile(
    r"\s*+(?:#|\w+\+?=|set --|echo |\[|.*(?:; fi|;;)\s*$)"
)  # its flags are accounted for
_NEAR_CHARACTERS = 2000


def continuation(words: list[str], text: str, at: int) -> tuple[int, bool] | None:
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


def nearby_flag_notes(text: str, start: int, end: int) -> Iterator[str]:
    """Yield a note for each line with flags just before or after a launch command, since it may belong to it.

    The command is `text[start:end]`. One line before it is read, and the lines after it up to an empty line or another
    command. Empty lines straight after the command are skipped if a flag follows them.
    """
    # A list of one line, or of none. The last piece of the split is the start of the line that the command is on.
    line_before = text[max(0, start - _NEAR_CHARACTERS) : start].split("\n")[-2:-1]
    text_after = text[end : end + _NEAR_CHARACTERS]
    text_after = text_after.lstrip() if text_after.lstrip().startswith("-") else text_after
    for lines in (line_before, text_after.split("\n")):
        for line in lines:
            if not line.strip() or _OTHER_COMMAND.match(line) or "vllm serve" in line:
                break
            flag_names = flags.named_in(line)
            if flag_names and not _COMMENT_OR_STATEMENT.match(line):
                yield f"a line next to the launch, with {flag_names}: it may or may not be part of it"
