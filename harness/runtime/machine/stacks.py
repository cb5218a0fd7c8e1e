"""Where `NO_STACKS` is imported from."""

from harness.standalone.supervisor.stacks import NO_STACKS as NO_STACKS
