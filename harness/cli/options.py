"""The panels of `--help`, and the options that several commands have."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer


@dataclass(frozen=True)
class Panel:
    """A group of options that `--help` shows together. The panel without a title comes first."""

    title: str | None = None

    def option(self, name: str, metavar: str, help: str, *, min: int | None = None) -> Any:
        """Declare an option that takes a value."""
        return typer.Option(name, metavar=metavar, help=help, min=min, rich_help_panel=self.title)

    def switch(self, name: str, help: str, *other_names: str) -> Any:
        """Declare an option that takes no value."""
        return typer.Option(name, *other_names, metavar="", help=help, rich_help_panel=self.title)


MAIN = Panel()
LIMITS = Panel("Limits")
SEARCH = Panel("The search")
AFTER = Panel("After a failure")
STARTING = Panel("Starting vLLM")
RUNNING = Panel("A server that is already running")
SUITES = Panel("Suites")

ScenarioFile = Annotated[Path, typer.Argument(metavar="SCENARIO", help="A YAML file, or the name of an example.")]
Scenarios = Annotated[
    list[Path], typer.Argument(metavar="SCENARIO...", help="YAML files, folders of them, or names of examples.")
]
FailedRun = Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run that found a failure.")]

Out = Annotated[Path | None, MAIN.option("--out", "DIR", "Where to write. The default is a new folder in results/.")]
Settings = Annotated[list[str] | None, MAIN.option("--set", "KEY=VALUE", "Change a setting. Repeatable.")]
Resume = Annotated[bool, MAIN.switch("--resume", "Continue the one in --out, or else the latest.")]
AsJson = Annotated[bool, MAIN.switch("--json", "Print JSON.")]
FrameFormat = Annotated[str, MAIN.option("--format", "md|csv|json", "What to print.")]
Sanitize = Annotated[bool, MAIN.switch("--sanitize", "Check each index inside the server, to see silent faults.")]
Yes = Annotated[
    bool,
    MAIN.switch("--yes", "Agree to kill a running server, reset this host again, or run another machine's run.", "-y"),
]

MaxTime = Annotated[str | None, LIMITS.option("--max-time", "TIME", "Stop after this long, such as 90m.")]
MaxBoots = Annotated[int | None, LIMITS.option("--max-boots", "N", "Stop after this many boots.", min=1)]

RuntimeName = Annotated[
    str | None, STARTING.option("--runtime", "NAME", "Such as docker, the default for an image, or process.")
]
Gpus = Annotated[str | None, STARTING.option("--gpus", "0,1", "Use only these GPUs, by index or UUID.")]
Servers = Annotated[
    int | None, STARTING.option("--servers", "N", "Keep this many servers up or booting, to wait less.", min=1)
]
Launcher = Annotated[
    str | None, STARTING.option("--launcher", "CMD", "Run images with this, not Docker: `apptainer exec --nv {image}`.")
]

Url = Annotated[str | None, RUNNING.option("--url", "URL", "Probe the server at this address.")]
Container = Annotated[str | None, RUNNING.option("--container", "NAME", "Probe the server in this container.")]
RestartCommand = Annotated[
    str | None, RUNNING.option("--restart-command", "CMD", "A shell command that restarts that server, and exits.")
]
LogCommand = Annotated[
    str | None, RUNNING.option("--log-command", "CMD", "A shell command that prints its log, and exits.")
]

Tags = Annotated[list[str] | None, SUITES.option("--tag", "TAG", "Only scenarios with this tag. Repeatable.")]
