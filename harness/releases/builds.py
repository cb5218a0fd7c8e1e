"""Which release's facts describe a build, and how sure that is."""

import re
from dataclasses import dataclass

from harness.releases import facts
from harness.releases.facts import Behaviour, Facts

_OFFICIAL = re.compile(r"(?:docker://)?(?:docker\.io/)?vllm/vllm-openai(?:-cpu|-rocm)?:(?P<tag>[\w.-]+)(?:@.*)?")
_RELEASE_TAG = re.compile(r"vllm[^:]*:v(0\.\d{1,3}\.\d{1,3}(?:\.\d|\.post\d|rc\d{1,2})?)\b")
_OF_TODAY = re.compile(r"(?:\w+-)?nightly.*|latest.*")


@dataclass(frozen=True)
class KnownBuild:
    """What can be said of a build of vLLM before it has started."""

    facts: Facts  # of its release, of the last one before it, or else of the newest
    is_stock: bool = False  # it is exactly that release, as vLLM's makers publish it
    is_identified: bool = False  # if not, it may be of any age

    def surely_does(self, behaviour: Behaviour) -> bool:
        return self.is_identified and self.facts.does(behaviour)


def unknown() -> KnownBuild:
    """Return a build of which nothing is known."""
    return KnownBuild(facts.newest())


def of_name(name: str) -> KnownBuild:
    """Return what is known of the official build with this name: a release number, `nightly` or a commit.

    A nightly or a commit is taken to be like the newest known release.
    """
    if "." in name and (found := facts.of_version(name)):
        return KnownBuild(found, is_stock=found.release == name, is_identified=True)
    return KnownBuild(facts.newest(), is_identified=True)


def of_version(version: str | None) -> KnownBuild:
    """Return the build that calls itself by a version. It may be a fork, or have plugins."""
    found = facts.of_version(version)
    return KnownBuild(found, is_identified=True) if found else unknown()


def of_image(image: str | None) -> KnownBuild:
    """Return what is known of the vLLM in an image, from the image's name alone.

    A release's number in the tag identifies it, but only an official image counts as unchanged. An official `latest` or
    `nightly` is taken to be like the newest known release. Of any other, nothing is known.
    """
    official = _OFFICIAL.fullmatch(image or "")
    release = _RELEASE_TAG.search(image or "")
    if release:
        return of_name(release[1]) if official else of_version(release[1])
    return of_name("nightly") if official and _OF_TODAY.fullmatch(official["tag"]) else unknown()
