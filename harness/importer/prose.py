"""Finds the words in a report's sentences that give a load or a symptom. What they mean is only ever a guess."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from harness.importer import captions
from harness.importer.commands import LAUNCH, SENDS
from harness.importer.launch import Paste
from harness.importer.text import line_at

LOG_LINE = re.compile(
    r"\b(?:INFO|WARNING|ERROR|DEBUG|CRITICAL)\b[ :]|pid=\d|\d%\||% Completed|KV cache usage"
    r"""|^\s*(?:\[rank\d|File ["/]|Traceback |frame #|[\^~]{3})"""
)
# An error's message, a program's usage, and the advice that PyTorch prints after an error, on lines of its own.
_MESSAGE = re.compile(r"^[^`]*Error:|\[--|For debugging consider passing|Set TORCH\w+=|try setting PYTORCH")
_ABOUT_ANOTHER_ISSUE = re.compile(
    r"(?i)\W*+(?:(?:possibly |likely )?(?:related|similar|see also)(?: issues?| to)?\W*+)?(?:(?:issue|pr)\W*+)?"
    r"(?:(?<=#)\d{3,6}\b|https://github\.com/\S+/(?:issues|pull)/)"
)
_WORDS = {"two": 2, "three": 3, "four": 4, "five": 5, "eight": 8, "ten": 10, "twenty": 20, "second": 2, "third": 3}
_WORDS |= {"few": 4, "several": 4, "multiple": 4, "multi": 4, "many": 16, "dozen": 50, "hundred": 300, "thousand": 2000}
_DIGITS = r"(?<![\w.,/-])\d{1,3}(?:,\d{3}|\d{0,4})(?:(?:\.\d)?k)?(?![.,]?\d)"
_N = rf"(?P<n>{_DIGITS}|\b(?:{'|'.join(_WORDS)}))(?:s of|\+| or more)?"
_LINK = r"(?:of|is|to|at|about|above|over|around|level|reaches|exceeds|longer than|more than|[=:>~])"
_IS = rf"[`*]{{0,2}}(?: ?{_LINK})* ?[`*]{{0,2}}"
_REQUESTS = r"(?:requests?|reqs|users?|clients?|streams?|threads?|connections?|queries|prompts|sessions|calls|workers)"
_TIME = r"(?P<unit>hours?|days?|min\w*)"
_TRAFFIC = r"(?:traffic|load|requests|serving|running|use|usage|uptime|operation|inference)\b"
_SECONDS_IN = {"m": 60, "h": 3600, "d": 86400}  # by a unit's first letter
_AT_ONCE = r"(?:concurrent|simultaneous|parallel)"
_TOGETHER = rf"(?:at once|at (?:a|the same) time|in parallel|in flight|{_AT_ONCE}ly)"
_OUTPUT = r"(?:outputs?|results?|answers?|responses?|repl(?:y|ies)|generations?|completions?|logprobs|content|text)"
_WRONG = r"(?:wrong|incorrect|inconsistent|different|differs?|unexpected|corrupt\w*|truncated|abnormal|missing|poor)"
# The ways to say each topic. The group `n` is its number. Words that a pattern takes are hidden from later ones.
_PATTERNS = {
    "duration": [
        rf"(?:after|for) (?:\w+ ){{0,2}}?(?:{_N}[ -]?)?{_TIME}(?= of (?:\S+ ){{0,3}}?{_TRAFFIC})",
        rf"after (?:running|serving) (?:for )?(?:\w+ ){{0,2}}?{_N}[ -]?{_TIME}",
    ],
    "concurrency": [
        rf"{_N} (?:{_AT_ONCE}(?: \w+)? {_REQUESTS}|concurrent\b|concurrency|in.flight)",
        rf"{_N} (?:\w+ )?{_REQUESTS} (?:\w+ ){{0,3}}{_TOGETHER}",
        rf"(?:concurrency|concurrent {_REQUESTS}|(?<![_-])batch.size|并发数?){_IS}{_N}",
        rf"{_AT_ONCE} {_REQUESTS}|concurrently|concurrency|under (?:\w+ )?load|(?:high|heavy) (?:load|traffic)",
        r"(?:stress|load).test|并发|压测",
    ],
    "rate": [rf"{_N} ?(?:qps|rps|req(?:uest)?s?(?:/s| per second))", rf"(?:qps|request.rate){_IS}{_N}"],
    "requests": [rf"{_N} (?:{_REQUESTS}|times)\b"],
    "turns": [rf"{_N}[ -]turns?\b"],
    "max_tokens": [
        rf"generat\w+{_IS}{_N} tokens",
        rf"(?:max_tokens|output length){_IS}{_N}\b",
        rf"{_N} (?:output|generated|new) tokens",
    ],
    "prompt_tokens": [
        rf"{_N}[ -](?:(?:input |prompt )?tokens?\b(?! ?/ ?s| per)|context|prompts?\b|input\b)",
        rf"(?:prompts?|inputs?|context|sequence)(?: ?_?len(?:gth)?s?)?{_IS}{_N}\b",
    ],
    "images": [
        rf"{_N}[ -](?:\w+ )?(?<!docker )(?:images|pictures|photos|image input)",
        r"(?:send|pass|upload|attach)\w* (?:an? |the )?(?:\w+ )?(?<!docker )(?:image|picture)",
        r"image[ _](?:inputs?|requests?|url)|图片",
        r"(?:multi-?modal|vision)\W{1,2}(?:\w+\W{1,2})?(?:traffic|requests?|inputs?|load)",
    ],
    "size": [r"\b(?P<n>\d{2,5}) ?[x*\u00d7] ?(?P<height>\d{2,5})\b"],
    "audio": [
        rf"{_N}[ -]?(?P<unit>s|sec\w*|min\w*)(?: long| of)? (?:audio|clip|wav|recording)",
        rf"(?:(?:audio|clip|wav|recording)s?(?: files?)?|file){_IS}{_N}[ -]?(?P<unit>s|sec\w*|min\w*)\b",
        r"audio (?:inputs?|files?|requests?)|transcri(?:be|ption)",
    ],
    "video": [r"\bvideos?\b(?! (?:card|mem|ram))|视频"],
    "route": [r"(?<![\w/])/(?:v\d/)?(?:realtime|responses|messages|rerank|score|classify|pooling|sleep|tokenize)\b"],
    "speculation": [r"\b(?:eagle-?3?|mtp|medusa|dflash|speculative decoding)\b"],
    "garbage": [
        r"garbage(?! coll)|gibberish|garbled|\bjunk\b|word salad|incoherent|mojibake",
        r"nonsens\w+|meaningless|!{4,}|exclamation (?:mark|point)s|repetiti(?:ve|ons?)(?![_ ]pen)",
        r"random (?:\w+ )?(?:characters|words|symbols|tokens)|乱码|重复",
        r"repeat\w* (?:forever|endless\w*|indefinitely|itself|the same (?:token|word|phrase|sentence|char))",
        rf"(?:empty|blank|repeat(?:ed|ing)|endless) (?:{_OUTPUT}|tokens?|words?|characters?)",
        rf"{_OUTPUT} (?:is|are) (?:always )?(?:empty|blank)",
    ],
    "wrong": [
        rf"{_WRONG} (?:\w+ )?{_OUTPUT}|{_OUTPUT} (?:\w+ ){{0,3}}{_WRONG}",
        r"non-?determinis\w+|not (?:reproducible|deterministic)|\baccuracy\b|\bNaNs?\b|准确率|精度",
        r"(?:gsm8k|mmlu|perplexity|scores?|quality) (?:\w+ ){0,2}(?:drop|degrad|f[ae]ll|regress|is (?:worse|lower))",
    ],
    "reply": [r"tool[ _-]?(?:call|us|choice)|parser|reasoning_content|structured.output|invalid json|finish_reason"],
    "hang": [r"\b(?:hang(?:s|ing|ed)?|hung|stuck|stall(?:s|ed)?|freez\w+|frozen|deadlock\w*|unresponsive)\b|卡住|卡死"],
    "crash": [r"\bcrash|\bdie[sd]\b|\bdead\b|\bkill(?:s|ed)\b|segfault|\bOOM|\bexits?\b|崩溃"],
}
_COMPILED = [(topic, re.compile(each, re.I)) for topic, patterns in _PATTERNS.items() for each in patterns]
_END_OF_CLAUSE = re.compile(
    r"[.!?;](?<!!!)\s|\((?=(?:\w+ )?(?:work|fine|fail|crash))|\b(?:but|however|while|whereas)\b", re.I
)
_DENIED = re.compile(r"(?:\b(?:not|no|never|without)|n't) (?:\w+ )?$", re.I)
_RUNNING = re.compile(r"Running: (\d{1,5}) reqs")  # in vLLM's statistics
_LONGEST_LINE = 3000  # characters that are read of a line
_MOST_CHARACTERS = 100_000  # of prose that are read. An issue on GitHub has at most 65,536


@dataclass(frozen=True)
class Cue:
    """Some words of a report, with what they seem to be about."""

    topic: str
    words: str
    line: int
    numbers: tuple[int, ...] = ()  # a time is in seconds
    works: bool = False  # the sentence seems to say that all is well with it


def is_printed(line: str) -> bool:
    """Return True if a program seems to have printed a line. A setting in it may be only advice."""
    return bool(LOG_LINE.search(line) or _MESSAGE.search(line))


def sentences(paste: Paste) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that a person wrote about this bug: prose, and comments in code."""
    room = _MOST_CHARACTERS
    for block in paste.blocks:
        for number, line in enumerate(block.lines, block.line):
            if block.is_code or number in paste.accounted or number in paste.python:
                line = f" {line}".partition(" # ")[2]
            line = line[:_LONGEST_LINE]
            if line.strip() and not (LOG_LINE.search(line) or _ABOUT_ANOTHER_ISSUE.match(line)):
                if (room := room - max(len(line), 50)) < 0:  # a short line takes time too
                    return
                yield number, re.sub(r"`[^`]*`|<img.*|\S*https?://\S*", _unless_prose, line)


def _unless_prose(span: re.Match[str]) -> str:
    is_quoted_words = span[0].startswith("`") and not (LAUNCH.search(span[0]) or SENDS.search(span[0]))
    return span[0] if is_quoted_words or "huggingface" in span[0] else " "


def clauses(line: str) -> list[str]:
    return _END_OF_CLAUSE.split(line)


def cues(paste: Paste) -> list[Cue]:
    """Return the words that give a load or a symptom by their lines, and then the most requests that a log shows."""
    found = []
    for number, line in sentences(paste):
        for clause in clauses(line):
            works = captions.claim_in(clause) == "works"
            as_written = clause
            for topic, pattern in _COMPILED:
                found += [
                    Cue(topic, as_written[match.start() : match.end()].strip(), number, _numbers(match), works)
                    for match in pattern.finditer(clause)
                    if not _DENIED.search(clause[max(0, match.start() - 30) : match.start()])
                ]
                clause = pattern.sub(lambda match: "_" * len(match[0]), clause)
    if running := max(_RUNNING.finditer(paste.text), key=lambda match: int(match[1]), default=None):
        line_number = line_at(paste.text, running.start())
        found += [Cue("concurrency", running[0], line_number, (int(running[1]),))] if int(running[1]) > 1 else []
    return found


def _numbers(match: re.Match[str]) -> tuple[int, ...]:
    groups = {name: text.lower().replace(",", "") for name, text in match.groupdict().items() if text}
    scale = _SECONDS_IN.get(groups.pop("unit", "")[:1], 1)
    return tuple(
        scale * (_WORDS.get(text) or int(float(text.removesuffix("k")) * (1000 if text.endswith("k") else 1)))
        for text in groups.values()
    )
