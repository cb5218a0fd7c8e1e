"""The flags that crashladder changes for one boot. They are no part of the launch that a person repeats."""

from harness.runtime.protocol import Boot
from harness.scenario.schema import Server

WATCHDOG = "watchdog-config"


def added(server: Server, boot: Boot, folder: str) -> Server:
    """Return the server with the flags of this boot. `folder` is one in which the server can write."""
    args = dict(server.args)
    if "device-ids" in args and boot.gpus:  # it sees only the GPUs that it is given, and numbers them from 0
        args["device-ids"] = ",".join(map(str, range(len(boot.gpus))))
    if boot.dump_after and not any(flag.startswith(WATCHDOG) for flag in args):
        args[WATCHDOG] = {"timeout": boot.dump_after, "check_interval": 1, "dump_dir": folder}
    return server.model_copy(update={"args": args})
