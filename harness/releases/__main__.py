"""`make facts`: adds a release of vLLM to the facts, and lists what crashladder relies on that it has lost."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from packaging.version import Version
from pypi_simple import PYPI_SIMPLE_ENDPOINT, PyPISimple

from harness.base.errors import UsageError
from harness.releases import derive, drift, facts
from harness.releases.source import Source


def download(release: str | None, folder: Path) -> Path:
    """Download the source archive of a release of vLLM, or of the newest, into a folder. Return its path."""
    with PyPISimple(os.environ.get("PIP_INDEX_URL", PYPI_SIMPLE_ENDPOINT)) as index:
        archives = [each for each in index.get_project_page("vllm").packages if each.package_type == "sdist"]
        wanted = [each for each in archives if release in {None, each.version} and not each.is_yanked]
        if not wanted:
            raise UsageError(f"the index has no source archive of vLLM {release}", cure="give a checkout as SOURCE")
        newest = max(wanted, key=lambda each: Version(each.version or "0"))
        index.download_package(newest, folder / newest.filename)
    return folder / newest.filename


def add(source: Source) -> int:
    """Save the facts of a release of vLLM, and print what crashladder relies on that the release lacks.

    Return the exit status: 1 if any of that is newly gone, or else 0.
    """
    release = derive.facts_in(source)
    gone = sorted(drift.gone_in(source, release), key=lambda each: not each.is_news)
    facts.FILE.write_text(facts.as_text({**facts.shipped(), release.release: release}.values()))
    newly_gone = sum(each.is_news for each in gone)
    print(
        f"vLLM {release.release}: {len(release.names)} facts saved. "
        f"Newly gone, of what crashladder relies on: {newly_gone}."
    )
    for each in gone:
        print(f"{'GONE' if each.is_news else 'gone earlier'}: {each.sort} {each.name}")
    return int(newly_gone > 0)


def main() -> int:
    """Add the facts of one release, from a download or from --source. Return the exit status."""
    parser = argparse.ArgumentParser(prog="make facts", description=__doc__)
    parser.add_argument("--release", help="such as 0.36.0; the default is the newest")
    parser.add_argument("--source", type=Path, help="an archive or a checkout, in place of a download")
    asked = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as folder:
            return add(Source.at(asked.source or download(asked.release, Path(folder)), asked.release))
    except (UsageError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
