"""The facts of each release of vLLM, which `make facts` derives from its source.

`facts.jsonl` has a line for each release, oldest first, with the names that it added and those that it removed.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, cached_property
from pathlib import Path

from packaging.version import InvalidVersion, Version

FILE = Path(__file__).with_name("facts.jsonl")
_INVERSE = {"enable": "disable", "disable": "enable"}
_UNTAGGED = (0, 1)  # what a build from a checkout without tags calls itself


class Sort(StrEnum):
    """A sort of name that a release has."""

    FLAG = "flag"  # of `vllm serve`, without its dashes
    SWITCH = "switch"  # a flag that also has a `--no-` form
    SHORT_FLAG = "short-flag"  # such as tp=tensor-parallel-size
    VARIABLE = "variable"
    REFUSED_VARIABLE = "refused-variable"  # it does not start while one is set
    SPECULATIVE_KEY = "speculative-key"
    SPECULATIVE_METHOD = "speculative-method"
    MODEL_CLASS = "model-class"
    METRIC = "metric"
    ROUTE = "route"
    DEFAULT = "default"  # such as cuda=cu132
    IMAGE = "image"  # a CUDA version, other than the default, for which the release has an image
    NIGHTLY_IMAGE = "nightly-image"
    BEHAVIOUR = "behaviour"


class Behaviour(StrEnum):
    """A way in which some releases behave, and others do not."""

    PAIRS_SWITCHES = "pairs-switches"  # --disable-x turns --enable-x off, and the other way round
    YARN_IS_UNSCALED = "yarn-is-unscaled"  # YaRN's factor does not multiply a model's limit
    DRAFTS_APART = "drafts-apart"  # DFlash and DSpark keep none of the token budget back
    FITS_SHORT_DRAFT = "fits-short-draft"  # a short draft's table is enlarged, or max_model_len is lowered to it
    ROPE_REACHES_DRAFT = "rope-reaches-draft"  # the RoPE keys of --hf-overrides also change the draft
    ONE_RUNNER = "one-runner"  # it has only the V2 model runner


Name = tuple[Sort, str]


@dataclass(frozen=True)
class Facts:
    """What one release has."""

    release: str
    names: frozenset[Name]

    def __getitem__(self, sort: Sort) -> set[str]:
        return {name for its_sort, name in self.names if its_sort == sort}

    def has(self, sort: Sort, name: str) -> bool:
        return (sort, name) in self.names

    def does(self, behaviour: Behaviour) -> bool:
        return self.has(Sort.BEHAVIOUR, behaviour)

    def default(self, setting: str) -> str | None:
        """Return the default of a setting, or None if the source does not give it."""
        return dict(each.split("=") for each in self[Sort.DEFAULT]).get(setting)

    @cached_property
    def spellings(self) -> frozenset[str]:
        """Every unabbreviated flag that the release takes, without its leading dashes.

        That includes the `no-x` of each switch and, in the releases that pair them, `disable-x` for `enable-x`.
        """
        switches = self[Sort.SWITCH]
        inverses = filter(None, map(inverse, switches)) if self.does(Behaviour.PAIRS_SWITCHES) else ()
        return frozenset({*self[Sort.FLAG], *(f"no-{each}" for each in switches), *inverses})

    def takes(self, flag: str) -> bool:
        """Return True if the release takes a flag. Its parser also takes the start of one, if no other starts so."""
        return flag in self.spellings or sum(each.startswith(flag) for each in self.spellings) == 1


def inverse(flag: str) -> str | None:
    """Return `disable-x` for `enable-x` and the other way round, and None for any other flag."""
    verb, _, rest = flag.partition("-")
    return f"{_INVERSE[verb]}-{rest}" if verb in _INVERSE and rest else None


@cache
def shipped() -> Mapping[str, Facts]:
    """Return the facts of each release of vLLM that crashladder knows, by version, oldest first.

    Each line of the file has only the names that a release added and removed.
    """
    by_version = {}
    names = frozenset[Name]()
    for line in map(json.loads, FILE.read_text().splitlines()):
        names = (names | _names_in(line["added"])) - _names_in(line["removed"])
        by_version[line["release"]] = Facts(line["release"], names)
    return by_version


def as_text(releases: Iterable[Facts]) -> str:
    """Return the content of `facts.jsonl`: a line for each release, oldest first, with what it added and removed."""
    lines = []
    previous_names = frozenset[Name]()
    for each in sorted(releases, key=lambda each: Version(each.release)):
        changes = {"added": _by_sort(each.names - previous_names), "removed": _by_sort(previous_names - each.names)}
        lines.append(json.dumps({"release": each.release, **changes}) + "\n")
        previous_names = each.names
    return "".join(lines)


def _names_in(by_sort: Mapping[str, str]) -> set[Name]:
    return {(Sort(sort), name) for sort, names in by_sort.items() for name in names.split()}


def _by_sort(names: frozenset[Name]) -> dict[str, str]:
    listed = {sort.value: " ".join(sorted(Facts("", names)[sort])) for sort in Sort}
    return {sort: names for sort, names in listed.items() if names}


def newest() -> Facts:
    """Return the facts of the newest release that is known."""
    return list(shipped().values())[-1]


@cache
def of_version(version: str | None) -> Facts | None:
    """Return the facts for a version of vLLM: those of the newest known release that is not later, or else the oldest.

    A suffix such as `rc1` or `.dev5` is ignored. Return None if the text is no version, or is the 0.1 that a build from
    a checkout without tags reports.
    """
    try:
        parsed = Version(version or "")
    except InvalidVersion:
        return None
    if parsed.release[:2] == _UNTAGGED:
        return None
    known = list(shipped().values())
    return next((each for each in reversed(known) if Version(each.release).release <= parsed.release), known[0])


def after(facts: Facts) -> Facts | None:
    """Return the next release after this one, or None for the newest."""
    return next((each for each in shipped().values() if Version(each.release) > Version(facts.release)), None)


@cache
def ever(sort: Sort) -> frozenset[str]:
    """Return the names of one sort that any release has had."""
    names = frozenset[Name]().union(*(each.names for each in shipped().values()))
    return frozenset(Facts("", names)[sort])


@cache
def short_flags() -> Mapping[str, str]:
    """Return the flag that each short form stands for."""
    return dict(each.split("=") for each in ever(Sort.SHORT_FLAG))


def last_with(sort: Sort, name: str) -> Facts | None:
    """Return the newest release that has a name, or None if none does."""
    return next((each for each in reversed(list(shipped().values())) if each.has(sort, name)), None)


def first_that(behaviour: Behaviour) -> Facts:
    """Return the oldest release that behaves in this way."""
    return next(each for each in shipped().values() if each.does(behaviour))


def lists_images(release: Facts) -> bool:
    """Return True if a release is recent enough for its source to say which images it has."""
    first = next(each for each in shipped().values() if each[Sort.IMAGE])
    return Version(release.release) >= Version(first.release)


def surely_has(version: str | None, flag: str) -> bool:
    """Return True if a build of vLLM that reports this version certainly has a flag.

    A development build or a candidate of the release that added the flag may be older than the flag, and gives False.
    """
    release = of_version(version)
    if release is None or not release.has(Sort.FLAG, flag):
        return False
    first_with_flag = next(each for each in shipped().values() if each.has(Sort.FLAG, flag))
    return Version(version or "") >= Version(first_with_flag.release)
