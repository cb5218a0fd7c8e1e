"""Resolves an image's tag to a digest, so that a whole suite uses the same image on every node."""

import re

import httpx

from harness.base.errors import UntestableError

_DOCKER_HUB = "registry-1.docker.io"
_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


def is_fixed(image: str) -> bool:
    """Return True if the name is a digest, an id, a file or a URL, which needs no pinning."""
    return "@" in image or image.startswith(("/", "sha256:")) or "://" in image.removeprefix("docker://")


def _registry_and_path(name: str) -> tuple[str, str]:
    """Return the host of the registry that has an image, and the image's path there, by Docker's rules for names.

    The part before the first slash is a host only if it has a dot or a port, or is `localhost`. Any other name is on
    Docker Hub, where one without a slash lies under `library/`.
    """
    host, slash, path = name.partition("/")
    if not slash or not re.search(r"[.:]|^localhost$", host):
        host, path = "docker.io", name
    if host == "docker.io":
        return _DOCKER_HUB, path if "/" in path else f"library/{path}"
    return host, path


def by_registry(image: str) -> str:
    """Ask an image's registry which digest its tag has now, and return `name@digest`. Raises UntestableError.

    No Docker engine is needed. There is no login, so the image must be public.
    """
    name, tag = re.fullmatch(r"(.*?)(?::([^/:]+))?", image.removeprefix("docker://")).groups()  # type: ignore[union-attr]
    host, path = _registry_and_path(name)
    scheme = "http" if re.match(r"(localhost|127\.0\.0\.1)(:|$)", host) else "https"
    url, headers = f"{scheme}://{host}/v2/{path}/manifests/{tag or 'latest'}", {"Accept": ", ".join(_MANIFESTS)}
    try:
        with httpx.Client(timeout=30, follow_redirects=True, trust_env=scheme == "https") as client:
            reply = client.head(url, headers=headers)
            # A registry may want a token even for a public image. Its refusal names the URL (`realm`) that gives one.
            challenge = dict(re.findall(r'(\w+)="([^"]*)"', reply.headers.get("WWW-Authenticate", "")))
            if reply.status_code == 401 and "realm" in challenge:
                token_request = {"service": challenge.get("service", host), "scope": f"repository:{path}:pull"}
                granted = client.get(challenge["realm"], params=token_request).raise_for_status().json()
                token = granted.get("token") or granted["access_token"]
                reply = client.head(url, headers=headers | {"Authorization": f"Bearer {token}"})
            return f"{name}@{reply.raise_for_status().headers['Docker-Content-Digest']}"
    except (httpx.HTTPError, httpx.InvalidURL, KeyError, ValueError) as error:
        why = f"it answered {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else repr(error)
        raise UntestableError(
            f"{host} gave no digest for {image} ({why})", cure="name the image by its digest"
        ) from None
