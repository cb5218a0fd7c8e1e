"""Detects a command that continues on the next line without a backslash."""

import re
from collections.abc import Iterator

from harness.importer import flags

_MORE_FLAGS = re.compile(r"(?:\n[ \t]*+(?:#[^\n]*+)?)++(?=--[A-Za-z]|-[a-zO]{1,3}[\s.=\d])")
_NEEDS_VALUE = re.compile(
    r"-(?:[tpd]p|[sc]c|[qev])|--(?!enable|disable|no-|skip|use|trust)(?:[\w-]+\.[\w.]+|[\w-]*(?:config|len|size|parser"
    r"|dtype|backend|seqs|tokens|utilization|model|name|method|quantization|format|template|mode|bytes|port|host|seed"
    r"|revision|key|overrides|kwargs|prompt|dir|gb|gpus))"
)
_VALUE = re.compile(r"""\n[ \t]*+(?=['"]?\{|[^\s#`=-]\S*+[ \t]*+(?:-|\\|\n|\Z))""")
_BROKEN_FLAG = re.compile(r"--[\w.-]*[-_]")
_REST_OF_FLAG = re.compile(r"\n[ \t]*+(?=[a-z][\w.-]*+[\s=])")
_OTHER_COMMAND = re.compile(r"[\s$]*+(?:sudo )?(?:curl|wget|docker|podman|vllm|python[\d.]*|pip3?|uv|git|export|hf)\s")
# A line that starts with an image or a model, and has at most one more word before its flags.
_NAME_LINE = re.compile(
    r"\n[ \t]*+(?=[\w/$~][\w.@${}-]*+[/:][\w./:@${}-]++(?: +[^\s-]\S*+)?[ \t]*+(?:-|\\|\n|vllm |serve ))"
)
_SERVE_LINE = re.compile(r"\n[ \t]*+(?=vllm serve )")
_OWN_LINE = re.compile(r"\s*+(?:#|\w+\+?=|set --|echo |\[|.*(?:; fi|;;)\s*$)")  # its flags are accounted for
_NEAR = 2000  # characters


def continuation(words: list[str], text: str, at: int) -> tuple[int, bool] | None:
    """Return the index at which a command continues after the line break at `at`, or None if it ends there.

    The second item is True if the break is in the middle of the last of `words`, the command so far.
    """
    word = words[-1]
    if match := _MORE_FLAGS.match(text, at):
        line, after = f"{text[match.end() : match.end() + _NEAR]}\n".split("\n")[:2]
        continued = line.rstrip().endswith("\\")
        if "\n\n" in match[0] and re.fullmatch(r"[a-z]+ [a-z ]+\.?", after):  # a paragraph of its own
            line += f" {after}"
        return (match.end(), False) if continued or not flags.is_sentence(line) else None
    in_docker = "run" in words[1:3] and not {"docker", "podman"}.isdisjoint(words[:2])
    follows_image = in_docker and re.search(r"vllm[\w-]{0,40}:", word) and not {"-it", "-ti"} & set(words[:200])
    if follows_image and (match := _SERVE_LINE.match(text, at)):
        return match.end(), False
    if _OTHER_COMMAND.match(text, at):
        return None
    lacks_model = word == "serve" or (in_docker and not any(each.startswith("--model") for each in words[-200:]))
    if lacks_model and (match := _NAME_LINE.match(text, at)):
        return match.end(), False
    if _BROKEN_FLAG.fullmatch(word) and (match := _REST_OF_FLAG.match(text, at)):
        return match.end(), True
    if _NEEDS_VALUE.fullmatch(word) and (match := _VALUE.match(text, at)):
        return match.end(), False
    return None


def nearby_flag_notes(text: str, start: int, end: int) -> Iterator[str]:
    """Yield a note for each line with flags that is next to the command between `start` and `end`."""
    before = text[max(0, start - _NEAR) : start].split("\n")[-2:-1]
    after = text[end : end + _NEAR]
    after = after.lstrip() if after.lstrip().startswith("-") else after
    for lines in (before, after.split("\n")):
        for line in lines:
            if not line.strip() or _OTHER_COMMAND.match(line) or "vllm serve" in line:
                break
            if not _OWN_LINE.match(line) and (names := flags.named_in(line)):
                yield f"a line next to the launch, with {names}: it may or may not be part of it"
