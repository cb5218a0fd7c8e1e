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
    """Return what is wrong with a flag, as it is spelt without its dashes, or None if the release takes it."""
    if release.takes(flag):
        return None
    positive = flag.removeprefix("no-")
    if release.has(Sort.FLAG, positive):
        return Complaint(f"vLLM {release.release} has no way to turn --{positive} off", ("remove it",))
    if positive in facts.ever(Sort.FLAG):
        successor = (f"use --{SUCCESSORS[positive]}",) if positive in SUCCESSORS else ()
        return _of_other_releases(f"--{positive}", Sort.FLAG, positive, release, successor)
    close = nearest(positive, release[Sort.FLAG], _NEAR_FLAG)
    return Complaint(f"vLLM {release.release} has no flag --{flag}", (f"write --{close}" if close else "remove it",))


def about_speculative(config: Mapping[str, Any], release: Facts) -> Iterator[Complaint]:
    """Yield what is wrong with the method and the keys of a speculative config."""
    named = [("key", Sort.SPECULATIVE_KEY, key) for key in config]
    method = config.get("method")
    if isinstance(method, str):
        named.append(("method", Sort.SPECULATIVE_METHOD, method))
    for noun, sort, name in named:
        real = release[sort]
        what = f"speculative {noun} {name}"
        if not real or name in real:  # the source of an early release does not list them
            continue
        if name in facts.ever(sort):
            yield _of_other_releases(f"the {what}", sort, name, release)
        else:
            close = nearest(name, real)
            yield Complaint(f"vLLM {release.release} has no {what}", (f"write {close}" if close else "remove it",))


def about_refused_variables(env: Mapping[str, str], release: Facts) -> Iterator[Complaint]:
    """Yield each variable with which a release does not start."""
    refused = [name for name in env if release.has(Sort.REFUSED_VARIABLE, name)]
    if release.does(Behaviour.ONE_RUNNER) and env.get(_RUNNER, "1") != "1":
        refused.append(f"{_RUNNER}={env[_RUNNER]}")
    return (Complaint(f"vLLM {release.release} refuses {each}", ("remove it",)) for each in refused)


def about_variable(name: str, release: Facts) -> Complaint | None:
    """Return why a variable that looks like one of vLLM's has no effect, or None if it may have one."""
    if not name.startswith("VLLM_") or any(release.has(sort, name) for sort in (Sort.VARIABLE, Sort.REFUSED_VARIABLE)):
        return None
    ignores = f"vLLM {release.release} ignores {name}"
    if last := facts.last_with(Sort.VARIABLE, name):
        return Complaint(ignores, ("remove it", f"use vLLM {last.release}"))
    close = nearest(name, release[Sort.VARIABLE], _NEAR_VARIABLE)
    return Complaint(ignores, (f"write {close}",)) if close else None


def _of_other_releases(what: str, sort: Sort, name: str, release: Facts, ways_out: tuple[str, ...] = ()) -> Complaint:
    """Return the complaint about a name that only earlier or later releases have."""
    having = [each for each in facts.shipped().values() if each.has(sort, name)]
    if later := [each for each in having if Version(each.release) > Version(release.release)]:
        return Complaint(f"vLLM {release.release} does not have {what} yet", (f"use vLLM {later[0].release} or later",))
    first_without = (facts.after(having[-1]) or release).release
    ways_out = (*(ways_out or ("remove it",)), f"use vLLM {having[-1].release}")
    return Complaint(f"vLLM {first_without} and later refuse {what}", ways_out)
