"""The command that sends one request when it is pasted into a shell: a curl, or a few lines of Python."""

import json
from collections.abc import Iterator

from harness.report.repro import shell
from harness.report.repro.origins import origin_of
from harness.report.repro.sent import Sent
from harness.report.repro.single import Single
from harness.scenario import serve

DEFAULT_PORT = 8000  # vLLM's, for a server that crashladder did not start
_HANGS_UP = """\
    if body.get("stream"):  # it hangs up after a few tokens
        with server.getresponse() as reply:
            return b"".join(reply.readline() for _ in range({lines})).decode()"""


def command(sent: Sent, single: Single, names: shell.Names) -> str:
    """Return the command that sends a probe's one request to its launch, with that launch's port, model and key."""
    launch, key = sent.saved.launch, serve.api_key(sent.point.server)
    port = int(launch.port) if launch and launch.port.isdecimal() and len(launch.port) < 6 else DEFAULT_PORT
    name = _served_name(sent, names)
    model = {"model": name} if name else {}
    header = shell.quoted(shell.portable([f"Bearer {key}"], names)[0]) if key else ""
    return "\n".join((_python if single.code else _curl)(single, port, model, header))


def _served_name(sent: Sent, names: shell.Names) -> str | None:
    """Return the name under which a launch serves its model, or None if that is not sure on the reader's machine.

    vLLM gives a request that names no model to the one that it serves.
    """
    server, launch = sent.point.server, sent.saved.launch
    served = server.args.get("served-model-name") or (None if "config" in server.args else server.model)
    name = served[0] if isinstance(served, list) else served
    if launch is None or name not in launch.command or shell.portable([name], names) != [name]:
        return None
    return None if origin_of(str(name)).name != name else str(name)


def _curl(single: Single, port: int, model: dict[str, str], bearer: str) -> Iterator[str]:
    """Yield the lines of a curl. `bearer` is the value of the Authorization header, quoted for the shell, or ""."""
    body = json.dumps(model | single.body, ensure_ascii=False)
    body = body if body.isprintable() else json.dumps(model | single.body)
    key = f" -H Authorization:{bearer}" if bearer else ""
    leaves = single.hang_up_after is not None
    curl = "curl -N" if leaves else "curl"
    yield f"{curl} http://127.0.0.1:{port}{single.route} -H 'Content-Type: application/json'{key} \\"
    yield f"  -d {shell.quoted(body)}" + (f" | head -n {_lines_read(single)}" if leaves else "")


def _lines_read(single: Single) -> int:
    """Return how many lines of its stream a client reads before it hangs up. A token's event has two."""
    return 2 * max(single.hang_up_after or 0, 1)


def _python(single: Single, port: int, model: dict[str, str], bearer: str) -> Iterator[str]:
    """Yield the lines of a command that builds the prompt with Python's standard library, and sends the request."""
    key = ', "Authorization": sys.argv[1]' if bearer else ""
    modules = ["http.client", "json", "os", "random", "sys"]
    lines = [
        "def post(route, body):",
        f'    server = http.client.HTTPConnection("127.0.0.1", {port})',
        *(f"    body[{field!a}] = {name!a}" for field, name in model.items()),
        f'    server.request("POST", route, json.dumps(body), {{"Content-Type": "application/json"{key}}})',
        *(() if single.hang_up_after is None else (_HANGS_UP.format(lines=_lines_read(single)),)),
        "    return server.getresponse().read().decode()",
        f"{', '.join(single.given)} = {', '.join(map(ascii, single.given.values()))}",
        *single.code,
        f"print(post({single.route!a}, {{{single.key!a}: prompt, {ascii(single.body)[1:]}))",
    ]
    yield f"python3 - {bearer}".rstrip() + " <<'EOF'"
    yield "import " + ", ".join(name for name in modules if any(f"{name}." in line for line in lines))
    yield from lines
    yield "EOF"
