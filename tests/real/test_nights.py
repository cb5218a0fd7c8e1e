"""Real nights: the CPU scenarios on two releases of vLLM."""

import pytest

import harness
from tests.support import ROOT, command

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("cpu")]


def test_two_releases_fail_alike_and_compare_says_so():
    for version in ("0.29.0", "0.32.0"):
        settings = ["--set", f"vllm={version}"]
        done = command("run", ROOT / "scenarios", "--tag", "cpu", *settings, "--out", f"results/{version}")
        assert done.returncode == 0, done.stderr
    print(command("compare", "results/0.29.0", "results/0.32.0").stdout)
    frame = harness.compare("results/0.29.0", "results/0.32.0").set_index("scenario")
    assert set(zip(frame["build_before"], frame["build_after"], strict=True)) == {("0.29.0", "0.32.0")}
    assert frame["result_after"]["cpu-short-draft"] == "496 / 497 IndexError"
    assert frame["result_after"]["cpu-short-draft-k"] == "11 / 12 IndexError"
    assert frame["result_after"]["cpu-speculative-length-refusal"] == "256 / 257 config-error"
    assert set(frame["change"]) == {"unchanged"}
    assert harness.load_result("results/0.32.0/cpu-short-draft").boots == 3  # the edge twice, and the rung above it


@pytest.mark.parametrize(
    ("name", "sides", "said"),
    [
        ("null-block-hang", (None, "0.28.0"), "The last release that was seen to have it is 0.28.0."),
        ("embedding-at-max-length-hang", ("0.32.0", "0.31.0"), "The first fixed release is 0.32.0."),
    ],
)
def test_a_real_hang_is_bisected_from_release_numbers_alone(name, sides, said):
    done = command("demo", name, "--vllm", "[0.27.1, 0.32.0]", "--out", "run")
    (finding,) = harness.load_result("run").findings
    assert (done.returncode, said in done.stdout, (finding.passes_at, finding.fails_at)) == (0, True, sides), (
        done.stdout
    )
