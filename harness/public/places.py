"""Finds the text that says where a run took place: addresses, host names and home folders."""

import re
from collections.abc import Callable, Iterable

from harness.base import fingerprints
from harness.base.fingerprints import NAME, is_loopback
from harness.base.vocabulary import is_common
from harness.report.view import HOME

HOST = "HOST"
_DEEPEST_HOME = 64  # folders; a bound keeps a huge path in a log from taking long
_PATH = re.compile(r"(?:(?:/|%2F)[\w.@+-]+)+")
_END_OF_A_PATH = re.compile(r"(?<=\.\.\.)[\w@+-]*(?:/[\w.@+-]+)+")  # what is left of one that was shortened
_ANYONES_HOME = re.compile(rf"(?!{HOME}$)(/(?:home|Users))/(?!vllm$)[^/]+")  # vllm is the user in the official image
_USERS_CACHE = re.compile(r"(?<=torchinductor_)[\w.-]+")

# Sites that anyone may use. Each includes its subdomains.
_PUBLIC = re.compile(
    r"(?:^|\.)(?:vllm\.ai|huggingface\.co|hf\.co|github\.com|githubusercontent\.com|pytorch\.org|nvidia\.com|amd\.com"
    r"|python\.org|pydantic\.dev|ray\.io|docs\.[\w-]+\.(?:org|io)|docker\.(?:io|com)|nvcr\.io|ghcr\.io|quay\.io"
    r"|public\.ecr\.aws|redhat\.io|json-schema\.org)$"
)
_BYTE = r"(?:25[0-5]|2[0-4]\d|1?\d?\d)"
_HEX = "[0-9a-fA-F]"
_BEFORE_A_PORT = r"(?<![\w./:-])([A-Za-z][A-Za-z0-9-]{0,62})(?=:\d{4,5}\b)"
_NAME_IN_CODE = re.compile(
    r"(?:self|cls|args|config|envs|model|threading|torch|vllm|os|np)\.(?!.*\.(?:svc|local|corp)\b)"
)
# The group of each pattern is a host.
_HOSTS = [
    re.compile(pattern)
    for pattern in (
        r"(?<![\w+-])(?!(?:docker|file|ipc|unix|inproc|hf)://)[a-z][a-z0-9+]{0,20}://(?:[^/\s@]{1,300}@)?([\w.-]+)",
        # A version looks the same. It starts with 0, or follows `==`, the word version, or a name as in cudnn-9.1.2.3.
        r"(?<![A-Za-z0-9.])(?<!\w==)(?<![Vv]ersion )(?<![Vv]ersion: )(?!0\.)"
        rf"(?:(?<![A-Za-z][-_])|(?=1(?:0|00|72|92)\.))((?:{_BYTE}\.){{3}}{_BYTE})(?![A-Za-z0-9]|\.\d)",
        # `x[1::2]` and `c10::add` would be valid too, so an address has four groups or starts with a range in use.
        rf"(?<![\w.])(?<!\w:)((?=[23fF]{_HEX}{{3}}:|(?:{_HEX}{{1,4}}::?){{3}}{_HEX})"
        rf"(?=[\w:]{{0,40}}::|(?:{_HEX}{{1,4}}:){{7}})[0-9a-fA-F:]{{5,45}}(?<!\w:))",
        r"(?<![\w.-])([A-Za-z][\w.-]{0,252})(?=:\d+:\d+ \[\d+\] )",  # NCCL starts each line with it
        r"\b(ip-\d{1,3}(?:-\d{1,3}){3})\b",
        r"""(?i:\b(?:host|hostname|nodename|node_name|fqdn))['"]?(?:=|: | ?(?=['"]))['"]?(?!None\b)([A-Za-z][\w.-]*)""",
        r"""(?i:\b(?:host|hostname|node|resolve|connect(?:ion|ing)? to)) ['"(]{0,2}([A-Za-z][\w.-]*[\d.][\w.-]*\w)""",
        _BEFORE_A_PORT,
        r"(?<![\w./-])((?:[A-Za-z0-9-]{1,63}\.){1,8}"
        r"(?:com|net|org|io|ai|edu|gov|cloud|internal|intranet|local|localdomain|lan|corp|svc|invalid|example"
        r"|co|dev|app|cn|de|uk|fr|jp|kr|eu|us))"
        r"(?![\w(-]|\.\w)",
    )
]
_MAILBOX = re.compile(r"(?<![\w.+-])[\w.+-]{1,64}@(?=[\w-]+\.[A-Za-z])")
_URL_PATH = re.compile(rf"(https?://(?:[^/\s@]{{1,300}}@)?\[?{HOST}\]?(?::\d+)?)/(?!v1/|health\b)[^\s'\")\]>]+")
_AS_HOST_BEFORE = re.compile(r"(?i)(?://|@|\b(?:host|node|on)(?:name)?\W{1,3})$")


