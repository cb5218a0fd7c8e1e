"""Says what a release would make of a flag, a speculative setting or a variable that it does not have."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from harness.base.text import nearest
from harness.releases import facts
from harness.releases.facts import Behaviour, Facts, Sort
from harness.releases.history import SUCCESSORS

_RUNNER = "VLLM_USE_V2_MODEL_RUNNER"
_NEAR_FLAG = 0.7  # in similarity. Unrelated flags that start with enable- reach 0.6
_NEAR_VARIABLE = 0.9  # a plugin may have variables of its own, and those have much in common with vLLM's


@dataclass(frozen=True)
class Complaint:
    message: str
    ways_out: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.message}; {' or '.join(self.ways_out)}"


def about_flag(flag: str, release: Facts) -> Complaint | None:
    """Return what is wrong with giving a flag to a release of vLLM, with the ways to mend it, or None if it takes it.

    `flag` has no leading dashes. It may be a `--no-` form that does not exist, a flag of other releases, or misspelt.
    """
    if release.takes(flag):
        return None
    positive = flag.removeprefix("no-")
    if release.has(Sort.FLAG, positive):
        return Complaint(f"vLLM {release.release} has no way to turn --{positive} off", ("remove it",))
    if positive in facts.ever(Sort.FLAG):
        successor = (f"use --{SUCCESSORS[positive]}",) if positive in SUCCESSORS else ()
        return _of_other_releases(f"--{positive}", Sort.FLAG, positive, release, successor)
    similar = nearest(positive, release[Sort.FLAG], _NEAR_FLAG)
    return Complaint(
        f"vLLM {release.release} has no flag --{flag}", (f"write --{similar}" if similar else "remove it",)
    )


def about_speculative(config: Mapping[str, Any], release: Facts) -> Iterator[Complaint]:
    """Yield a complaint for each key of a speculative config, and for its method, that a release of vLLM lacks.

    It names a release that has it or, if none ever did, suggests a similar name.
    """
    to_check = [("key", Sort.SPECULATIVE_KEY, key) for key in config]
    method = config.get("method")
    if isinstance(method, str):
        to_check.append(("method", Sort.SPECULATIVE_METHOD, method))
    for noun, sort, name in to_check:
        names_in_release = release[sort]
        what = f"speculative {noun} {name}"
        if not names_in_release or name in names_in_release:  # the source of an early release does not list them
            continue
        if name in facts.ever(sort):
            yield _of_other_releases(f"the {what}", sort, name, release)
        else:
            similar = nearest(name, names_in_release)
            yield Complaint(f"vLLM {release.release} has no {what}", (f"write {similar}" if similar else "remove it",))


def about_refused_variables(env: Mapping[str, str], release: Facts) -> Iterator[Complaint]:
    """Yield each variable with which a release does not start."""
    refused = [name for name in env if release.has(Sort.REFUSED_VARIABLE, name)]
    if release.does(Behaviour.ONE_RUNNER) and env.get(_RUNNER, "1") != "1":
        refused.append(f"{_RUNNER}={env[_RUNNER]}")
    return (Complaint(f"vLLM {release.release} refuses {each}", ("remove it",)) for each in refused)


def about_variable(name: str, release: Facts) -> Complaint | None:
    """Return a complaint if a release ignores a VLLM_ variable that another release has, or that seems misspelt.

    Return None for any other variable. An unknown one may belong to a plugin.
    """
    if not name.startswith("VLLM_") or any(release.has(sort, name) for sort in (Sort.VARIABLE, Sort.REFUSED_VARIABLE)):
        return None
    message = f"vLLM {release.release} ignores {name}"
    if last_release_with_it := facts.last_with(Sort.VARIABLE, name):
        return Complaint(message, ("remove it", f"use vLLM {last_release_with_it.release}"))
    similar = nearest(name, release[Sort.VARIABLE], _NEAR_VARIABLE)
    return Complaint(message, (f"write {similar}",)) if similar else None


def _of_other_releases(what: str, sort: Sort, name: str, release: Facts, ways_out: tuple[str, ...] = ()) -> Complaint:
    """Return the complaint that `release` lacks a flag or another name that earlier or later releases have.

    It says which release to use instead. `what` is the name as the message words it. For a name that was removed,
    `ways_out` is the advice to give in place of "remove it".
    """
    releases_with_it = [each for each in facts.shipped().values() if each.has(sort, name)]
    if later := [each for each in releases_with_it if Version(each.release) > Version(release.release)]:
        return Complaint(f"vLLM {release.release} does not have {what} yet", (f"use vLLM {later[0].release} or later",))
    first_without = (facts.after(releases_with_it[-1]) or release).release
    ways_out = (*(ways_out or ("remove it",)), f"use vLLM {releases_with_it[-1].release}")
    return Complaint(f"vLLM {first_without} and later refuse {what}", ways_out)
