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
        """Return the block with its local paths made absolute, starting from `folder`."""
        places = {name: getattr(self, name) for name in ("checkout", "repository", "wheels", "packages")}
        local = {name: place for name, place in places.items() if place and ":" not in place}
        return self.model_copy(update={name: str(folder / Path(path).expanduser()) for name, path in local.items()})

    def image(self, name: str, variant: str | None) -> str:
        """Return the image of a release, of `nightly` or of a commit."""
        repository, variant = (f"{self.images}-{CPU}", None) if variant == CPU else (self.images, variant)
        if variant == builds.of_name(name).facts.default("cuda"):  # its images have no suffix
            variant = None
        if versions.is_release(name):
            return f"{repository}:v{name}" + (f"-{variant}" if variant else "")
        if versions.is_commit(name) and self.commit_images:
            return f"{self.commit_images}:{name}" + ("-arm64" if platform.machine() == "aarch64" else "")
        tag = name if name == versions.NIGHTLY else f"{versions.NIGHTLY}-{name}"
        return f"{repository}:{variant}-{tag}" if variant else f"{repository}:{tag}"

    def missing_image(self, name: str, variant: str | None) -> str | None:
        """Say so if vLLM publishes no image of a build for this CUDA. An old `nightly` tag may still be there."""
        build = builds.of_name(name)
        is_known = build.is_stock or name == versions.NIGHTLY
        sort = Sort.NIGHTLY_IMAGE if name == versions.NIGHTLY else Sort.IMAGE
        default = build.facts.default("cuda")
        # The source of an early release does not list its images.
        if not (is_known and variant and variant.startswith("cu") and facts.lists_images(build.facts)):
            return None
        if variant in (published := [default, *sorted(build.facts[sort])]):
            return None
        return (
            f"vLLM publishes no {variant} image of {name}, only {', '.join(filter(None, published))}; "
            "change or remove vllm.variant in the site file"
        )