def is_public(host: str) -> bool:
    """Return True for loopback, and for a site that anyone may use."""
    return host == HOST or is_loopback(host) or bool(_PUBLIC.search(host.lower()))


class Places:
    """Hides addresses and host names by their form, and the names and folders whose fingerprints are in `private`."""

    def __init__(self, private: Iterable[str], *, in_container: bool = False) -> None:
        # In a container /root is the image's own folder, and the launch needs it as it is.
        self._private_hashes = set(private) - ({fingerprints.of_place("/root")} if in_container else set())

    def text(self, text: str) -> str:
        """Hide the home folders, user names, addresses and host names in a log or a message.

        The path of a URL is hidden with its host, as it may hold a secret.
        """
        text = _END_OF_A_PATH.sub(self._from_the_home_on, text)
        text = self.homes(text, for_others=lambda root, user: "~")
        text = _USERS_CACHE.sub("USER", text)  # as in torchinductor_alice
        text = _MAILBOX.sub("USER@", text)
        text = self.hosts(text, stand_in=lambda host: HOST)
        return _URL_PATH.sub(r"\1/...", text)  # only of a URL whose host has just been hidden

    def own_home(self, text: str) -> str:
        """Replace the user's home folder with HOME."""
        return self.homes(text, lambda root, user: f"{root}/{user}")

    def homes(self, text: str, for_others: Callable[[str, str], str]) -> str:
        """Return a text in which the home folder at the start of each path is replaced.

        The user's own becomes HOME. Anyone else's becomes what `for_others` returns for its root, such as /home, and
        its user's name.
        """

        def mask(match: re.Match[str]) -> str:
            """Return one matched path with the home folder at its start replaced, or unchanged if it starts with none.

            The user's own home is known by its hash, and becomes HOME. `for_others` gives the text for anyone else's.
            """
            path = match[0].replace("%2F", "/")
            parts = path.split("/")
            # Directly after a word, as in org/root, a single component is not enough to identify a home folder.
            # The exception is a path with a dot file or folder in it, as in x/root/.cache.
            follows_a_word = re.match(r"[\w.~}-]", text[match.start() - 1 : match.start()]) and "/." not in match[0]
            fewest_parts = 3 if follows_a_word else 2  # with the empty part before the first slash
            for depth in range(fewest_parts, min(len(parts), _DEEPEST_HOME) + 1):
                folder = "/".join(parts[:depth])
                if fingerprints.of_place(folder) in self._private_hashes:
                    return HOME + path[len(folder) :]
                if others_home := _ANYONES_HOME.fullmatch(folder):
                    root, user = others_home[1], parts[depth - 1]
                    return for_others(root, user) + path[len(folder) :]
            return match[0]

        return _PATH.sub(mask, text)

    def hosts(self, text: str, stand_in: Callable[[str], str]) -> str:
        """Replace each address and host name, unless it is public, with what `stand_in` returns for it.

        Most are found by their form, such as a URL or an IP address. The names of the run's own hosts are also found by
        their hashes.
        """

        def by_form(match: re.Match[str]) -> str:
            """Return a match with a stand-in for its host, unless that is public or is only code or a label."""
            host = match[1]
            is_label = match.re.pattern == _BEFORE_A_PORT and is_common(host)  # such as size:1024
            if is_public(host) or _NAME_IN_CODE.match(host) or is_label:
                return match[0]
            before_host = match[0][: match.start(1) - match.start()]
            return before_host + stand_in(host)

        for pattern in _HOSTS:
            text = pattern.sub(by_form, text)
        return NAME.sub(lambda match: stand_in(match[0]) if self._is_known_host(match) else match[0], text)

    def _from_the_home_on(self, match: re.Match[str]) -> str:
        """Hide the user's name in a path that has lost its start: `ome/alice/x` becomes `~/x`.

        The name is known by the hash that the run recorded for `~alice`. A path without it is returned unchanged.
        """
        parts = match[0].split("/")
        user_index = next(
            (n for n, part in enumerate(parts) if fingerprints.of_place(f"~{part}") in self._private_hashes), None
        )
        return match[0] if user_index is None else "/".join(["~", *parts[user_index + 1 :]])

    def _is_known_host(self, match: re.Match[str]) -> bool:
        """Return True if the matched word is the name of one of the run's hosts, which are known by their hashes."""
        name = match[0].lower()
        text = match.string
        short_name = name.partition(".")[0]
        if self._private_hashes.isdisjoint((fingerprints.of_place(name), fingerprints.of_place(short_name))):
            return False
        # A host may be called `vllm` or `spark`. Such a word is hidden only where it is used as a host name.
        before = text[max(match.start() - 12, 0) : match.start()]  # enough for a lead-in such as `hostname: `
        after = text[match.end() : match.end() + 8]  # enough for a port
        has_a_port = re.match(r"]?:\d\d", after)
        return bool(not short_name.isalpha() or _AS_HOST_BEFORE.search(before) or has_a_port)
