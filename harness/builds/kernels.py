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
    """Return the command that downloads FlashInfer's compiled kernels into a virtual environment.

    That is vLLM's own command if it has one, and otherwise FlashInfer's. Return None if neither has, if FlashInfer is
    not installed, or if its kernels are there already.
    """
    packages = wheels.site_packages(venv)
    if not (packages / "flashinfer").is_dir() or (packages / "flashinfer_cubin").is_dir():
        return None
    if (packages / "vllm/entrypoints/cli/download_kernels.py").exists():
        return [str(venv / "bin/vllm"), _COMMAND]
    flashinfer_main = packages / "flashinfer/__main__.py"
    has_command = flashinfer_main.exists() and _COMMAND in flashinfer_main.read_text()
    return [str(venv / "bin/python"), "-m", "flashinfer", _COMMAND] if has_command else None


def download(venv: Path, command: list[str], variables: Mapping[str, str]) -> None:
    """Run the `command` that downloads FlashInfer's kernels into a virtual environment. Raises InstallError.

    `variables` are for uv, such as the place of its cache.
    """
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
