"""Finds a wheel in vLLM's own index, which has a folder for each commit, for each release and for `nightly`."""

import json
import platform
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit
from urllib.request import url2pathname

import httpx

from harness.base.errors import OutOfReachError

_SECONDS = 30
_CURE = "vllm.wheels in the site file can name a mirror"


def find_wheel(index: str, name: str, variant: str | None) -> str | None:
    """Return the URL of a build's wheel for this machine's processor, or None if there is none.

    `index` is the URL or the folder of vLLM's index of wheels. `name` is a commit, a release or `nightly`, and
    `variant` is such as `cpu`, or None for the default. Raises OutOfReachError if the index cannot be read.
    """
    root = Path(index).as_uri() if index.startswith("/") else index.rstrip("/")
    listing = "/".join(filter(None, [root, name, variant, "vllm/metadata.json"]))
    try:
        wheels = _from_folder(root, listing) if root.startswith("file:") else _from_server(listing)
        paths = [
            wheel["path"]
            for wheel in wheels
            if wheel["package_name"] == "vllm" and wheel["platform_tag"].endswith(f"_{platform.machine()}")
        ]
        return urljoin(listing, paths[0]) if paths else None
    except httpx.HTTPStatusError as error:
        raise OutOfReachError(f"{listing} answered {error.response.status_code}", cure=_CURE) from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        raise OutOfReachError(f"cannot read {listing}: {error}", cure=_CURE) from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise OutOfReachError(f"{listing} is not a list of vLLM's wheels", cure=_CURE) from None


def _from_server(listing: str) -> Any:
    with httpx.Client(timeout=_SECONDS, follow_redirects=True) as client:
        reply = client.get(listing)
    return [] if reply.status_code == httpx.codes.NOT_FOUND else reply.raise_for_status().json()


def _from_folder(root: str, listing: str) -> Any:
    folder, file = (Path(url2pathname(urlsplit(url).path)) for url in (root, listing))
    folder.stat()  # without the folder, every wheel would seem to be missing
    return json.loads(file.read_bytes()) if file.exists() else []
