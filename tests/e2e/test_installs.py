"""Installs of vLLM: their second step, their variants, and those that are broken."""

import platform
from pathlib import Path

import pytest

import harness
from harness.builds import community, wheels
from harness.builds.mirrors import Mirrors
from harness.builds.venvs import Venv
from harness.logs.resolved import resolved_settings
from harness.records.build import Build
from tests.project import SERVER, WHEELS, Project, installed
from tests.support import boundary

DOWNLOAD = """
if __import__("sys").argv[1:] == ["download-kernels"]:
    raise SystemExit({ending})
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    return lambda count, **options: Project(tmp_path / "project", count, **options).use(monkeypatch)


def with_flashinfer(made, number, ending):
    """Give a commit's wheel FlashInfer without its kernels, and the command that fetches them."""
    tree = made.trees[number]
    tree["vllm/cli.py"] = DOWNLOAD.format(ending=ending) + tree["vllm/cli.py"]
    tree["vllm/entrypoints/cli/download_kernels.py"] = ""
    made.publish(number, more={"flashinfer/__init__.py": ""})
    made.publish_dependency(1, "pip")


def test_a_wheel_gets_flashinfers_kernels_before_it_boots(rig, project, tmp_path):
    with_flashinfer(made := project(1), 0, f"open({str(tmp_path / 'kernels')!r}, 'w').close()")
    fault = f"not __import__('os').path.exists({str(tmp_path / 'kernels')!r})"
    assert rig.find(fault, server=SERVER | {"vllm": made.commits[0]}).conclusion == "no-failure"


def test_a_wheel_whose_kernels_cannot_be_fetched_is_not_tested(rig, project):
    with_flashinfer(made := project(1), 0, "'no route to the index'")
    result = rig.run(server=SERVER | {"vllm": made.commits[0]})
    assert (result.exit_status, result.boots, installed()[0]) == (125, 0, [])
    assert "no route to the index" in result.findings[0].reason


def test_a_server_that_runs_other_code_than_usual_says_so_in_its_settings():
    Path("log").write_text("WARNING FlashInfer kernels are disabled: ...\nINFO Launching Rust frontend: vllm-rs\n")
    assert resolved_settings(Path("log")) == {"flashinfer": "off", "frontend": "Rust"}


@pytest.mark.parametrize(("behind", "status"), [(True, 125), (False, 0)])
def test_a_variant_of_nightly_that_is_no_longer_built_is_refused(rig, project, monkeypatch, behind, status):
    made = project(2).use(monkeypatch, variant="cu129")
    made.publish(1, "nightly")
    made.publish(0 if behind else 1, "nightly/cu129")
    for number, commit in enumerate(made.commits):
        made.publish(number, f"{commit}/cu129")
    result = rig.run(server=SERVER | {"vllm": "nightly"}, options=WHEELS)
    assert (result.exit_status, f"has stayed at {made.commits[0][:12]}" in str(result.findings)) == (status, behind)


@pytest.mark.parametrize(
    ("name", "variant", "tag"),
    [
        ("0.36.0", "cu132", "v0.36.0"),
        ("nightly", "cu132", "nightly"),
        ("0.32.0", "cu129", "v0.32.0-cu129"),
        ("0.32.0", "cu130", "v0.32.0"),
        ("0.36.0", "cu129", None),
        ("0.36.0", "cu130", None),
        ("nightly", "cu129", None),
    ],
)
def test_only_an_image_that_vllm_publishes_is_named(name, variant, tag):
    mirrors = Mirrors()
    assert (None if mirrors.missing_image(name, variant) else mirrors.image(name, variant).partition(":")[2]) == tag


@pytest.mark.parametrize(
    ("machine", "version", "backend"),
    [("aarch64", "0.19.1", "cu129"), ("aarch64", "0.36.0", None), ("x86_64", "0.19.1", None)],
)
def test_an_old_release_gets_a_pytorch_with_cuda_on_a_spark(monkeypatch, machine, version, backend):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert Venv(Build(version=version), None).torch_backend == backend


@pytest.mark.parametrize(
    "error",
    [
        "ImportError: libcudart.so.12: cannot open shared object file: No such file or directory",
        "ImportError: libtorch_cuda.so: cannot open shared object file: No such file or directory",
        "ImportError: /venv/vllm/_C.abi3.so: undefined symbol: _ZN3c104cuda9SetDeviceEa",
        "RuntimeError: FlashInfer top-p/top-k sampling unavailable: no kernels. Unset VLLM_USE_FLASHINFER_SAMPLER=1.",
    ],
)
def test_the_error_of_a_broken_install_is_the_hosts(error):
    frame = 'File "/venv/site-packages/vllm/entrypoints/cli/main.py", line 3, in <module>'
    Path("log").write_text(f"Traceback (most recent call last):\n  {frame}\n    import vllm._C\n{error}\n")
    assert harness.explain("log").kind == "host-error"


@pytest.mark.parametrize("damage", ["import xgrammar_that_is_missing", "import os; os.kill(os.getpid(), 4)"])
def test_a_build_that_cannot_be_imported_is_no_failure_of_vllm(rig, project, damage):
    made = project(4)
    made.trees[3]["vllm/model.py"] = damage
    made.publish(3)
    result = rig.run(server=SERVER, ladder=made.between(0, 3))
    assert (result.exit_status, result.findings[0].saw_failure) == (125, False)
    assert "the install or the host is broken, since vLLM cannot be imported" in harness.render(result)


def test_an_import_error_is_bisected_if_look_for_names_it(rig, project):
    made = project(2)
    made.trees[1]["vllm/model.py"] = "import xgrammar_that_is_missing"
    made.publish(1)
    finding = rig.find(server=SERVER, ladder=made.between(0, 1), look_for={"exception": "ModuleNotFoundError"})
    assert boundary(finding) == ("boundary", *made.commits, True)


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_demo_pins_the_wheel_and_the_pytorch_of_this_processor(monkeypatch, tmp_path, machine):
    asked = []

    def install(venv, arguments, variables):
        asked.extend([Path(arguments[1]).read_text(), *arguments[-2:]])
        (venv / "lib/python3/site-packages").mkdir(parents=True)

    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(wheels, "install", install)
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    for minor in range(11, 15):
        Path(f"torch-2.13.0+cpu-cp3{minor}-cp3{minor}-manylinux_2_28_x86_64.whl").touch()
    wheels.install_community_build(tmp_path / "venv", "0.29.0", {})
    start, torch = {"x86_64": ("e2d12411", "--find-links"), "aarch64": ("8c0389dc", "--torch-backend")}[machine]
    assert (f"sha256:{start}" in asked[0], asked[1]) == (True, torch)
    assert "it is for Linux" not in str(community.missing_requirement())
