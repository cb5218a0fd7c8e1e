"""Made-up GPUs behind a stand-in for NVML's library."""

import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

KINDS = {"H200": ("NVIDIA H200", 140, "9.0"), "L4": ("NVIDIA L4", 22, "8.9"), "GB10": ("NVIDIA GB10", 0, "12.1")}


def build(folder):
    if not shutil.which("gcc"):
        pytest.skip("the stand-in for NVML needs gcc")
    source = Path(__file__).with_suffix(".c")
    name = "libnvidia-ml.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / name, source], check=True)
    return folder


class Gpus:
    def __init__(self, folder):
        folder.mkdir()
        self.folder, self.uuids = folder, []

    def install(self, *kinds):
        for kind in kinds:
            self.uuids.append(f"GPU-{uuid.uuid4()}")
            fields = zip(("name", "gib", "capability", "uuid"), (*KINDS[kind], self.uuids[-1]), strict=True)
            for name, value in fields:
                self.file(len(self.uuids) - 1, name).write_text(str(value))
        return self.uuids

    def file(self, index, name):
        return self.folder / f"{index}.{name}"
