"""A replay's file is checked once, and after that a probe reads only what it sends."""

import json
import os
from pathlib import Path

import pytest

import harness
from harness.base.errors import UntestableError
from harness.probe.replay import Unsent
from harness.standalone.replayer import captured as exported
from harness.traffic import captured_file
from harness.traffic.captured_file import CapturedFile, read_captured

LINES = 3000


def write(name="file", lines=LINES):
    Path(name).write_text("".join(f'{{"prompt": "line {n}", "max_tokens": 1}}\n' for n in range(1, lines + 1)))
    return name


@pytest.fixture
def work(monkeypatch):
    """Count the requests that are parsed, and the line numbers that are walked over."""
    counts = {"parsed": 0, "walked": 0}
    parse, walk = exported.captured_request, CapturedFile.__iter__

    def parsed(record):
        counts["parsed"] += 1
        return parse(record)

    def walked(file):
        for line in walk(file):
            counts["walked"] += 1
            yield line

    monkeypatch.setattr(captured_file, "captured_request", parsed)
    monkeypatch.setattr(exported, "captured_request", parsed)
    monkeypatch.setattr(CapturedFile, "__iter__", walked)
    return counts


@pytest.mark.parametrize("limit", [{"only": [1, 1500, LINES]}, {"duration": 0.02}])
def test_a_probe_that_passes_costs_what_it_sends(rig, work, limit):
    result = rig.run(ladder=None, repeats=4, workload={"replay": write(), **limit})
    sent = len(rig.seen("request"))
    assert (result.exit_status, work["parsed"]) == (0, LINES + sent)
    assert work["walked"] <= sent + 3 * result.probes


def test_shrinking_reads_no_request_that_is_not_sent(rig, work):
    finding = rig.find("body.get('prompt') == 'line 9'", ladder=None, workload={"replay": write()})
    assert (finding.shrunk.lines, finding.shrunk.of, finding.unsent) == ([9], LINES, [(10, LINES)])
    assert work["parsed"] < LINES + 2 * len(rig.seen("request"))
    assert work["walked"] < 2 * LINES, "one walk finds the requests that were in flight"


def test_many_files_are_each_checked_once(work):
    names = [write(f"file-{number}", 10) for number in range(20)]
    for name in names * 2:
        read_captured(name)
    assert work["parsed"] == 200


def test_an_export_parses_only_the_lines_that_it_sends(work):
    assert [line for line, _ in exported.requests_in(write(), {7, 2000})] == [7, 2000]
    assert next(exported.requests_in("file", set()))[1]["body"]["prompt"] == "line 1"
    assert work["parsed"] == 3


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_each_request_is_found_again_on_its_line(codec, mark, ending):
    prompts = {number: "é\u2028\u0a0d😀" * number for number in range(1, 200, 2)}
    lines = [json.dumps({"prompt": prompts[n]}, ensure_ascii=False) if n % 2 else " " for n in range(1, 200)]
    Path("file").write_bytes((mark + ending.join(lines)).encode(codec))
    file = read_captured("file")
    assert {line: request["body"]["prompt"] for line, request in file.items()} == prompts
    assert dict(exported.requests_in("file", set())) == dict(file)
    assert (2 in file, file.get(2), 200 in file) == (False, None, False)


def test_a_line_without_an_end_is_refused(monkeypatch):
    monkeypatch.setattr("harness.base.decoding._LONGEST_LINE_MIB", 1)
    Path("file").write_text('{"prompt": "a"}\n' + "x" * 2**21)
    with pytest.raises(ValueError, match="file:2: a line may be at most 1 MiB"):
        read_captured("file")


def test_a_file_that_has_changed_is_checked_again():
    read_captured(write())
    Path("file").write_text('\n{"prompt": "new"}')
    assert dict(read_captured("file")) == {2: {"route": "/v1/completions", "body": {"prompt": "new"}}}


def test_a_line_that_changes_after_the_check_is_never_sent():
    file, path = read_captured(write()), Path("file")
    before = path.stat()
    path.write_text(path.read_text().replace('"line 2"', '"LINE 2"'))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file[1]["body"]["prompt"] == "line 1"
    with pytest.raises(UntestableError, match="file was changed or removed"):
        file[2]


def test_a_run_whose_file_goes_in_the_middle_of_a_probe_says_so(rig, monkeypatch):
    read = CapturedFile.__getitem__

    def read_and_remove(file, line):
        request = read(file, line)
        Path("file").unlink()
        return request

    monkeypatch.setattr(CapturedFile, "__getitem__", read_and_remove)
    result = rig.run(ladder=None, workload={"replay": write()})
    assert (result.exit_status, "was changed or removed while" in harness.render(result)) == (125, True)


def test_the_lines_that_were_not_sent_are_joined_into_ranges():
    Path("file").write_text('{"prompt": "a"}\n\n' * 10)  # on lines 1, 3 and so on to 19
    unsent = Unsent()
    unsent.begin(read_captured("file"), (), {11}).update({1, 3})
    assert unsent.ranges() == ((5, 9), (13, 19))
    unsent.begin(read_captured(write("other")), (31, 20, 30, 7, 2), set()).add(2)
    assert unsent.ranges() == ((5, 9), (13, 20), (30, 31))
