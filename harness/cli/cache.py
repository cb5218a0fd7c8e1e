"""`crashladder cache`."""

import time
from datetime import datetime
from typing import Annotated

from harness.base.errors import UsageError
from harness.base.files import cache_root
from harness.base.text import count_of
from harness.cli.shared import apply_site, option, parse_option
from harness.cli.terminal import out


def cache(
    prune: Annotated[bool, option("Delete what is listed.", None, "--prune")] = False,
    unused_for: Annotated[str | None, option("Only what no run has used for this long, such as 7d.", "TIME")] = None,
    image: Annotated[str | None, option("An image in which to take over root's files.", "NAME")] = None,
) -> None:
    """List the builds of vLLM, the compiled code and the models that crashladder keeps, or delete them."""
    apply_site()
    from harness.builds import caches
    from harness.scenario.values import parse_duration

    if image and not prune:
        raise UsageError("--image is only for --prune")
    seconds = parse_option("--unused-for", parse_duration, unused_for)
    found = [entry for entry in caches.entries() if seconds is None or time.time() - entry.used >= seconds]
    for entry in found:
        out(f"{datetime.fromtimestamp(entry.used):%Y-%m-%d} {entry.size / 1e9:7.2f} GB  {entry.kind:13}  {entry.path}")
    if prune and found:
        caches.prune(found, image)
    total = f"{count_of(len(found), 'folder')}, {sum(entry.size for entry in found) / 1e9:.2f} GB"
    out(f"deleted {total}" if prune else f"{total}, in {cache_root()}")
