"""The flags that crashladder changes for one boot. They are no part of the launch that a person repeats."""

from harness.runtime.protocol import Boot
from harness.scenario.schema import Server

WATCHDOG = "watchdog-config"


def added(server: Server, boot: Boot, folder: str) -> Server:
    """Return a copy of the server with the flags that crashladder sets for this boot alone.

    `--device-ids` is renumbered for the boot's GPUs. If the boot asks for it and the scenario sets none, vLLM's
    watchdog is turned on, which writes the stacks of a stuck step to `folder`.
    """
    args = dict(server.args)
    if "device-ids" in args and boot.gpus:  # it sees only the GPUs that it is given, and numbers them from 0
        args["device-ids"] = ",".join(map(str, range(len(boot.gpus))))
    if boot.dump_after and not any(flag.startswith(WATCHDOG) for flag in args):
        args[WATCHDOG] = {"timeout": boot.dump_after, "check_interval": 1, "dump_dir": folder}
    return server.model_copy(update={"args": args})
