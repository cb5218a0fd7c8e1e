"""What every runtime must do. It is a program, so that it can also run inside another host's namespaces."""

import sys
import tempfile
import uuid
from pathlib import Path

import httpx

import harness
from harness.base.redact import Redactor
from harness.records.deployment import Deployment
from harness.runner.options import Options
from harness.runtime.log import Log
from harness.runtime.protocol import Boot, NodeNews
from harness.runtime.registry import RUNTIMES
from tests.support import until


def conform(scenario, **options):
    """Start the stand-in with a runtime, and end it in each way that the runner may."""
    runtime, server = Options(**options).runtime_for(scenario), scenario.server
    assert runtime.name in (*RUNTIMES, "launcher", "attached"), "`verify` finds it in the table by its name"
    runtime.prepare(server, lambda activity: None)
    assert isinstance(runtime.describe(server), Deployment) == runtime.starts_server
    assert not runtime.clear(uuid.uuid4().hex, {}), "a boot that never began has left nothing"
    for ending in ("stop", "kill", "clear") if runtime.starts_server else ("stop",):
        with tempfile.TemporaryDirectory() as folder:
            boot = Boot(1, uuid.uuid4().hex, Log(Path(folder, "server.log"), Redactor()))
            instance = runtime.start(server, boot)
            try:
                _serves(instance, boot, runtime)
                if ending == "kill":
                    instance.kill()
                if ending == "clear":  # as a later run does, which has only the journal
                    assert Options(**options).runtime_for(scenario).clear(boot.mark, instance.handle()), "write `clear`"
                if ending != "stop":
                    until(lambda instance=instance: not instance.state().running)
            finally:
                instance.stop()
                instance.stop()
                boot.log.close()
            assert _is_healthy(instance) != instance.is_ours, "only a server that it started is ended"
            assert not runtime.clear(boot.mark, instance.handle())


def _serves(instance, boot, runtime):
    until(lambda: instance.is_listening() and _is_healthy(instance))
    assert (instance.state().running, instance.is_ours) == (True, runtime.starts_server)
    assert (instance.url.startswith("http://127.0.0.1:"), instance.news(1, print)) == (True, NodeNews())
    if instance.is_ours:
        until(lambda: b"startup complete" in boot.log.path.read_bytes())


def _is_healthy(instance):
    try:
        return httpx.get(f"{instance.url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


if __name__ == "__main__":
    conform(harness.load_scenario(sys.argv[1]))
