"""The folder that puts the sanitizer into a server, once it is first on PYTHONPATH. No installed file is changed."""

import json
import os
import sys
from pathlib import Path

from harness.base.errors import UntestableError
from harness.base.files import made_once
from harness.base.terms import Say
from harness.builds import venvs, wheels
from harness.runtime.protocol import Runtime
from harness.scenario.schema import Server
from harness.standalone.sanitizer import TRITON, files

KIND = "sanitizer"  # a folder in the cache
# Run by the server's Python. It does not import vLLM.
_INSPECT_SCRIPT = """
import importlib.metadata as metadata, json, os, platform
triton = next((each.version for each in metadata.distributions(name="triton")), None)
variables = [os.environ.get(name, "") for name in ("PYTHONPATH", "TRITON_INTERPRET")]
print(json.dumps([*variables, triton, platform.python_version(), platform.machine()]))
"""


def made_for(server: Server, runtime: Runtime, say: Say) -> tuple[Path, str]:
    """Make the sanitizer's folder for a server. Return it, and a PYTHONPATH that puts it first.

    If the server interprets its kernels with another Triton than the sanitizer was tested with, the folder has that
    one too. Raises UntestableError.
    """
    try:
        printed = runtime.python(server, ["-c", _INSPECT_SCRIPT]).splitlines()[-1]
        search_path, interpret, triton, python, machine = json.loads(printed)
    except (UntestableError, ValueError, IndexError) as error:
        raise UntestableError(f"the sanitizer cannot ask the server's Python about itself: {error}") from None
    needs_triton = interpret.lower() in {"1", "true", "on", "yes", "y"} and triton != TRITON
    platform = ["--python-version", python, "--python-platform", f"{machine}-manylinux_2_28"]

    def build(folder: Path) -> None:
        for name, text in files().items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        if needs_triton:
            say(f"installing Triton {TRITON} for the sanitizer (about 700 MB)")
            _install_triton(folder, platform)

    folder = made_once(KIND, [files(), needs_triton and platform], build)
    return folder, os.pathsep.join(filter(None, [str(folder), search_path]))


def _install_triton(folder: Path, platform: list[str]) -> None:
    """Install Triton into a folder. `platform` has uv's options for the Python that will import it."""
    words = ["pip", "install", "--python", sys.executable, "--target", str(folder), "--no-deps", *platform]
    try:
        wheels.uv({"UV_CACHE_DIR": str(venvs.downloads())}, *words, f"triton=={TRITON}")
    except wheels.InstallError as error:
        raise UntestableError(f"the sanitizer needs Triton {TRITON}, which could not be installed: {error}") from None
