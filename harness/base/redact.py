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
_FIELDS_WITH_OWN_TERMS = frozenset(
    "event axis kind symptom status purpose conclusion outcome effect likeness ruling why role fate".split()  # noqa: SIM905
)
_FIELD = re.compile(r"[a-z_]+")
_FIELDS_QUOTING_SERVER = {"message", "excerpt", "detail", "signals", "stacks"}  # of a probe's outcome
_SHORTEST_IN_QUOTES, _SHORTEST_ALONE, _SHORTEST_ANYWHERE = 3, 4, 8  # a shorter value would match by chance

Pattern = tuple[str, re.Pattern[str], str]  # a secret as printed, where to mask it, and its `${NAME}`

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
    """Yield a name and a value for each secret that is part of a server's setting, such as a password in a URL.

    A secret with no name of its own is called AUTHORIZATION, PASSWORD or TOKEN, by where it stands or how it looks.
    """
    pairs = (match.group("flag", "name", "value") for match in _NAME_AND_VALUE.finditer(setting))
    yield from ((flag or name, value) for flag, name, value in pairs if is_secret(flag or name, value))
    yield from (
        ("AUTHORIZATION", value) for value in re.findall(r"(?i:authorization)\W{1,4}\w+ ([\w.~+/=-]+)", setting)
    )
    yield from (("PASSWORD", value) for value in _URL_PASSWORD.findall(setting))
    yield from (("TOKEN", setting[start:end]) for start, end in _token_spans(setting))


