"""The one conformance test, for each runtime that needs no engine. `tests/real` runs it in Docker and over real SSH."""

from pathlib import Path

import pytest

import harness
from tests.conformance import conform
from tests.e2e.test_attached import theirs  # noqa: F401
from tests.nodes import SERVER

pytestmark = pytest.mark.processes


@pytest.mark.parametrize("placement", [{}, SERVER], ids=["one node", "two nodes"])
@pytest.mark.parametrize("in_launcher", [False, True], ids=["process", "launcher"])
def test_a_runtime_that_starts_processes_conforms(rig, nodes, placement, in_launcher):
    nodes.program("launch", 'shift; exec "$@"', there=False)
    Path("image.sif").touch()
    image = {"image": str(Path("image.sif").absolute())} if in_launcher else {}
    conform(harness.load_scenario(rig.write(server=placement | image)), launcher="launch {image}")
    assert len(rig.seen("boot")) == 3 * placement.get("nodes", 1)


def test_the_runtime_for_a_running_server_conforms(rig, theirs):  # noqa: F811
    theirs.start()
    conform(harness.load_scenario(rig.write()), runtime=harness.Attach(theirs.url))
    assert len(rig.seen("boot")) == 1
