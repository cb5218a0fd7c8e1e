"""What the rest of crashladder may know about each runtime. Nothing outside `runtime/` tests a runtime's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    name: str  # as saved in a run, and shown in reports
    starts_server: bool = True  # crashladder starts it, and so chooses its settings and its GPUs
    runs_image: bool = False  # the server has an image's files, not this host's
    uses_docker: bool = False
    needs_launcher: bool = False
    inherits_variables: bool = True  # the server gets crashladder's own environment


PROCESS = Traits("process")
DOCKER = Traits("docker", runs_image=True, uses_docker=True, inherits_variables=False)
LAUNCHER = Traits("launcher", runs_image=True, needs_launcher=True)
ATTACHED = Traits("attached", starts_server=False, inherits_variables=False)
TRAITS = {traits.name: traits for traits in (PROCESS, DOCKER, LAUNCHER, ATTACHED)}
