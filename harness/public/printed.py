"""The settings that a server prints of itself. It may have got them from a config file, an image or the shell."""

import re
from collections.abc import Callable

from harness.base.credentials import suggests_secret
from harness.base.fingerprints import is_loopback, is_odd
from harness.base.listed import is_listed_option
from harness.base.redact import MASK
from harness.base.vocabulary import is_common
from harness.public.hidden import Hidden
from harness.public.settings import Settings

_ARGUMENTS = re.compile(r"(?m)(?:non-default args: |args: Namespace\().*")
# In the `repr` of vLLM's arguments: a name, or else a text or a number that belongs to the last name.
_NAME_OR_VALUE = re.compile(
    r"""'(?P<key>[^']*)': |(?<!\w)(?P<field>\w++)=|(?P<quote>['"])(?P<text>(?:\\.|(?!(?P=quote)).)*+)(?P=quote)?"""
    r"|(?<![\w.])(?P<number>\d{4,})"
)
_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)")
_VARIABLES_HEADING = "Environment Variables"


def without_unlisted_arguments(log: str, hidden: Hidden) -> str:
    """Return a log in which vLLM's list of its arguments has only the values that a launch would show."""
    return _ARGUMENTS.sub(lambda line: _public_arguments_line(line[0], hidden), log)


def _public_arguments_line(line: str, hidden: Hidden) -> str:
    """Return a log line that prints vLLM's arguments, with the public form of each value in it."""
    name = ""

    def public(match: re.Match[str]) -> str:
        """Return a match with the public form of its value. Remember a key, since it names the values after it."""
        nonlocal name
        name = match["key"] or match["field"] or name
        value = match["text"] or match["number"]
        return match[0].replace(value, _public_value(name, value, hidden)) if value else match[0]

    return _NAME_OR_VALUE.sub(public, line)


def _public_value(name: str, value: str, hidden: Hidden) -> str:
    """Return the public form of the value that a server logged for its argument `name`.

    It stays if it is already masked, or if the option is listed as safe to post. A secret is hidden behind a `${NAME}`.
    A number, a common word, a loopback address and a value that is posted elsewhere stay too. Any other value gets a
    `${NAME}` if it is odd enough to be recognised, and is then hidden in all other text. Otherwise it is only masked
    here.
    """
    if value.startswith(("${", MASK)) or is_listed_option(name):
        return value
    if suggests_secret(name):
        return hidden.hide(name, value)
    if value.replace(".", "", 1).isdecimal() or hidden.is_shown(value) or is_common(value) or is_loopback(value):
        return value
    return hidden.hide(name, value) if is_odd(value) else MASK


def without_unlisted_variables(printed: str, settings: Settings, scrub: Callable[[str], str]) -> str:
    """Return the public form of what `python -m vllm.collect_env` has printed.

    Each environment variable at its end is shown or hidden as in a launch, and other lines of that section are dropped,
    apart from its rules and blank lines. `scrub` then takes private text out of the whole.
    """
    facts, heading, variables = printed.partition(_VARIABLES_HEADING)
    # conda lists a version such as 12.4.5.8 in a column of its own, where it looks like an address.
    lines = [re.sub(r"^(\[conda\] \S+) +(?=\d)", r"\1==", line) for line in facts.split("\n")]
    lines[-1] += heading  # `partition` took it out
    for line in variables.split("\n")[1:]:  # the first piece is the end of the heading's own line
        if variable := _VARIABLE.fullmatch(line):
            name, value = variable.groups()
            lines.append(f"{name}={settings.variable(name, value)}")
        elif not line.strip("= "):
            lines.append(line)
    return scrub("\n".join(lines))
