"""Masks tokens, keys and passwords in everything that is written or shown. What may be posted is narrower still.

A saved scenario must send what the run sent, so masking changes as little as it can. There are three kinds of secret:

- A known secret is the value of a variable or a flag with a secret's name. It becomes a reference such as
  `${HF_TOKEN}` wherever it stands. If it could be an ordinary word, it is masked in all that a server prints, and
  elsewhere only next to that name.
- A well-known shape of token is masked wherever it stands.
- Any value next to a secret's name is masked in a log or a message, but not in what the user gave: a prompt may well
  speak of passwords.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

from harness.base.credentials import SECRET_WORDS, SHORTEST_SECRET, is_secret, unused_reference, variable_for
from harness.base.vocabulary import is_common_word

MASK = "***"

_WORD_OR_NUMBER = re.compile(r"[A-Z]?[a-z]{1,14}|[A-Z]{1,14}|[a-z]{1,8}_[a-z]{1,8}|\d{1,7}")
_LOOPBACK = "127.0.0.1"
# The fields of a record that hold one of crashladder's own terms. A mask there would damage the record.
_TERMS = frozenset(
    "event axis kind symptom status purpose conclusion outcome effect likeness ruling why role fate".split()  # noqa: SIM905
)
_FIELD = re.compile(r"[a-z_]+")
_SERVERS_WORDS = {"message", "excerpt", "detail", "signals", "stacks"}  # the fields of an outcome that quote a server
_SHORTEST_IN_QUOTES, _SHORTEST_ALONE, _SHORTEST_ANYWHERE = 3, 4, 8  # a shorter value would match by chance

Pattern = tuple[str, re.Pattern[str], str]  # a text, where to mask it, and its reference

# Each pattern begins with fixed text, which lets `re` skip through a log quickly. Its group is the secret.
_TOKENS = [
    re.compile(rf"({start}(?<![A-Za-z0-9]{start}){rest})")
    for start, rest in {
        "hf_": r"[A-Za-z0-9]{20,}",
        "sk-": r"(?=[\w-]{0,60}?(?=[a-z]{0,11}[A-Z\d])[A-Za-z\d]{12})[\w-]{20,}",
        "nvapi-": r"[\w-]{20,}",
        "gh[pousr]_": r"\w{20,}",
        "github_pat_": r"\w{20,}",
        "AKIA": r"[A-Z0-9]{16}",
    }.items()
]
_URL_PASSWORD = re.compile(r"://[^/\s:@]{0,256}:(?!\$\{)([^/\s@]{1,1024})@")
_URL_PARAMETERS = [
    re.compile(
        rf"{start}(?i:(?:(?:access|api|auth|client|x-amz|x-amz-security|x-goog)[-_])?(?:{SECRET_WORDS}|sig|signature))=([\w.~%+/=-]+)"
    )
    for start in (r"\?", "&")
]
# As in a shell, a URL or JSON. It looks ahead, since one such pair may be the value of another.
_NAME_AND_VALUE = re.compile(
    r"""(?<![\w-])(?=(?:(?P<flag>--[\w-]{1,80}) +(?!-)|(?P<name>[\w-]{1,80})(?:=|['"]: ?))"""
    r"""['"]?(?!Basic |Bearer )(?P<value>[^\s&'"\[{][^\s&'"]{0,4096}))"""
)
_BEARER = re.compile(r"Bearer ((?=[\w.~+/=-]{0,19}\d|[\w.~+/=-]{20})[\w~+/=-](?:\.?[\w~+/=-])*)")
# These read lower case. The value follows a flag, an equals sign, or a quoted name or an option's name and a colon.
_VALUE = r"""\[?['"]?(?!none\b|true\b|false\b|null\b|\$\{)([^\s'",\])}&]+)"""
_NAMED = [
    re.compile(rf"""{name}(?:['"]?=|['"]: ?{more}){_VALUE}""")
    for name, more in {
        r"key(?:(?<=api[-_]key)|(?<=apikey)|(?<=secret[-_]key)|(?<=access[-_]key))": r"|: ?|(?<=--api[-_]key) ",
        r"token(?:(?<=hf[-_]token)|(?<=hub[-_]token)|(?<=auth[-_]token)|(?<=access[-_]token)|(?<=[?&]token))": (
            r"|: ?|(?<=--hf[-_]token) "
        ),
        "password": r"|(?<=[-_]password): ?",
        r"secret(?<=[-_]secret)": "",
    }.items()
]
_NAMED.append(re.compile(r"""authorization['"]?[=:] ?['"]?(?:basic|bearer) (?!\$\{)([\w.~+/=-]+)"""))


def secrets_inside(setting: str) -> Iterator[tuple[str, str]]:
    """Yield a name and a value for each secret that is part of a server's setting, such as a password in a URL."""
    named = (match.group("flag", "name", "value") for match in _NAME_AND_VALUE.finditer(setting))
    yield from ((flag or name, value) for flag, name, value in named if is_secret(flag or name, value))
    yield from (
        ("AUTHORIZATION", value) for value in re.findall(r"(?i:authorization)\W{1,4}\w+ ([\w.~+/=-]+)", setting)
    )
    yield from (("PASSWORD", value) for value in _URL_PASSWORD.findall(setting))
    yield from (("TOKEN", setting[start:end]) for start, end in _token_spans(setting))


class Redactor:
    """Masks the secrets among the given (name, value) pairs, and text that looks like a secret."""

    def __init__(self, settings: Iterable[tuple[str, str]] = ()) -> None:
        references: dict[str, str] = {}  # by value
        self._pairs: dict[tuple[str, str], str] = {}  # the reference for each variable's name and value
        self._patterns: list[Pattern] = []
        self._in_output: list[Pattern] = []  # for the secrets that could be ordinary words
        for name, value in settings:
            is_masked_already = value.startswith("${")
            if not value or is_masked_already or not is_secret(name, value):
                continue
            variable = variable_for(name)
            is_ordinary = _is_ordinary(value)
            # One word may well be the value of two variables that have nothing to do with each other.
            identity = f"{variable}={value}" if is_ordinary else value
            reference = references.setdefault(identity, unused_reference(variable, set(references.values())))
            if (variable, value) not in self._pairs:
                self._pairs[variable, value] = reference
                self._add_patterns(variable, value, reference)
        self._patterns.sort(key=lambda each: -len(each[0]))  # the longest first, since one may hold another

    def _add_patterns(self, variable: str, value: str, reference: str) -> None:
        """Learn where to mask a secret. One that could be an ordinary word is masked by its name and in output only."""
        if _is_ordinary(value):
            places = [(value, _next_to(variable, value))]
            self._in_output += echoes_of(value, reference)
        else:
            places = _anywhere(value)
        self._patterns += [(form, re.compile(pattern), reference) for form, pattern in places]

    def output(self, text: str) -> str:
        """Mask what a server has printed or answered."""
        return replaced(self.text(text), self._in_output)

    def outcome(self, data: Any, name: str = "") -> Any:
        """Mask what a server has said in the outcome of a probe, which is given as JSON-like data."""
        if isinstance(data, dict):
            return {key: self.outcome(value, key) for key, value in data.items()}
        if isinstance(data, list):
            return [self.outcome(item, name) for item in data]
        return replaced(data, self._in_output) if name in _SERVERS_WORDS and isinstance(data, str) else data

    def text(self, text: str) -> str:
        """Mask a log or a message."""
        text = self._exactly(text)
        lower = text.replace("\u0130", "I").lower()  # the one letter whose lower case is longer
        spans = [match.span(1) for pattern in _NAMED for match in pattern.finditer(lower)]
        return _masked(text, spans + [match.span(1) for match in _URL_PASSWORD.finditer(text)])

    def data(self, data: Any, name: str = "") -> Any:
        """Mask a copy of JSON-like data that the user gave. `name` is the key or the flag that holds it."""
        if isinstance(data, dict):
            return {self._key(key): self.data(value, str(key)) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [self.data(item, flag) for flag, item in with_flags(data, name)]
        if self._pairs and name and (reference := self._pairs.get((variable_for(name), str(data)))):
            return reference
        return self._exactly(data) if isinstance(data, str) and name not in _TERMS else data

    def _key(self, key: Any) -> Any:
        """Mask a key of a mapping, unless it looks like the name of a field."""
        return key if _FIELD.fullmatch(str(key)) else self.data(key)

    def _exactly(self, text: str) -> str:
        """Mask only the known secrets and the well-known shapes of tokens."""
        text = replaced(text, self._patterns)
        return _masked(text, list(_token_spans(text)))


def echoes_of(value: str, reference: str) -> list[Pattern]:
    """Return the patterns that find a value in a server's output.

    A word that any log may have, such as `error`, gets none. The log must stay readable, and a mask would give it away.
    """
    if len(value) < _SHORTEST_IN_QUOTES or value == _LOOPBACK or is_common_word(value):
        return []
    if len(value) >= _SHORTEST_ANYWHERE:
        places = _anywhere(value)
    elif len(value) >= (SHORTEST_SECRET if value.isdigit() else _SHORTEST_ALONE):
        # Only as a whole word.
        places = [(value, rf"()(?<![^\W_])(?<!\$\{{){re.escape(value)}(?![^\W_])")]
    else:
        # Only in quotes.
        places = [(value, rf"""(['"]){re.escape(value)}(?=['"])""")]
    return [(form, re.compile(pattern), reference) for form, pattern in places]


def replaced(text: str, patterns: Iterable[Pattern]) -> str:
    """Return a text in which each secret that one of the patterns finds is replaced by its `${NAME}`."""
    for form, pattern, reference in patterns:
        if form in text:
            text = pattern.sub(rf"\g<1>{reference}", text)
    return text


def with_flags(items: Iterable[Any], name: str) -> Iterator[tuple[str, Any]]:
    """Yield each item of a list with the last flag before it, or with `name` if there is none."""
    for item in items:
        if isinstance(item, str) and item.startswith("--"):
            yield "", item
            name = "" if "=" in item else item  # with `=`, the flag has its value already
        else:
            yield name, item


def _token_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the place of each token that its shape gives away."""
    if len(text) < 2 * SHORTEST_SECRET:
        return
    yield from (match.span(1) for pattern in _TOKENS for match in pattern.finditer(text))
    for pattern in (_BEARER, _URL_PASSWORD, *_URL_PARAMETERS):
        yield from (match.span(1) for match in pattern.finditer(text) if not _is_word(match[1]))


def _masked(text: str, spans: list[tuple[int, int]]) -> str:
    """Replace these parts of a text with the mask. They may overlap."""
    kept = []
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            kept += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*kept, text[done:]])


def _is_word(value: str) -> bool:
    """Return True if a value is so short, or so like a word or a small number, that any text may hold it."""
    return len(value) < SHORTEST_SECRET or bool(_WORD_OR_NUMBER.fullmatch(value))


def _is_ordinary(value: str) -> bool:
    """Return True if a value could stand in any scenario or launch without being a secret."""
    return _is_word(value) or value == _LOOPBACK


def _next_to(variable: str, value: str) -> str:
    """Return a pattern for a value that follows its name. The group is what comes before the value."""
    name = variable.replace("_", "[-_]?")
    before = rf"""(?i:--{name} |(?<![\w]){name}(?:['"]?=|['"]: ?))\[?['"]?"""
    in_url = r"|://[^/\s:@]{0,256}:" if variable == "PASSWORD" else ""
    return rf"({before}{in_url}){re.escape(value)}(?!\w)"


def _anywhere(value: str) -> list[tuple[str, str]]:
    """Return each form in which a program may print a value, with a pattern for it."""
    if value.isdigit():
        return [(value, rf"()(?<!\d){value}(?!\d)")]
    encoded = (json.dumps(value)[1:-1], repr(value)[1:-1], quote(value, safe="", errors="replace"))
    lines = (line for line in value.splitlines() if not _is_ordinary(line.strip()))
    forms = dict.fromkeys((value, *encoded, value.replace("'", "'\"'\"'"), *lines))
    return [(form, rf"()(?<!\$\{{){re.escape(form)}") for form in forms]
