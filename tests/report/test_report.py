"""What a run leaves for its reader: the measures, the report and the page."""

import csv
import io
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import harness
from harness.report import wording
from tests.forked import command
from tests.support import AT_120, DRAFT, STANDIN

HOSTILE = "=1+1 `` ``` </details></pre> <img src=x onerror=alert(1)> $(touch pwned) $\\x$ | @all [a](b) \x1b[31m\n# h"
K4 = {"speculative": DRAFT["speculative"] | {"num_speculative_tokens": 4}}


def rows(result):
    return list(csv.DictReader(io.StringIO(harness.render(result, "csv"))))


@pytest.mark.charts
def test_each_rung_has_the_growth_of_the_servers_counters(rig):
    env = {"STANDIN_ACCEPTED": "3 if prompt == 100 else 1"}
    result = rig.run("prompt >= 121", server=K4, env=env, ladder={"prompt_tokens": [100, 120, 121]})
    low, *_, high, failing = result.findings[0].tested
    assert dict(low.measures) == {
        "ttft_seconds": 0.25,
        "tokens_per_second": 50,
        "acceptance_rate": 0.75,
        "acceptance_length": 4,
        "acceptance_by_position": (1, 1, 1, 0),
        "cache_hit_tokens": 0,
        "cache_hit_rate": 0,
    }
    assert (high.measures.acceptance_rate, high.restarts, failing.restarts) == (0.25, 0, 2)
    assert set(dict(failing.measures).values()) == {None}
    assert "| 75.0% |" in harness.render(result)
    cells = "".join(f"<td>{cell}</td>" for cell in ("0.25", "50.0", "75.0%", "4.00", "1.00, 1.00, 1.00, 0.00", "0"))
    assert cells in harness.render(result, "html")
    first, last = rows(result)[0], rows(result)[-1]
    assert (first["acceptance_rate"], first["restarts"], last["acceptance_rate"], last["restarts"]) == (
        "0.75",
        "0",
        "",
        "1",
    )


@pytest.mark.parametrize(("server", "first_token"), [({}, "0.25"), (K4 | {"args": {"disable-log-stats": True}}, "")])
def test_a_missing_counter_is_blank(rig, server, first_token):
    row = rows(rig.run(server=server))[0]
    assert (row["acceptance_rate"], row["acceptance_length"], row["ttft_seconds"]) == ("", "", first_token)


def test_the_report_is_in_the_order_of_a_bug_report(rig):
    report = harness.render(rig.run("prompt >= 120", server=DRAFT, ladder=AT_120))
    error = "`IndexError: index out of range in self` in `forward_static`"
    assert report.startswith(f"# [Bug]: Engine dies with {error} of `vllm/model.py` at `prompt_tokens` 120")
    parts = ["**Boundary", "| Result |", "## Launch", "## Request", "## Error", "## Environment", "<summary>The whole"]
    places = [report.index(part) for part in parts]
    assert places == sorted(places)
    assert "| Model runner | `V1` |" in report


