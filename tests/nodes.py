"""A second node for fast tests: a stand-in for ssh that runs its command on this machine."""

import json
import os
import signal
import sys
from contextlib import suppress

SSH = """#!/bin/sh
[ "$1" = -G ] && printf 'hostname %s\\nport 2222\\n' "$3" && exit
echo "$$ $*" >>{folder}/calls
[ -e {folder}/down ] && echo 'ssh: connect to host spark-2 port 22: No route to host' >&2 && exit 255
echo 'a login script says hello'
unset CUDA_VISIBLE_DEVICES NCCL_DEBUG
while [ "${{1#-}}" != "$1" ]; do [ "$1" = -o ] && shift; shift; done
shift
exec 3<&0
PATH={folder}/there:$PATH sh -c "$*" <&3 &
wait $!
"""
# A python3 for which some paths lead to other files. It is called as `python3 -I -S -c CODE NAME`.
PYTHON = """#!{python} -IS
import io, sys
opened = io.open
io.open = lambda path, *more, **named: opened({swapped}.get(str(path), path), *more, **named)
exec(sys.argv[-2])
"""
SERVER = {"nodes": 2, "tensor_parallel_size": 2}


class Nodes:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.program("ssh", SSH.format(folder=folder), there=False)
        self.program("python3", f'exec {os.environ.get("CRASHLADDER_NODE_PYTHON", sys.executable)} "$@"')
        worker = {"ssh": "me@spark-2", "interface": "lo", "env": {"NCCL_IB_HCA": "roce1"}}
        (folder / "site.yaml").write_text(json.dumps({"nodes": [worker, {"interface": "lo"}]}))
        monkeypatch.setenv("CRASHLADDER_SITE", str(folder / "site.yaml"))
        monkeypatch.setenv("PATH", self.path(os.environ["PATH"]))

    def path(self, rest=os.defpath):
        return f"{self.folder}/here:{rest}"

    def program(self, name, text, *, there=True):
        """Put a program first on the PATH of the second node, or of this one."""
        file = self.folder / ("there" if there else "here") / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text if text.startswith("#!") else f"#!/bin/sh\n{text}\n")
        file.chmod(0o755)

    @property
    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    def disconnect(self):
        """End the latest connection, as a lost network does in the end."""
        with suppress(ProcessLookupError):
            os.kill(int(self.calls[-1].split()[0]), signal.SIGKILL)

    def reboot(self):
        self.differ("/proc/sys/kernel/random/boot_id", "another")

    def differ(self, path, text):
        """Give one file another text on the second node, or with None make it missing there."""
        other = self.folder / "other-file"
        if text is not None:
            other.write_text(text)
        self.program("python3", PYTHON.format(python=sys.executable, swapped={str(path): str(other)}))
