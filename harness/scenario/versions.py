"""The values of `server.vllm`: a release, `nightly` or a commit. A ladder also takes `GOOD..BAD`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from packaging.version import Version

from harness.scenario.values import as_text, shown

AXIS = "vllm"
NIGHTLY = "nightly"
_RELEASE = re.compile(r"\d{1,3}(?:\.\d{1,3}){2,3}(?:rc\d{1,2})?(?:\.post\d)?")
_COMMIT = re.compile(r"[0-9a-f]{7,40}")
# A nightly image's tag names its commit, and so does the version that such a build reports.
_NAMES_COMMIT = re.compile(
    rf"nightly-(?P<in_tag>{_COMMIT.pattern})|\d[\w.]*\+g(?P<in_version>{_COMMIT.pattern})(?:\.(?:cu\d+|cpu))?"
)
_RANGE = re.compile(r"(\w[\w./+~^-]*?)\s*\.{2,3}\s*(\w[\w./+~^-]*)")


def parse(value: Any) -> str | None:
    """Return the standard spelling of a release, of `nightly` or of a commit. Raise ValueError for anything else.

    A nightly image's tag, or a version such as 0.1.dev1+g1234abc, gives the commit that it names.
    """
    if value is None:
        return None
    text = re.sub(r"^v(?=\d)", "", str(as_text(value)).strip().lower())
    if match := _NAMES_COMMIT.fullmatch(text):
        return match["in_tag"] or match["in_version"]
    if text == NIGHTLY or is_release(text) or is_commit(text):
        return text
    if re.fullmatch(r"\d+\.\d+", text):
        raise ValueError(f"write the whole number of the release, such as {text}.0")
    if is_range(value) or isinstance(value, list):
        raise ValueError("a server has one vLLM; to bisect several, put them under ladder.vllm")
    raise ValueError(f"expected a release such as 0.32.0, `nightly`, or 7 to 40 digits of a commit, not {shown(value)}")


def is_release(name: str) -> bool:
    return bool(_RELEASE.fullmatch(name))


def is_commit(name: str) -> bool:
    return bool(_COMMIT.fullmatch(name))


def is_range(value: Any) -> bool:
    return isinstance(value, str) and bool(_RANGE.fullmatch(value.strip()))


def parse_ladder(values: Sequence[Any]) -> list[str]:
    """Return the values of a ladder over `vllm` in standard spelling, without duplicates. Raises ValueError.

    Releases are sorted. A ladder with a commit keeps its order, and a range `GOOD..BAD` stays one value.
    """
    if any(map(is_range, values)):
        if len(values) > 1:
            raise ValueError("GOOD..BAD stands alone, with no other value beside it")
        return ["..".join(revisions(values))]
    if None in values:
        raise ValueError("one of its values is empty")
    names = list(dict.fromkeys(filter(None, map(parse, values))))
    return names if is_by_commits(names) else sorted(names, key=release_order)


def release_order(name: str) -> tuple[bool, Version]:
    """Return a key that sorts releases by their numbers, and `nightly` after them."""
    return name == NIGHTLY, Version("0" if name == NIGHTLY else name)


def is_by_commits(values: Sequence[str]) -> bool:
    """Return True if commits lie between these rungs, and False if releases do."""
    return any(is_range(value) or is_commit(value) for value in values)


def revisions(values: Sequence[str]) -> list[str]:
    """Return a ladder's rungs, with a range as its two ends. An end may be any name that git knows, such as HEAD~20."""
    match = _RANGE.fullmatch(values[0].strip())
    return [_standard(end) or end for end in match.groups()] if match else list(values)


def examples(values: Sequence[str]) -> list[str]:
    """Return a value of `server.vllm` for each rung, without asking git. `nightly` stands in for a branch."""
    return [_standard(name) or NIGHTLY for name in revisions(values)]


def _standard(name: str) -> str | None:
    """Return the standard spelling of a release, `nightly` or a commit, or None if `name` is none of those."""
    with suppress(ValueError):
        return parse(name)
    return None