def test_the_environment_is_asked_of_the_servers_own_python_once(rig, tmp_path):
    package = tmp_path / "checkout" / "vllm"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "collect_env.py").write_text(
        f"open({str(tmp_path / 'asked')!r}, 'a').write('x')\nprint('Its GPU: none')"
    )
    git = ["git", "-C", package.parent, "-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "start"]):
        subprocess.run([*git, *words], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    snapshot = tmp_path / "models--a--b" / "snapshots" / "abc123"
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text('{"max_position_embeddings": 4096}')

    for rig.out in (tmp_path / "first", tmp_path / "second"):
        server = {"command": STANDIN, "model": str(snapshot)}
        report = harness.render(rig.run(server=server, env={"PYTHONPATH": str(package.parent)}))
        assert f"| Source commit | `{commit}` |" in report
        assert "at abc123, limit 4096`" in report
        assert "Its GPU: none" in report
    assert (tmp_path / "asked").read_text() == "x"


def test_a_huge_run_still_fits_in_an_issue(rig):
    result = rig.run("prompt >= 120", description="😀" * 70_000, env={"VLLM_LONG": "y" * 70_000}, ladder=AT_120)
    (finding,) = result.findings
    finding = finding.model_copy(update={"failure": finding.failure.model_copy(update={"excerpt": "x\n" * 10**5})})
    for copies in (1, 256):
        variants = [finding.model_copy(update={"variant": {"server.env.VLLM_X": f"{n}" * 90}}) for n in range(copies)]
        report = harness.render(result.model_copy(update={"findings": variants, "cases": result.cases * copies}))
        assert len(report.replace("\n", "\r\n").encode("utf-16-le")) // 2 < 65_536
        assert "119 passes and 120 fails" in report
        assert MarkdownIt().render(report).count("<h2>Environment</h2>") == 1, "no fence was left open"


@pytest.mark.charts
def test_a_moved_folder_renders_the_same_and_masks_the_machine_that_ran_it(rig, monkeypatch, tmp_path):
    home = tmp_path / "people" / "alice"
    (home / "model").mkdir(parents=True)
    with monkeypatch.context() as there:
        there.setenv("HOME", str(home))
        there.setattr(socket, "gethostname", lambda: "spark-7f.lab.example")
        printed = {"MY_NOTE": "on spark-7f, see /home/bob/x and tcp://10.1.2.3:29500"}
        rig.run("prompt >= 120", server={"model": str(home / "model")}, env=printed, ladder=AT_120)
    before = {name: (rig.out / name).read_text() for name in ("report.md", "report.html", "repro.sh")}
    shutil.unpack_archive(shutil.make_archive("run", "zip", rig.out), "moved")
    shutil.rmtree(rig.out)
    shutil.rmtree(home)

    for name, form in zip(before, ("md", "html", "sh"), strict=True):
        assert command("report", "moved", "--format", form).stdout == before[name]
        assert "alice" not in before[name]
    for name in ("report.md", "report.html"):
        assert [word for word in ("spark-7f", "bob", "10.1.2.3") if word in before[name]] == []
    assert '"${HOME}"/model' in before["report.md"]


@pytest.fixture
def hostile(rig):
    blocks = {"name": HOSTILE, "description": HOSTILE, "issue": HOSTILE, "env": {"VLLM_TEXT": HOSTILE}}
    ladder = {"server.args.backend": ["a", HOSTILE]}
    return rig.run("flags['backend'] != 'a'", ladder=ladder, server={"model": "tiny/<b>"}, **blocks)


@pytest.mark.charts
def test_text_stays_text_in_markdown_csv_and_the_shell(rig, hostile):
    page = MarkdownIt("commonmark").enable("table").render(harness.render(hostile))
    assert [tag for tag in ("<img", "<a ", "<b>", "<h1>h", "\x1b") if tag in page] == []
    assert page.count("<details>") == page.count("</details>")
    assert rows(hostile)[-1]["value"].startswith("'=1+1")
    assert rig.repro().returncode == 1
    assert rig.seen("boot")[-1]["env"]["VLLM_TEXT"] == HOSTILE
    assert not Path("pwned").exists()


@pytest.mark.charts
def test_the_page_works_in_a_browser_without_a_network(rig, hostile):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    shutil.copy(rig.out / "report.html", "alone.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        page, asked, complaints = browser.new_context(offline=True).new_page(), [], []
        page.on("request", lambda request: asked.append(request.url))
        for event in ("console", "dialog", "pageerror"):
            page.on(event, lambda what: complaints.append(what))
        page.goto(Path("alone.html").absolute().as_uri())
        assert (len(asked), complaints) == (1, [])
        assert page.locator("img").count() == 1
        assert page.locator("#chart").evaluate("image => image.naturalWidth") > 900
        assert "<img src=x onerror=alert(1)>" in page.locator(".verdict").inner_text()
        assert page.locator("tr.edge td:nth-child(2)").all_inner_texts() == ["passes", "FAILS"]
        assert page.locator("#timeline tbody tr").count() == hostile.boots
        assert page.locator("#log-2").is_hidden()
        page.get_by_text(re.compile(r"^Boot 2\b")).click()
        assert "IndexError: index out of range in self" in page.locator("#log-2").inner_text()
        browser.close()


@pytest.mark.charts
def test_the_title_and_the_environment_are_those_of_the_variant(rig):
    matrix = {"model": ["tiny/good", "tiny/bad"], "num_speculative_tokens": [0, 3]}
    report = harness.render(rig.run("'bad' in flags['model'] and not k", server=DRAFT, ladder=None, matrix=matrix))
    assert report.splitlines()[0].endswith("(`bad`, `num_speculative_tokens=0`)")
    assert all(f"num_speculative_tokens={k}` |" in report for k in (0, 3))


@pytest.mark.parametrize(
    "model", ["org/Big-1B", "/models/Big-1B/", "/cache/hub/models--org--Big-1B/snapshots/12fd25f77366fa6b3b4b"]
)
def test_a_model_is_named_alike_wherever_it_lies(model):
    assert wording.short_model_name(model) == "Big-1B"
