"""What is known to differ between two servers, as they ran. If nothing does, a failure that has gone was luck."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.base.terms import Conclusion
from harness.records.environment import Environment
from harness.scenario.schema import Server
from harness.scenario.values import dig

MEND_NOTHING = ("sanitize", "gpu_paths")  # these settings of a server only show a fault, or hide it
_SETTINGS_THAT_NAME_A_BUILD = {"vllm", "image"}


@dataclass(frozen=True)
class Ran:
    """What is known of a server that ran."""

    environment: Environment | None
    resolved: Mapping[str, Any]
    settings: Server | None = None


def differences(before: Ran, after: Ran) -> list[str]:
    """Return the names of all that is known to differ between two servers: settings, build, models and patches.

    A part that is unknown for either server does not count as a difference.
    """
    old = before.environment or Environment()
    new = after.environment or Environment()
    parts: list[tuple[str, object, object]] = [
        ("version", before.resolved.get("vllm"), after.resolved.get("vllm")),
        ("image", old.digest, new.digest),
        # Only for a build that `server.vllm` names. A change in a checkout shows in its installed files.
        ("commit", old.vllm and old.commit, new.vllm and new.commit),
        ("installed files", old.installed, new.installed),
    ]
    for old_model, new_model in zip(old.models, new.models, strict=False):
        parts += [
            (f"{old_model.role} model", old_model.revision, new_model.revision),
            (f"{old_model.role} model", old_model.limit, new_model.limit),
        ]
    changed = _changed_settings(before, after) + [name for name, was, now in parts if was and now and was != now]
    if before.environment and after.environment and list(old.patches.values()) != list(new.patches.values()):
        changed.append("patch")
    return list(dict.fromkeys(changed))


def _changed_settings(before: Ran, after: Ran) -> list[str]:
    """Return the names of the server settings that differ, or none if those of either server are unknown.

    `patch` is left out, since patches are compared by their content elsewhere, and so is what mends nothing.
    `vllm` and `image` are left out if both servers had the same digest or commit, since two names can mean one
    build.
    """
    if before.settings is None or after.settings is None:
        return []
    old = before.environment or Environment()
    new = after.environment or Environment()
    is_one_build = (old.digest and old.digest == new.digest) or (old.commit and old.commit == new.commit)
    ignored = {"patch", *MEND_NOTHING, *(_SETTINGS_THAT_NAME_A_BUILD if is_one_build else ())}
    return [name for name, value in before.settings if name not in ignored and value != getattr(after.settings, name)]


@dataclass(frozen=True)
class Setting:
    """Where a scenario ran, and what it said then. What is not known is empty."""

    hardware: str
    scenario: Mapping[str, Any] | None


def must_be_fixed(failed: Setting, now: Setting) -> bool:
    """Return True if a run that does not meet an earlier failure is to be judged as a possible fix of it.

    `failed` and `now` have the hardware and the scenario of the earlier run and of this one. Return False on other
    hardware. Also return False if `expect` has been edited, and its old or new form says `no-failure`: someone has then
    dealt with the failure.
    """
    if failed.hardware and now.hardware and failed.hardware != now.hardware:
        return False
    old_expect, new_expect = (dig(each.scenario, "expect") or [] for each in (failed, now))
    says_no_failure = any(dig(item, "conclusion") == Conclusion.NO_FAILURE for item in (*old_expect, *new_expect))
    expect_was_edited = failed.scenario and now.scenario and old_expect != new_expect
    return not (expect_was_edited and says_no_failure)
