"""Formats values, counts and durations, and suggests corrections for misspelt names."""

import difflib
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

Quote = Callable[[str], str]  # formats, for example as code, text that comes from a log or a scenario


def show_value(item: Any) -> str:
    """Return a string as it is, a commit by its first 12 digits, and any other value as JSON."""
    if not isinstance(item, str):
        return json.dumps(item)
    return item[:12] if re.fullmatch(r"[0-9a-f]{40}", item) else item


def show_settings(variant: dict[str, Any]) -> str:
    """Format settings as `name=value, name=value`."""
    return ", ".join(f"{name}={show_value(item)}" for name, item in variant.items())


def show_duration(seconds: float) -> str:
    """Format a duration, such as `2.5 s`, `14 min` or `3 h 5 min`."""
    if seconds < 9.95:  # any more would be rounded to "10.0 s"
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 120 else f"{minutes // 60} h {minutes % 60} min"


def count_of(number: int, noun: str) -> str:
    """Format a number with its noun, such as `1 boot` or `2 boots`."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def nearest(word: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the name most similar to `word`, ignoring case, or None if no similarity reaches `cutoff`."""
    by_lower = {name.lower(): name for name in names}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[close[0]] if close else None


def unknown(what: str, word: str, names: Iterable[str]) -> str:
    """Return the message for a name that does not exist. It suggests the nearest name, or lists them all."""
    names = list(names)
    close = nearest(word, names)
    advice = f"did you mean {close!r}?" if close else f"the choices are {', '.join(names)}"
    return f"unknown {what} {word!r}; {advice}"


def shortened(text: str, most: int) -> str:
    """Return the first `most` characters of a text, with three dots if it had more."""
    return text if len(text) <= most else text[:most] + "..."


def word_set(words: str) -> frozenset[str]:
    """Return the words of a text. A long list of names is easier to read that way."""
    return frozenset(words.split())
