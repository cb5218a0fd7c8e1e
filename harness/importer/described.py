"""Guesses the launch of a report that names a model and some settings, and never types the command."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from harness.importer import captions, flags, mending, prose
from harness.importer.commands import ENGINE_FLAG
from harness.importer.launch import Paste, PastedLaunch
from harness.importer.server import is_placeholder
from harness.importer.shell import UnreadableError

_NAME = r"(?P<model>[A-Za-z][\w-]{1,60}/(?=[\w.-]*[\d-])[A-Za-z][\w.-]{3,90}\w)(?![\w/:(]|\.\w)"
_NOT_A_MODEL = re.compile(
    r"(?i)(?-i:[A-Z\d]+/[A-Z\d]+$)|vllm(?:-project)?/|.*/vllm|.*\.(?:py|sh|md|ya?ml|jsonl?|txt|log|jinja|png|jpg|wav)$"
)
_LABELLED = re.compile(
    r"(?i)(?<!draft.)(?<!speculative.)(?:model(?:[ _-]?(?:name|id|path))?|pretrained)"
    rf"""[*"']{{0,2}} ?[:= |][ *`"'\[|]{{0,20}}(?:{_NAME}|(?P<folder>/[\w./-]{{3,200}}\w))"""
)
_MENTIONED = re.compile(rf"(?:huggingface\.co/(?!docs|datasets)|(?<![\w/.:~$-])){_NAME}")
_QUOTED = re.compile(rf"""["'](?=[^"']{{0,150}}\d[bB]\b){_NAME}["']""")  # in code, only a name with a size such as 8B
# With no organisation, a name needs a size too, as in Qwen3-32B.
_BARE = re.compile(r"(?<![\w/.-])(?P<model>[A-Za-z][\w.]{2,20}(?:-[\w.]{1,20}){0,4}?-\d[\d.]{0,4}[bB]\b(?:-[\w.]*\w)*)")
_FLAGS = re.compile(r"(?<![\w-])(?:--[a-z]|-[tpd]p\b)[^`]*")
_SETTING = re.compile(
    r"(?i)(?<![\w-])(?P<name>(?:[a-z]++[_ -]){0,3}[a-z]++)[*`]{0,2}(?: ?[=:]| *+\|)[ *`]{0,20}"
    r"""(?P<value>\{[^`]*\}|["']?[\w.]*\w)"""
)
_PARALLEL = re.compile(
    r"(?i)(?<![\w-])(?P<kind>[tpd])(?:p|(?:ensor|ipeline|ata)[ -]parallel(?:ism| size)?(?: of)?)"
    r" ?[=:]? ?(?P<size>\d{1,2})\b"
)
_VARIABLE = re.compile(r"(?<![\w$])(VLLM_[A-Z\d_]++)=[\"']?([\w./-]*\w)")
_NO_VALUE = re.compile(r"None|(?:args|self|config)\.[\w.]+|[\w.]+\.dtype|int|str|bool|float|Optional")  # in Python
_CALL_OF_TORCH = re.compile(r"torch\.\w+\(")  # its `dtype` is a tensor's
_OF_ANY_PROGRAM = {"model-name", "api-key", "served-model-name", "node-rank"}
_ONE_WORD_SETTINGS = {"dtype", "quantization"}
_MOST_LINES = 300


def model(paste: Paste) -> tuple[str, int] | None:
    """Return the model that a paste names, with its line. One that it calls the model comes before any other."""
    lines = [(number, line[:2000]) for number, line in enumerate(paste.text.split("\n"), 1) if "/" in line][:5000]
    code = {number for block in paste.blocks if block.is_code for number, _ in enumerate(block.lines, block.line)}
    lines = [(number, line) for number, line in lines if number not in code or not line.lstrip().startswith("#")]
    sentences = [(number, line) for number, line in prose.sentences(paste) if number not in code]
    for pattern, where in ((_LABELLED, lines), (_MENTIONED, sentences), (_QUOTED, lines), (_BARE, sentences)):
        for number, line in where:
            for match in pattern.finditer(line):
                name = match[match.lastgroup or 0]
                if not (_NOT_A_MODEL.match(name) or is_placeholder(name)) and captions.claim_in(line) != "works":
                    return name, number
    return None


def launch_of(paste: Paste, launch: PastedLaunch) -> None:
    """Give a launch each flag and variable that the paste names and does not call a remedy, as a guess."""
    lines = paste.text.split("\n")
    for number, text in list(_sources(paste))[:_MOST_LINES]:
        for clause in prose.clauses(text):
            variables = dict(_VARIABLE.findall(clause))
            taken = launch.guesses.keys() | _OF_ANY_PROGRAM
            settings = [each for each in _settings_in(clause, paste) if flags.full_name(each[0]) not in taken]
            if (variables or settings) and (
                captions.claim_in(clause) or captions.claim_about(lines, number)
            ) != "works":
                launch.env = variables | launch.env
                launch.words += [word for each in settings for word in each]
                names = [*variables, *(flags.full_name(each[0]).removeprefix("no-") for each in settings)]
                launch.guesses = dict.fromkeys(names, number) | launch.guesses


def other_setting(sentence: str, settings: dict[str, Any], paste: Paste) -> str | None:
    """Return a flag that a sentence names only with values that a launch's `settings` do not give it, or None."""
    matches: dict[str, bool] = {}
    for words in _settings_in(sentence[:2000], paste):
        for name, value in flags.read(PastedLaunch(0, words=words))[0].items():
            matches[name] = matches.get(name, False) or str(settings.get(name, value)) == str(value)
    return next((f"--{name}" for name, is_same in matches.items() if not is_same), None)


def _sources(paste: Paste) -> Iterator[tuple[int, str]]:
    """Yield the lines that may hold settings, and the commands of other programs that pass them on to vLLM."""
    for command in paste.commands:
        text = " ".join(f"'{word}'" if "{" in word else word for word in command.words)
        if ENGINE_FLAG.search(re.sub(r"(?<![\w-])(?=\w+=)", "--", text)):
            yield command.line, text
    for block in (each for each in paste.blocks if not each.is_collect_env):
        for number, line in enumerate(block.lines, block.line):
            is_read = (
                number in paste.accounted
                or prose.is_printed(line)
                or _CALL_OF_TORCH.search(line)
                or line.lstrip().startswith("# ")
            )
            if not is_read and re.search(r"(?i)--|=|_\w+\W*[:|]|len|parallel|dtype|quant|\b[tpd]p ?:? ?\d", line):
                yield number, line[:2000]


def _settings_in(text: str, paste: Paste) -> Iterator[list[str]]:
    """Yield the words of each flag of vLLM in a text, which may be written as `max_model_len=8192` or `TP2` too."""
    for span in _FLAGS.findall(text):
        with suppress(UnreadableError, ValueError):
            yield from flags.known_among(mending.compose_words(span, paste))
    text = _FLAGS.sub("", text)
    for match in _PARALLEL.finditer(text):
        yield [f"-{match['kind'].lower()}p", match["size"]]
    for match in _SETTING.finditer(text):
        parts = re.split("[_ -]", match["name"].lower())
        names = ("-".join(parts[at:]) for at in range(len(parts)))  # the words before the name may be prose
        name = next(
            (each for each in names if flags.is_known(each) and ("-" in each or each in _ONE_WORD_SETTINGS)), None
        )
        if name and not (_NO_VALUE.fullmatch(match["value"]) or match["value"].lower() == match["name"].lower()):
            yield [f"--{name}", match["value"].lstrip("\"'").removeprefix("torch.")]
