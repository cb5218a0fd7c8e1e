"""The second step of an install: FlashInfer's compiled kernels, which vLLM's image has and its wheel does not.

Without them vLLM turns FlashInfer off or compiles it afresh, so a wheel would run other code than the image.
"""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from uv import find_uv_bin

from harness.builds import wheels
from harness.scenario.serve import NO_USAGE_STATS

_COMMAND = "download-kernels"


def command_for(venv: Path) -> list[str] | None:
    """Return the command that fetches an environment's kernels, or None if it has them or knows no such command."""
    packages = wheels.site_packages(venv)
    if not (packages / "flashinfer").is_dir() or (packages / "flashinfer_cubin").is_dir():
        return None
    if (packages / "vllm/entrypoints/cli/download_kernels.py").exists():
        return [str(venv / "bin/vllm"), _COMMAND]
    own = packages / "flashinfer/__main__.py"
    has_it = own.exists() and _COMMAND in own.read_text()
    return [str(venv / "bin/python"), "-m", "flashinfer", _COMMAND] if has_it else None


def download(venv: Path, command: list[str], variables: Mapping[str, str]) -> None:
    """Run that command. Raises InstallError."""
    # FlashInfer installs with pip, or in later releases with a uv that is on the PATH.
    wheels.uv(variables, "pip", "install", "--python", str(venv / "bin/python"), "pip")
    path = os.pathsep.join([str(Path(find_uv_bin()).parent), os.environ.get("PATH", os.defpath)])
    env = {"UV_SYSTEM_CERTS": "1", **os.environ, **variables, **NO_USAGE_STATS, "PATH": path}
    done = subprocess.run(
        command, env=env, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).strip().splitlines()[-3:])
        raise wheels.InstallError(f"`{_COMMAND}` failed, and without its kernels vLLM would run other code: {said}")
