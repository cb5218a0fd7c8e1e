"""Parsers and field types for the values in a scenario: counts, switches, durations, text and JSON."""

import json
import re
import shlex
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from harness.base.decoding import require_text

_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_COUNT = re.compile(r"([+-]?(?:\d{1,3}(?:[,_ '\u00a0\u202f]\d{3})+|\d+))(\.\d+)? ?([kKmMgG]?)")
_LONGEST_NUMBER = 40  # characters
_SWITCHES = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*(ms|d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


def parse_count(value: Any) -> int:
    """Read a whole number such as 131072, 131,072 or 128K. The suffixes are vLLM's: k is 1000 and K is 1024."""
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    match = _COUNT.fullmatch(value.strip()) if isinstance(value, str) else None
    if match:
        whole, fraction, suffix = match.groups("")
        if len(value) > _LONGEST_NUMBER:
            raise ValueError(f"{shown(value)} is too large")
        if not suffix and len(fraction) == len(".000"):  # the dot may separate thousands
            raise ValueError(f"{value} is ambiguous; write the number without a dot")
        number = Decimal(re.sub(r"[^\d+-]", "", whole) + fraction) * _MULTIPLIERS[suffix]
        if number == int(number):
            return int(number)
    raise ValueError(f"expected a whole number such as 4096, 8k (8000) or 8K (8192), not {shown(value)}")


def parse_switch(value: Any) -> bool:
    """Read true/false, on/off, yes/no or 1/0 as a boolean."""
    word = str(value).strip().lower()
    if word not in {*_SWITCHES, "0", "1"}:
        raise ValueError(f"expected true or false, not {shown(value)}")
    return _SWITCHES.get(word, word == "1")


def parse_duration(value: Any) -> float:
    """Read a number of seconds, or a time with units such as 20m or 1h30m, as seconds."""
    text = str(value).strip().lower()
    if re.fullmatch(f"(?:{_DURATION_PART})+", text):
        return sum(float(number) * _seconds_in(unit) for number, unit in re.findall(_DURATION_PART, text))
    if re.fullmatch(r"-?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?", text):
        return float(text.replace(",", ""))
    raise ValueError(f"expected seconds, or a time such as 90s, 20m or 2h, not {shown(value)}")


def _seconds_in(unit: str) -> float:
    """Return the seconds in a unit of time, which is `ms` or starts with d, h, m or s."""
    return 0.001 if unit == "ms" else {"d": 86_400, "h": 3600, "m": 60, "s": 1}[unit[0]]


def as_text(value: Any) -> Any:
    """Turn a number or a boolean into text. Return any other value unchanged."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def as_words(value: Any) -> Any:
    """Split a command that is one string into words, as a shell would. Return any other value unchanged."""
    return shlex.split(value) if isinstance(value, str) else value


def as_list(value: Any) -> Any:
    """Put a single value into a list. Return a list or a tuple unchanged."""
    return value if isinstance(value, list | tuple) else [value]


def dig(data: Any, *keys: str) -> Any:
    """Return the value under `keys` in nested mappings, or None if it is not there."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def from_json(value: Any) -> Any:
    """Parse a string that starts like a JSON object, or like an array of strings or objects.

    Return any other value unchanged. Raise ValueError if a string starts so and is not valid JSON.
    """
    if not (isinstance(value, str) and re.match(r'\s*(\{\s*["\'}]|\[\s*["{])', value)):
        return value
    try:
        parsed = json.loads(value)
        require_text(parsed)
        return parsed
    except json.JSONDecodeError as error:
        raise ValueError(f"this is not valid JSON: {error.msg} at character {error.pos + 1}") from None
    except RecursionError:
        raise ValueError("this JSON is nested too deeply") from None


def tidy_option(name: str, value: Any) -> Any:
    """Return the value of a vLLM flag or config key, parsed by a guess from its `name`.

    JSON text is parsed, and a mapping is handled key by key. Text such as `on` becomes a boolean if the name starts
    like a switch's. Text such as `8k` becomes a number if the name ends like a count's. All else stays as it is.
    """
    value = from_json(value)
    if isinstance(value, dict):
        return {key: tidy_option(str(key), item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    words = re.split(r"[-_.]", name.lower())
    is_named_like_switch = words[0] in {"enable", "disable", "enforce", "trust", "use", "skip", "no", "async"}
    if is_named_like_switch and value.lower() in _SWITCHES:
        return parse_switch(value)
    is_named_like_count = words[-1] in {"len", "length", "tokens", "size", "bytes", "seqs", "embeddings", "max", "min"}
    return parse_count(value) if is_named_like_count and _COUNT.fullmatch(value) else value


def shown(value: Any) -> str:
    """Format a value for an error message, in at most 60 characters."""
    text = "nothing" if value is None else repr(as_text(value))
    return text if len(text) <= 60 else text[:57] + "..."


def _parse_percent(value: Any) -> Any:
    """Return 0.3 for "30%", and any other value as it is."""
    return float(value.removesuffix("%")) / 100 if isinstance(value, str) and value.endswith("%") else value


Share = Annotated[float, BeforeValidator(_parse_percent), Field(ge=0, le=1)]
Count = Annotated[int, BeforeValidator(parse_count), Field(ge=0)]
Positive = Annotated[int, BeforeValidator(parse_count), Field(ge=1)]
Switch = Annotated[bool, BeforeValidator(parse_switch)]
Duration = Annotated[float, BeforeValidator(parse_duration), Field(gt=0)]
Text = Annotated[str, BeforeValidator(as_text)]
Words = Annotated[tuple[Text, ...], BeforeValidator(as_words)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(as_list)]
Options = Annotated[dict[str, Any], BeforeValidator(lambda options: tidy_option("", options) or {})]
