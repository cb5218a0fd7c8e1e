"""Masks tokens, keys and passwords in everything that is written or shown."""

import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

MASK = "***"

_SECRET_WORDS = "token|key|apikey|secret|password|passwd|credentials?|authorization"
_SECRET_NAME = re.compile(rf"(?:^|[-_])(?:{_SECRET_WORDS})$|(?:^|[-_])(?:secret|password)[-_]", re.I)
_SECRET_VARIABLE = re.compile(r"(?:^|_)(?:TOKENS?|KEYS?|SECRETS|PASS|PASSPHRASE|AUTH|HEADERS|COOKIES?)(?:_|$)")
# Names such as eos_token and sort_key look like the names of secrets, but are not.
_HARMLESS_NAME = re.compile(
    r"(?:bos|eos|pad|unk|mask|image|sort|cache|per)[-_](?:token|key)$|_(?:path|file|dir|sock)$", re.I
)
# Fields that hold one of a few fixed words, which must survive even if a password happens to be the same.
_FIXED_WORDS = {"event", "status", "purpose", "symptom", "kind", "conclusion"}

# Replacing a shorter value wherever it occurs would damage ordinary text. Such a value is still
# masked where it appears with its name.
_SHORTEST_SECRET = 6

_NAMED = r"(?:api[-_]?key|(?:hf|hub|auth|access)[-_]token|secret(?:[-_]access)?[-_]key|password)"
_BY_SHAPE = re.compile(
    rf"""
      \b(?:hf_[A-Za-z0-9]{{20,}} | (?:sk|nvapi)-[\w-]{{20,}} | gh[pousr]_\w{{20,}} | AKIA[A-Z0-9]{{16}})
    | (?P<bearer>\bBearer\ |(?i:authorization)[=:]\ ?Basic\ )[\w.~+/=-]{{{_SHORTEST_SECRET},}}
    | (?P<url>://[^/\s:@]+:)[^/\s@$]+(?=@)
    | (?P<name>(?i:{_NAMED})['"]?(?:=|:\ ?)\[?['"]?|--(?:api[-_]key|hf[-_]token)\ ['"]?)
      (?!None\b|True\b|False\b|null\b|\$\{{)[^\s'",\])}}]+
    """,
    re.VERBOSE,
)


def is_secret(name: str, value: str) -> bool:
    """Return True if the variable or flag `name`, with this value, holds a credential."""
    if _HARMLESS_NAME.search(name):
        return False
    # The looser names also fit settings such as MAX_TOKENS, whose values are numbers or short words.
    could_be = len(value) >= _SHORTEST_SECRET and not re.fullmatch(r"[\d.,]+[kKmM]?", value)
    return bool(_SECRET_NAME.search(name) or (could_be and _SECRET_VARIABLE.search(name)))


def reference(name: str) -> str:
    """Return the `${NAME}` that replaces a secret. A saved scenario reads its value from the environment."""
    return "${" + re.sub(r"\W", "_", name).upper() + "}"


class Redactor:
    """Masks the secrets among the given (name, value) pairs, and any text that looks like a secret."""

    def __init__(self, settings: Iterable[tuple[str, str]] = ()) -> None:
        forms: dict[str, str] = {}
        for name, value in settings:
            if is_secret(name, value) and len(value) >= _SHORTEST_SECRET and not value.startswith("${"):
                in_shell = value.replace("'", "'\"'\"'")
                encoded = (json.dumps(value)[1:-1], repr(value)[1:-1], quote(value, safe=""), in_shell)
                lines = [line for line in value.splitlines() if len(line) >= _SHORTEST_SECRET]
                for form in (value, *encoded, *lines):
                    forms.setdefault(form, reference(name))
        self._forms = sorted(forms.items(), key=lambda item: -len(item[0]))

    def text(self, text: str) -> str:
        """Return `text` with its secrets masked."""
        for form, stand_in in self._forms:
            text = text.replace(form, stand_in)
        return _BY_SHAPE.sub(lambda m: (m["bearer"] or m["url"] or m["name"] or "") + MASK, text)

    def data(self, data: Any, name: str = "") -> Any:
        """Return a copy of JSON-like data with its secrets masked. `name` is the key that holds the data."""
        if isinstance(data, dict):
            return {key: self.data(value, str(key)) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [self.data(item, name) for item in data]
        if isinstance(data, str) and name not in _FIXED_WORDS:
            masked = self.text(data)
            is_safe = masked.startswith("${") or not data or not is_secret(name, data)
            return masked if is_safe else reference(name)
        return data
