"""Values, counts and durations as text, and advice on misspelt names."""

import difflib
import json
from collections.abc import Callable, Iterable
from typing import Any

Quote = Callable[[str], str]  # sets off text that comes from a log or a scenario


def show_value(item: Any) -> str:
    return item if isinstance(item, str) else json.dumps(item)


def show_settings(variant: dict[str, Any]) -> str:
    return ", ".join(f"{name}={show_value(item)}" for name, item in variant.items())


def show_duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 120 else f"{minutes // 60} h {minutes % 60} min"


def count_of(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def nearest(word: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower = {name.lower(): name for name in names}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[close[0]] if close else None


def unknown(what: str, word: str, names: Iterable[str]) -> str:
    """The message for a name that does not exist, with the nearest one that does."""
    names = list(names)
    close = nearest(word, names)
    advice = f"did you mean {close!r}?" if close else f"the choices are {', '.join(names)}"
    return f"unknown {what} {word!r}; {advice}"