class Redactor:
    """Masks the secrets among the given (name, value) pairs, and text that looks like a secret."""

    def __init__(self, settings: Iterable[tuple[str, str]] = ()) -> None:
        """Learn the secrets among `settings`, which are the names and values of variables and flags.

        Each gets a reference, such as `${HF_TOKEN}`, that will stand in its place. Two names with one value share a
        reference, unless the value is ordinary, as a short word or a number is.
        """
        references: dict[str, str] = {}  # by value
        self._reference_by_setting: dict[tuple[str, str], str] = {}  # by a variable's name and value
        self._patterns: list[Pattern] = []
        self._output_only_patterns: list[Pattern] = []  # for the secrets that could be ordinary words
        for name, value in settings:
            is_masked_already = value.startswith("${")
            if not value or is_masked_already or not is_secret(name, value):
                continue
            variable = variable_for(name)
            is_ordinary = _is_ordinary(value)
            # One word may well be the value of two variables that have nothing to do with each other.
            identity = f"{variable}={value}" if is_ordinary else value
            reference = references.setdefault(identity, unused_reference(variable, set(references.values())))
            if (variable, value) not in self._reference_by_setting:
                self._reference_by_setting[variable, value] = reference
                self._add_patterns(variable, value, reference)
        # The longest secret is masked first, since it may contain another.
        self._patterns.sort(key=lambda pattern: -len(pattern[0]))

    def _add_patterns(self, variable: str, value: str, reference: str) -> None:
        """Add the patterns that replace the secret `value` of `variable` by its `reference`, such as `${HF_TOKEN}`.

        Most values are masked everywhere. One that could be an ordinary word is masked only next to its name, and in
        what a server prints.
        """
        if _is_ordinary(value):
            forms_and_patterns = [(value, _pattern_after_name(variable, value))]
            self._output_only_patterns += echoes_of(value, reference)
        else:
            forms_and_patterns = _printed_forms(value)
        self._patterns += [(form, re.compile(pattern), reference) for form, pattern in forms_and_patterns]

    def output(self, text: str) -> str:
        """Mask what a server has printed or answered."""
        return replaced(self.text(text), self._output_only_patterns)

    def outcome(self, data: Any, name: str = "") -> Any:
        """Return a copy of a probe's outcome, given as JSON-like data, with the fields that quote the server masked.

        This masks only the secrets that could be ordinary words, which `Redactor.data` leaves. `name` is the key that
        holds this part of the outcome.
        """
        if isinstance(data, dict):
            return {key: self.outcome(value, key) for key, value in data.items()}
        if isinstance(data, list):
            return [self.outcome(item, name) for item in data]
        if name in _FIELDS_QUOTING_SERVER and isinstance(data, str):
            return replaced(data, self._output_only_patterns)
        return data

    def text(self, text: str) -> str:
        """Return a log or a message with its secrets masked.

        A known secret becomes its `${NAME}`. A token of a well-known shape, any value after a name such as `password`,
        and the password in a URL become `***`.
        """
        text = self._mask_certain_secrets(text)
        # The names are searched in lower case. U+0130 is the one letter that would grow, and so shift the positions.
        lower = text.replace("\u0130", "I").lower()
        spans = [match.span(1) for pattern in _NAMED for match in pattern.finditer(lower)]
        return _masked(text, spans + [match.span(1) for match in _URL_PASSWORD.finditer(text)])

    def data(self, data: Any, name: str = "") -> Any:
        """Return a masked copy of JSON-like data that the user gave. `name` is the key or the flag that holds it.

        The value of a secret setting becomes its `${NAME}`. In other text, only known secrets and well-known shapes of
        tokens are masked, since a prompt may speak of passwords. Fields with crashladder's own terms stay as they are.
        """
        if isinstance(data, dict):
            return {self._masked_key(key): self.data(value, str(key)) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [self.data(item, flag) for flag, item in with_flags(data, name)]
        references = self._reference_by_setting
        if references and name and (reference := references.get((variable_for(name), str(data)))):
            return reference
        if isinstance(data, str) and name not in _FIELDS_WITH_OWN_TERMS:
            return self._mask_certain_secrets(data)
        return data

    def _masked_key(self, key: Any) -> Any:
        """Mask a key of a mapping, unless it looks like the name of a field."""
        return key if _FIELD.fullmatch(str(key)) else self.data(key)

    def _mask_certain_secrets(self, text: str) -> str:
        """Mask only the known secrets and the well-known shapes of tokens."""
        text = replaced(text, self._patterns)
        return _masked(text, list(_token_spans(text)))


def echoes_of(value: str, reference: str) -> list[Pattern]:
    """Return the patterns that replace a secret `value` by its `reference`, such as `${KEY}`, in a server's output.

    The shorter the value, the likelier it is to occur by chance. So a long one is masked anywhere, a shorter one only
    as a whole word, and a very short one only in quotes. Each pattern's first group is the text to keep before it.
    A value that any log may have, such as `error`, gets no pattern. The log must stay readable, and a mask would give
    the secret away.
    """
    if len(value) < _SHORTEST_IN_QUOTES or value == _LOOPBACK or is_common_word(value):
        return []
    if len(value) >= _SHORTEST_ANYWHERE:
        forms_and_patterns = _printed_forms(value)
    elif len(value) >= (SHORTEST_SECRET if value.isdigit() else _SHORTEST_ALONE):
        # Only as a whole word: with no letter or digit on either side, and not as the name in a `${NAME}`.
        forms_and_patterns = [(value, rf"()(?<![^\W_])(?<!\$\{{){re.escape(value)}(?![^\W_])")]
    else:
        # Only in quotes.
        forms_and_patterns = [(value, rf"""(['"]){re.escape(value)}(?=['"])""")]
    return [(form, re.compile(pattern), reference) for form, pattern in forms_and_patterns]


def replaced(text: str, patterns: Iterable[Pattern]) -> str:
    """Return a text in which each secret that one of the patterns finds is replaced by its `${NAME}`."""
    for form, pattern, reference in patterns:
        if form in text:  # a quick test, which spares most of the searches
            text = pattern.sub(rf"\g<1>{reference}", text)  # group 1 is the text before the secret, which stays
    return text


def with_flags(items: Iterable[Any], name: str) -> Iterator[tuple[str, Any]]:
    """Yield each item of a command line as `(flag, item)`, where `flag` is the one whose value the item is.

    Items before any flag get `name`. A flag itself gets "", and so do the items after one such as `--flag=value`.
    """
    for item in items:
        if isinstance(item, str) and item.startswith("--"):
            yield "", item
            name = "" if "=" in item else item  # with `=`, the flag has its value already
        else:
            yield name, item


def _token_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each secret in a text that its shape or its place gives away.

    Those are well-known tokens such as `hf_...`, and what follows `Bearer` or is a URL's password or key, unless that
    looks like an ordinary word.
    """
    if len(text) < 2 * SHORTEST_SECRET:  # too short for a secret and the text that marks it
        return
    yield from (match.span(1) for pattern in _TOKENS for match in pattern.finditer(text))
    for pattern in (_BEARER, _URL_PASSWORD, *_URL_PARAMETERS):
        yield from (match.span(1) for match in pattern.finditer(text) if not _is_word(match[1]))


def _masked(text: str, spans: list[tuple[int, int]]) -> str:
    """Return a text with `***` in place of each span, which is a start and an end. Overlapping spans get one mask."""
    pieces = []
    masked_up_to = 0
    for start, end in sorted(spans):
        if start >= masked_up_to:
            pieces += [text[masked_up_to:start], MASK]
        masked_up_to = max(masked_up_to, end)
    return "".join([*pieces, text[masked_up_to:]])


def _is_word(value: str) -> bool:
    """Return True if a value is so short, or so like a word or a small number, that any text may hold it."""
    return len(value) < SHORTEST_SECRET or bool(_WORD_OR_NUMBER.fullmatch(value))


def _is_ordinary(value: str) -> bool:
    """Return True if a value could stand in any scenario or launch without being a secret."""
    return _is_word(value) or value == _LOOPBACK


def _pattern_after_name(variable: str, value: str) -> str:
    """Return a regular expression for `value` where it follows its name, as in `--api-key x` or `API_KEY=x`.

    A PASSWORD is also found in a URL, after `://user:`. The one group is the text before the value.
    """
    name = variable.replace("_", "[-_]?")
    # `--name `, `name=` or `"name": `, and then perhaps the bracket of a list and an opening quote.
    before = rf"""(?i:--{name} |(?<![\w]){name}(?:['"]?=|['"]: ?))\[?['"]?"""
    in_url = r"|://[^/\s:@]{0,256}:" if variable == "PASSWORD" else ""
    return rf"({before}{in_url}){re.escape(value)}(?!\w)"


def _printed_forms(value: str) -> list[tuple[str, str]]:
    """Return each form in which a program may print a secret, with a regular expression that finds it anywhere.

    The forms are the value itself, its escapes for JSON, Python, a URL and a shell, and each of its lines that is not
    an ordinary word. Each expression starts with an empty group, since `replaced` keeps the first group's text.
    """
    if value.isdigit():  # a number has no escapes, and must not match inside a longer one
        return [(value, rf"()(?<!\d){value}(?!\d)")]
    encoded = (json.dumps(value)[1:-1], repr(value)[1:-1], quote(value, safe="", errors="replace"))
    lines = (line for line in value.splitlines() if not _is_ordinary(line.strip()))
    in_shell_quotes = value.replace("'", "'\"'\"'")
    forms = dict.fromkeys((value, *encoded, in_shell_quotes, *lines))
    # Text just after `${` is the name in a reference, and is not masked again.
    return [(form, rf"()(?<!\$\{{){re.escape(form)}") for form in forms]
