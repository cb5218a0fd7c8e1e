"""Collects scenario files as tests. pytest loads this everywhere, so it imports little until asked."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

import harness

_SUFFIXES = {".yaml", ".yml"}


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the --crashladder options."""
    group = parser.getgroup("crashladder")
    group.addoption("--crashladder", action="store_true", help="Collect YAML files as crashladder scenarios.")
    group.addoption("--crashladder-set", action="append", default=[], metavar="KEY=VALUE", help="Change a setting.")
    group.addoption("--crashladder-out", metavar="DIR", help="Where run folders go. The default is results/.")
    parser.addini("crashladder_files", "Glob patterns of the scenario files for --crashladder.", type="args")


def pytest_configure(config: pytest.Config) -> None:
    """Register the marker of scenario tests."""
    if config.getoption("crashladder"):
        config.addinivalue_line("markers", "crashladder: a scenario file, run against a real server")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    """Collect a YAML file as a scenario, unless it is hidden, in a run folder, or not among the patterns."""
    if not parent.config.getoption("crashladder") or file_path.suffix not in _SUFFIXES:
        return None
    if file_path.name.startswith(".") or file_path.with_name("journal.jsonl").exists():
        return None
    patterns = parent.config.getini("crashladder_files")
    # A file that is named on pytest's command line need not fit the patterns.
    wanted = not patterns or parent.session.isinitpath(file_path) or any(map(file_path.match, patterns))
    return ScenarioFile.from_parent(parent, path=file_path) if wanted else None


class ScenarioFile(pytest.File):
    """A scenario file, which holds one test."""

    def collect(self) -> Iterator[pytest.Item]:
        """Yield the file's test."""
        item = ScenarioItem.from_parent(self, name=self.path.stem)
        item.add_marker("crashladder")
        yield item


class ScenarioItem(pytest.Item):
    """The test that runs one scenario."""

    def runtest(self) -> None:
        """Run the scenario, and fail unless every finding is as expected. A hunt fails if it finds anything."""
        from harness.base import folders
        from harness.base.errors import ExitStatus
        from harness.cli.shared import apply_site, load
        from harness.commands.hunt.block import hunt_as_written
        from harness.public import views
        from harness.report import hunt, remarks
        from harness.runner.options import Options

        site = apply_site()
        scenario = load(self.path, self.config.getoption("crashladder_set"))
        folder = folders.new(scenario.name, Path(self.config.getoption("crashladder_out") or folders.RESULTS))
        result: harness.Result | harness.Hunt
        if scenario.hunt:
            options = Options(gpus=site.gpus, launcher=site.launcher)
            result = hunt_as_written(scenario, options, folder, resume=False, on_progress=None)
            summary = hunt.closing(views.public_hunt(result), str(folder))
        else:
            result = harness.run(scenario, out=folder, gpus=site.gpus, launcher=site.launcher, servers=site.servers)
            outcomes = ", ".join(dict.fromkeys(f.outcome.words for f in result.findings if f.outcome))
            summary = f"{outcomes}\n{remarks.closing(views.public_result(result), str(folder))}"
        self.user_properties.append(("run", str(folder)))
        if result.skipped:
            pytest.skip(result.stopped_because or "")
        if result.exit_status == ExitStatus.INTERRUPTED:
            raise KeyboardInterrupt
        if result.exit_status:
            pytest.fail(summary, pytrace=False)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        """Show crashladder's own errors as a message, without a traceback."""
        is_our_error = isinstance(excinfo.value, harness.CrashladderError)
        return str(excinfo.value) if is_our_error else super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        """Return the location and the name that pytest shows."""
        return self.path, 0, f"scenario {self.name}"
