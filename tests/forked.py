"""Runs the command line in a fork of the test's process, which saves seconds of imports for each command.

The fork has its own signals, variables, output and exit status, and inherits what the test has patched.
tests.support.command starts a new Python, for the tests that need one.
"""

import ctypes
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import tempfile
from functools import cache
from importlib import import_module, reload
from pathlib import Path

import huggingface_hub.constants

import harness
from harness.cli.main import main


class Forked:
    """A command that runs in the background."""

    def __init__(self, arguments, input="", program=main):
        _import_harness()
        self.arguments = ["crashladder", *map(str, arguments)]
        self._folder = tempfile.TemporaryDirectory()
        self._files = [Path(self._folder.name, name) for name in ("stdin", "stdout", "stderr")]
        for file, text in zip(self._files, (input, "", ""), strict=True):
            file.write_text(text)
        self._process = multiprocessing.get_context("fork").Process(target=self._run, args=(program,), daemon=True)
        self._process.start()

    def _run(self, program):
        for descriptor, (name, mode) in enumerate((("stdin", "r"), ("stdout", "w"), ("stderr", "w"))):
            os.dup2(os.open(self._files[descriptor], os.O_RDWR), descriptor)
            setattr(sys, name, os.fdopen(descriptor, mode, closefd=False))
        if "FAKE_NVML" in os.environ:  # only a new program reads LD_LIBRARY_PATH, but a loaded name is found again
            ctypes.CDLL(f"{os.environ['LD_LIBRARY_PATH']}/libnvidia-ml.so.1")
        sys.argv = self.arguments
        program()

    @property
    def stdout(self):
        return self._files[1].read_text()

    @property
    def stderr(self):
        return self._files[2].read_text()

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def wait(self):
        self._process.join()
        return self._process.exitcode


def background(*arguments):
    return Forked(arguments)


def command(*arguments, **options):
    run = Forked(arguments, **options)
    return subprocess.CompletedProcess(run.arguments, run.wait(), run.stdout, run.stderr)


def main_with_a_new_hub_client():
    """Run the command line with huggingface_hub's variables read afresh, because it reads them only once."""
    reload(huggingface_hub.constants)
    huggingface_hub.close_session()
    main()


@cache
def _import_harness():
    """Import every module once, so that no fork has to."""
    import_module("huggingface_hub.hf_api")
    for module in pkgutil.walk_packages(harness.__path__, "harness."):
        if module.name != "harness.__main__":
            import_module(module.name)
