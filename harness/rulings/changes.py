"""What is known to differ between two servers, as they ran. If nothing does, a failure that has gone was luck."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.base.terms import Conclusion
from harness.records.environment import Environment
from harness.scenario.schema import Server
from harness.scenario.values import dig

_NAME_A_BUILD = {"vllm", "image"}


@dataclass(frozen=True)
class Ran:
    """What is known of a server that ran."""

    environment: Environment | None
    resolved: Mapping[str, Any]
    settings: Server | None = None


def differences(before: Ran, after: Ran) -> list[str]:
    """Name each setting, and each part of the build, that differs. What either side does not know is no difference."""
    old = before.environment or Environment()
    new = after.environment or Environment()
    parts: list[tuple[str, object, object]] = [
        ("version", before.resolved.get("vllm"), after.resolved.get("vllm")),
        ("image", old.digest, new.digest),
        ("commit", old.vllm and old.commit, new.vllm and new.commit),  # that of a checkout shows in its files
        ("installed files", old.installed, new.installed),
    ]
    for one, other in zip(old.models, new.models, strict=False):
        parts += [(f"{one.role} model", one.revision, other.revision), (f"{one.role} model", one.limit, other.limit)]
    found = _settings(before, after) + [name for name, was, now in parts if was and now and was != now]
    if before.environment and after.environment and list(old.patches.values()) != list(new.patches.values()):
        found.append("patch")
    return list(dict.fromkeys(found))


def _settings(before: Ran, after: Ran) -> list[str]:
    """Name the settings that differ. A patch goes by its content, and two names may be those of one build."""
    if before.settings is None or after.settings is None:
        return []
    old = before.environment or Environment()
    new = after.environment or Environment()
    is_one_build = (old.digest and old.digest == new.digest) or (old.commit and old.commit == new.commit)
    ignored = {"patch", *(_NAME_A_BUILD if is_one_build else ())}
    return [name for name, value in before.settings if name not in ignored and value != getattr(after.settings, name)]


@dataclass(frozen=True)
class Setting:
    """Where a scenario ran, and what it said then. What is not known is empty."""

    hardware: str
    scenario: Mapping[str, Any] | None


def must_be_fixed(failed: Setting, now: Setting) -> bool:
    """Return True if a run that does not meet an earlier failure has to show a fix, and may claim one.

    It need not on other hardware. Nor once someone has dealt with it, by writing that no failure is expected.
    """
    if failed.hardware and now.hardware and failed.hardware != now.hardware:
        return False
    old, new = (dig(each.scenario, "expect") or [] for each in (failed, now))
    is_explicit = any(dig(item, "conclusion") == Conclusion.NO_FAILURE for item in (*old, *new))
    return not (failed.scenario and now.scenario and old != new and is_explicit)
