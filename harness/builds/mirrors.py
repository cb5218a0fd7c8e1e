"""The `vllm` block of the site file: where builds of vLLM come from."""

import platform
from pathlib import Path
from typing import Annotated

from pydantic import Field

from harness.records.build import PROJECT, WHEELS
from harness.releases import builds, facts
from harness.releases.facts import Sort
from harness.scenario import versions
from harness.scenario.section import Section
from harness.scenario.values import Text

Place = Annotated[Text, Field(min_length=1)]
CPU = "cpu"


class Mirrors(Section):
    checkout: Place | None = None
    """Your clone of vLLM, which is only read. Unless set, a bare clone is made in the cache."""
    repository: Place = PROJECT
    """What is cloned, and asked for its tags."""
    wheels: Place = WHEELS
    """A URL or a folder in the layout `COMMIT/[VARIANT/]vllm/metadata.json`."""
    packages: Place | None = None
    """The index for releases and dependencies, in place of that of `uv` or `PIP_INDEX_URL`."""
    images: Place = "vllm/vllm-openai"
    """The repository of the images."""
    commit_images: Place | None = None
    """A repository whose tags are commits, such as vLLM's `vllm-ci-postmerge-repo`."""
    variant: Annotated[Text, Field(pattern=r"^[a-z]+\d*$")] | None = None
    """Wheels, images and PyTorch for one CUDA, such as `cu132`."""

    def anchored(self, folder: Path) -> "Mirrors":
        """Return a copy in which each local path is absolute, starting from `folder`. URLs have a colon, and stay."""
        places = {name: getattr(self, name) for name in ("checkout", "repository", "wheels", "packages")}
        local = {name: place for name, place in places.items() if place and ":" not in place}
        return self.model_copy(update={name: str(folder / Path(path).expanduser()) for name, path in local.items()})

    def image(self, name: str, variant: str | None) -> str:
        """Return the name of the image of a build. `name` is a release, `nightly` or a commit.

        `variant` is `cpu`, which has a repository of its own, or a CUDA version such as `cu132`, which goes in the tag.
        A commit's image is from `commit_images` if that is set, and is otherwise the nightly one of that commit.
        """
        repository = self.images
        if variant == CPU:
            repository, variant = f"{self.images}-{CPU}", None
        if variant == builds.of_name(name).facts.default("cuda"):  # tags leave out the default CUDA version
            variant = None
        if versions.is_release(name):
            return f"{repository}:v{name}" + (f"-{variant}" if variant else "")
        if versions.is_commit(name) and self.commit_images:
            return f"{self.commit_images}:{name}" + ("-arm64" if platform.machine() == "aarch64" else "")
        tag = name if name == versions.NIGHTLY else f"{versions.NIGHTLY}-{name}"
        return f"{repository}:{variant}-{tag}" if variant else f"{repository}:{tag}"

    def missing_image(self, name: str, variant: str | None) -> str | None:
        """Return a message if vLLM publishes no image of the build `name` for a CUDA `variant`, such as `cu132`.

        Return None if it does, or if that is not known. The answer is from crashladder's facts about releases, since
        the registry may still have an old `nightly` tag of a variant that is no longer built.
        """
        build = builds.of_name(name)
        is_official = build.is_stock or name == versions.NIGHTLY
        kind_of_image = Sort.NIGHTLY_IMAGE if name == versions.NIGHTLY else Sort.IMAGE
        default_cuda = build.facts.default("cuda")
        # The source of an early release does not list its images.
        if not (is_official and variant and variant.startswith("cu") and facts.lists_images(build.facts)):
            return None
        if variant in (published := [default_cuda, *sorted(build.facts[kind_of_image])]):
            return None
        return (
            f"vLLM publishes no {variant} image of {name}, only {', '.join(filter(None, published))}; "
            "change or remove vllm.variant in the site file"
        )
