"""Converts the flags of other vLLM releases into the form that a scenario uses."""

from typing import Any

from harness.importer.launch import PastedLaunch
from harness.releases import facts
from harness.releases.builds import KnownBuild, of_image
from harness.releases.complaints import about_flag, about_speculative
from harness.releases.facts import Facts, Sort
from harness.releases.history import SEPARATE_SPECULATIVE, SUCCESSORS

# A flag that one of the last so many releases has is kept, since the report may well be about that release.
_RECENT_RELEASES = 8


def update(flags: dict[str, Any], launch: PastedLaunch) -> None:
    """Merge the separate speculative flags into --speculative-config, and deal with what vLLM has removed."""
    build = of_image(launch.image)
    _merge_speculative(flags, launch, build.facts)
    if flags.get("enable-chunked-prefill") is False and not build.facts.takes("no-enable-chunked-prefill"):
        flags["enable-chunked-prefill"] = ["False"]
    if not launch.image:  # with one, the flags are those that its vLLM accepts
        _drop_long_removed(flags, launch)
    launch.cautions += _about_removed(flags, build)


def _merge_speculative(flags: dict[str, Any], launch: PastedLaunch, release: Facts) -> None:
    """Move the separate speculative flags of old releases into --speculative-config, whose own keys win."""
    separate = {key: flags.pop(flag) for flag, key in SEPARATE_SPECULATIVE.items() if flag in flags}
    if separate.get("model") in ("[ngram]", "ngram", ["ngram"]):
        del separate["model"]
        separate = {"method": "ngram"} | separate
    whole = flags.get("speculative-config") or {}
    if separate and isinstance(whole, dict):
        flags["speculative-config"] = separate | whole
        launch.left_out += [
            f"the separate flag for {key}: --speculative-config sets it too" for key in separate if key in whole
        ]
        if not release.takes("speculative-config"):
            launch.cautions.append("this image is older than --speculative-config; give a newer one with --set image=")
    elif separate:
        launch.left_out.append(f"the separate speculative flags for {', '.join(separate)}")


def _drop_long_removed(flags: dict[str, Any], launch: PastedLaunch) -> None:
    """Drop the flags that no recent release has, and say what replaces them."""
    recent = list(facts.shipped().values())[-_RECENT_RELEASES:]
    for flag in list(flags):
        if flag not in facts.ever(Sort.FLAG) or any(each.has(Sort.FLAG, flag) for each in recent):
            continue
        value = flags.pop(flag)
        if (opposite := facts.inverse(flag)) and recent[-1].has(Sort.SWITCH, opposite):
            flags[opposite] = not value
            continue
        launch.left_out.append(f"--{flag}: current vLLM no longer has it")
        if flag in SUCCESSORS:
            launch.cautions.append(f"--{flag} changes how the model runs; write it with --{SUCCESSORS[flag]}")


def _about_removed(flags: dict[str, Any], build: KnownBuild) -> list[str]:
    """Return a caution for each flag and speculative method that an earlier release had, and this build lacks."""
    found = [about_flag(flag, build.facts) for flag in flags if flag in facts.ever(Sort.FLAG)]
    draft = flags.get("speculative-config")
    if isinstance(draft, dict):
        found += about_speculative(draft, build.facts)
    return [str(each) for each in found if each]
