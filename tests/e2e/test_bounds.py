"""Every death is counted, every wait ends, and input past a limit is refused or cut."""

import re
import socketserver
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

import harness
from harness.base.redact import Redactor
from harness.runtime import log as logs
from tests import support
from tests.forked import command
from tests.support import NO_SAMPLE


def test_deaths_that_the_host_is_blamed_for_are_counted_and_are_no_pass(rig):
    result = rig.run({"when": "n == 4", "log": "disk"}, ladder={"prompt_tokens": [100, 200, 300]}, checks=NO_SAMPLE)
    (finding,) = result.findings
    deaths = sum(request["n"] == 4 for request in rig.seen("request"))
    assert (finding.conclusion, result.exit_status, deaths > 1) == ("inconclusive", 125, True)
    assert sum(row.restarts for row in finding.tested) == sum(row.restarts for row in result.probe_log) == deaths
    assert f"The server died {deaths} times" in harness.render(result)


def test_a_stream_of_empty_chunks_is_a_hang(rig):
    finding = rig.find({"when": "True", "do": "send empty chunks"}, ladder=None, timeouts={"stall": 1})
    assert finding.failure.symptom == "hang"


class Trickle(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(OSError):
            for byte in b"HTTP/1.1 200 OK\r\nX-Slow: " + b"z" * 600:
                self.wfile.write(bytes([byte]))
                time.sleep(0.5)


def test_max_time_holds_against_a_hub_that_trickles(rig, monkeypatch):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Trickle) as hub:
        hub.daemon_threads, hub.block_on_close = True, False
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.delenv("HF_HUB_OFFLINE")
        file = rig.write(env={"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_address[1]}"})
        done = support.command("run", file, "--max-time", "1s", timeout=50)
        hub.shutdown()
    assert (done.returncode, "--max-time of 1 s was reached" in done.stdout) == (125, True)


@pytest.mark.processes
def test_a_flooded_log_is_cut_and_keeps_its_failure(rig, monkeypatch):
    monkeypatch.setattr(logs, "KEPT_BYTES", 2**20)
    finding = rig.find("True", env={"STANDIN_FLOOD": "6"}, ladder=None)
    assert (finding.failure.exception, finding.confirmed) == ("IndexError", True)
    assert (rig.out / "logs/boot-1/server.log").stat().st_size < 3.2 * 2**20


def test_a_cut_keeps_the_start_the_first_failure_the_end_and_the_offsets(monkeypatch):
    monkeypatch.setattr(logs, "KEPT_BYTES", 1000)
    monkeypatch.setattr(logs, "_AROUND_A_FAILURE", 30)
    with closing(logs.Log(Path("log"), Redactor(), keeps=re.compile(rb"fatal"))) as log:
        offsets = []
        for number in range(3000):
            offsets.append(log.size)
            log.write(b"line %d%s\n" % (number, b" is fatal" * (number in {700, 900})))
        for number, first in ((5, b"line 5\n"), (2990, b"line 2990\n")):
            with log.open_at(offsets[number]) as file:
                assert file.readline() == first
        with log.open_at(offsets[600]) as file:
            rest = file.read()
    assert (rest.count(b"fatal"), b"line 700 is" in rest, rest.endswith(b"line 2999\n")) == (1, True, True)
    assert len(Path("log").read_bytes()) < 3200


def test_a_config_over_the_limit_is_refused_with_its_size(rig):
    Path("model").mkdir()
    Path("model/config.json").write_text("{" + " " * 17 * 2**20 + "}")
    assert "is over 16 MiB" in command("check", rig.write(server={"model": "./model"})).stdout


def test_a_replay_over_the_limit_is_refused_before_a_boot(rig, monkeypatch):
    monkeypatch.setattr("harness.traffic.captured_file._MOST_REQUESTS", 1000)
    Path("many.jsonl").write_text('{"prompt": "a"}\n' * 1001)
    with pytest.raises(harness.UsageError, match=r"many\.jsonl:1001: a replay may have at most 1,000 requests"):
        rig.run(ladder=None, workload={"replay": "many.jsonl"})
