"""Which vLLM this is, for caches, reports and history alike."""

import re
from contextlib import suppress

from pydantic import BaseModel

from harness.scenario import versions

PROJECT = "https://github.com/vllm-project/vllm"
WHEELS = "https://wheels.vllm.ai"  # its index, with the wheels of each commit
_SHORT = 12  # digits of a commit or a digest


class Build(BaseModel, frozen=True):
    """A build of vLLM, by whatever is known of it."""

    version: str | None = None  # a release, or what its server reports
    commit: str | None = None  # of a checkout, this may end in " with local changes"
    subject: str | None = None  # of that commit
    image: str | None = None
    digest: str | None = None  # the registry's, or else the image's id
    program: str | None = None  # its path, where that is all that is known before it boots
    patches: tuple[str, ...] = ()  # each by its name, and the start of its SHA-256

    @classmethod
    def named(cls, name: str) -> "Build":
        """Return the build that a value of `server.vllm` names."""
        return cls(commit=name) if versions.is_commit(name) else cls(version=name)

    @property
    def name(self) -> str:
        """The most exact name for a reader: its image, its commit or its version, and then its patches."""
        return " + ".join(filter(None, [self._stock_name, *self.patches]))

    @property
    def _stock_name(self) -> str:
        """The build's name without its patches: `IMAGE (DIGEST)`, or else `VERSION at COMMIT`.

        The digest or the commit is left out if the image's name or the version already has it.
        """
        if self.image:
            digest = (self.digest or "").rpartition("sha256:")[2][:_SHORT]
            return f"{self.image} ({digest})" if digest and "@" not in self.image else self.image
        is_in_version = self.commit and f"+g{self.commit[:7]}" in (self.version or "")
        return " at ".join(filter(None, [self.version, None if is_in_version else (self.commit or "")[:_SHORT]]))

    @property
    def key(self) -> str:
        """What its folders in the cache go by."""
        return self.digest or self.image or self.program or self.commit or self.version or ""

    @property
    def revision(self) -> str | None:
        """The value of `server.vllm` that gives the same source, or None if the build does not say which that is.

        It is the commit, or else the version without a suffix such as `+cpu` or `+cu128`. For an image, a commit in the
        version (`+gabc1234`) wins over a different one in its label.
        """
        # An image that is built on another keeps that one's label, whichever vLLM is installed over it.
        commit_in_version = re.search(r"\+g(?P<commit>[0-9a-f]{7,40})", self.version or "")
        if self.image and commit_in_version and not (self.commit or "").startswith(commit_in_version["commit"]):
            return commit_in_version["commit"]
        with suppress(ValueError):
            return versions.parse(self.commit or re.sub(r"\+(?:cpu|cu\d+)$", "", self.version or ""))
        return None

    @property
    def pull_request(self) -> str | None:
        """The address of the pull request that its commit merged. GitHub puts the number at the subject's end."""
        match = re.search(r"\(#(\d+)\)\s*$", self.subject or "")
        return f"{PROJECT}/pull/{match[1]}" if match else None
