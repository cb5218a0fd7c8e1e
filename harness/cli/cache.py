"""`crashladder cache`."""

import time
from datetime import datetime
from typing import Annotated

from harness.base.errors import UsageError
from harness.base.files import cache_root
from harness.base.text import count_of
from harness.cli.options import MAIN
from harness.cli.shared import apply_site, parse_option
from harness.cli.terminal import out

UnusedFor = Annotated[str | None, MAIN.option("--unused-for", "TIME", "Only what was unused this long, such as 7d.")]
Image = Annotated[str | None, MAIN.option("--image", "NAME", "An image in which to take over root's files.")]


def cache(
    prune: Annotated[bool, MAIN.switch("--prune", "Delete what is listed.")] = False,
    unused_for: UnusedFor = None,
    image: Image = None,
) -> None:
    """List or delete the cached builds, compiled code and model mirrors."""
    apply_site()
    from harness.builds import caches
    from harness.scenario.values import parse_duration

    if image and not prune:
        raise UsageError("--image is only for --prune")
    seconds = parse_option("--unused-for", parse_duration, unused_for)
    entries = [entry for entry in caches.entries() if seconds is None or time.time() - entry.used >= seconds]
    for entry in entries:
        out(f"{datetime.fromtimestamp(entry.used):%Y-%m-%d} {entry.size / 1e9:7.2f} GB  {entry.kind:13}  {entry.path}")
    if prune and entries:
        caches.prune(entries, image)
    total = f"{count_of(len(entries), 'folder')}, {sum(entry.size for entry in entries) / 1e9:.2f} GB"
    out(f"deleted {total}" if prune else f"{total}, in {cache_root()}")
