"""Asks a server's own Python about its environment. It runs after the server has stopped."""

import hashlib
import json
from contextlib import suppress

from harness.base.errors import UntestableError
from harness.base.files import cache_root
from harness.base.redact import Redactor
from harness.base.terms import Say
from harness.builds import patches
from harness.builds.catalog import Catalog
from harness.models import hub
from harness.models.configs import Configs
from harness.records.environment import Environment, ModelFacts
from harness.runtime import inherited
from harness.runtime.machine.host import this_host
from harness.runtime.protocol import Handle, Runtime
from harness.scenario import input_files
from harness.scenario.schema import Server

# Finds vLLM without importing it. The folders' times change whenever a package is installed.
_LOCATE = """
import importlib.util, json, os, site, subprocess
root = os.path.dirname(importlib.util.find_spec("vllm").submodule_search_locations[0])
def git(*words):
    try:
        return subprocess.run(["git", "-C", root, *words], capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""
commit = git("rev-parse", "HEAD") if os.path.exists(root + "/.git") else ""
commit += " with local changes" if commit and git("status", "--porcelain", "-uno") else ""
times = [os.stat(p).st_mtime for p in [root, *site.getsitepackages()] if os.path.exists(p)]
print(json.dumps({"commit": commit, "installed": [root, times]}))
"""
_PRINTED = ("VLLM_", "CUDA", "NCCL", "TORCH")
_LONGEST = 20_000  # characters of collect_env; a machine with eight GPUs gives about half that


def from_settings(server: Server, handle: Handle, configs: Configs, catalog: Catalog) -> Environment:
    """Return the build, models and patches of a server, without running anything."""
    limits = configs.limits(server)
    roles = (("target", limits.target, server.target_config), ("draft", limits.draft, server.draft_config))
    models = [
        ModelFacts(
            role=role, name=key[0], revision=configs.revisions.get(key), limit=its and its.length, changes=changes
        )
        for (role, its, changes), key in zip(roles, hub.models(server), strict=False)
    ]
    ran = handle.get("digest") or handle.get("image")
    digest = ran if "sha256:" in (ran or "") else None  # a launcher knows an image by its name or file alone
    known = Environment(
        image=catalog.located(server).image if ran else None,
        digest=digest,
        models=tuple(models),
        patches=input_files.hashes(server.patch),
        diffs=patches.texts(server),
    )
    named = catalog.facts(server)
    return known.model_copy(update=named | {"commit": named.get("commit") or handle.get("commit")})


def ask(
    runtime: Runtime, server: Server, gpus: tuple[str, ...] | None, so_far: Environment, redactor: Redactor, say: Say
) -> Environment:
    """Return `so_far` with the source commit and the output of vLLM's collect_env, if its Python can be run."""
    try:
        located = json.loads(runtime.python(server, ["-c", _LOCATE], gpus).splitlines()[-1])
    except (UntestableError, ValueError, IndexError):
        return so_far
    # collect_env takes ten seconds or more, and says the same until one of these changes.
    identity = redactor.data([located, so_far.digest or so_far.image, gpus, server.env, _inherited(), this_host().boot])
    kept = cache_root() / "environments" / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
    try:
        text = kept.read_text()
    except OSError:
        say("asking vLLM for its environment")
        try:
            printed = redactor.output(runtime.python(server, ["-m", "vllm.collect_env"], gpus))
        except UntestableError as error:
            text = f"collect_env failed: {error}"
        else:
            text = printed[max(printed.find("Collecting environment"), 0) :][:_LONGEST].strip()
            with suppress(OSError):
                kept.parent.mkdir(parents=True, exist_ok=True)
                kept.write_text(text)
    return so_far.model_copy(update={"commit": located["commit"] or so_far.commit, "collect_env": text or None})


def _inherited() -> dict[str, str]:
    """Return the variables that collect_env prints and that a server inherits from crashladder."""
    return {name: value for name, value in inherited.passed_on().items() if name.startswith(_PRINTED)}
