"""Gives a container the way to the Hub that the user's shell has: its endpoint, its proxy and its certificates."""

import os
import re
from pathlib import Path

_PROXIES = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "https_proxy", "http_proxy", "all_proxy")
_PASSED_ON = ("HF_ENDPOINT", "HF_HUB_OFFLINE", "NO_PROXY", "no_proxy", *_PROXIES)
_CERTIFICATES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")
_INSIDE = "/etc/crashladder"
_LOOPBACK = re.compile(r"(\w+://)?([^/]*@)?(localhost|127\.[\d.]+|\[::1\])(:|/|$)")


def variables(*, on_host_network: bool) -> dict[str, str]:
    """Return the variables with which a container reaches the Hugging Face Hub as the user's shell does.

    They name its address, proxies and certificates. A container on a network of its own cannot reach an address on the
    host's loopback, so it is put offline in place of that. Its models have been downloaded for it already.
    """
    env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    if not on_host_network:
        for name in ("HF_ENDPOINT", *_PROXIES):
            if _LOOPBACK.match(env.get(name, "")):
                del env[name]
                env["HF_HUB_OFFLINE"] = "1"
    # Each variable for certificates names the place at which `mounts` puts its file in the container.
    return env | {name: f"{_INSIDE}/{name}.pem" for name in _certificates()}


def mounts() -> list[str]:
    """Return the mounts of the certificate files that `variables` names."""
    return [f"{file}:{_INSIDE}/{name}.pem:ro" for name, file in _certificates().items()]


def _certificates() -> dict[str, Path]:
    """Return the files of trusted certificates that the shell names. A proxy that reads TLS needs them."""
    named = {name: os.environ.get(name, "") for name in _CERTIFICATES}
    return {name: Path(file).absolute() for name, file in named.items() if os.path.isfile(file)}  # noqa: PTH113
