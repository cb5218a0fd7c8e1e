"""The settings that `--diagnose` gives a container, and the faults for which it asks for no core dump."""

from types import SimpleNamespace

from harness.base.terms import Kind, Symptom
from harness.commands.run.diagnose import diagnose
from harness.records.failure import Failure
from harness.records.followups import Effect, Retest
from harness.scenario.axes import point_at
from harness.scenario.schema import Point

POINT = Point.model_validate({"server": {"image": "vllm/vllm-openai:v0.29.0", "model": "tiny/model"}})


def servers_tried(message, asynchronous=True):
    failure = Failure(symptom=Symptom.CRASH, kind=Kind.GPU_FAULT, message=message, asynchronous=asynchronous)
    tried = []

    def retest(label, changes, boots):
        tried.append(point_at(POINT, changes).server)
        return Retest(effect=Effect.SAME_FAILURE, failure=failure)

    case = SimpleNamespace(boots=1, failing=None)
    diagnose(SimpleNamespace(case=case, point=lambda saved, changes: POINT, retest=retest), failure)
    return tried


def test_a_container_keeps_its_graphs_and_writes_neither_kind_of_core_file():
    _, server = servers_tried("CUDA error: misaligned address")
    assert (server.env["CUDA_COREDUMP_FILE"], server.container.ulimits["core"].hard) == ("| cat > /dev/null", 0)
    assert (server.args, "CUDA_LAUNCH_BLOCKING" in server.env) == ({}, False)


def test_a_fault_outside_cuda_gets_no_core_dump():
    assert len(servers_tried("HW Exception by GPU node-1")) == 1
    assert len(servers_tried("kernel, index out of bounds", asynchronous=False)) == 1
