"""What the commands have in common."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import harness
from harness.base.errors import UsageError

if TYPE_CHECKING:
    from harness import Scenario
    from harness.runner.site import Site


def option(help: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


ScenarioFile = Annotated[Path, typer.Argument(metavar="SCENARIO", help="A YAML file, or the name of an example.")]
RuntimeName = Annotated[str | None, option("The default is docker if there is an image.", "docker|process")]
Out = Annotated[Path | None, option("The run folder. The default is a new one under results/.", "DIR", "--out")]
Settings = Annotated[list[str] | None, option("Change a setting. Repeatable.", "AXIS=VALUE", "--set")]
AsJson = Annotated[bool, option("Print JSON.", None, "--json")]
Launcher = Annotated[str | None, option("Run images with this, not Docker: 'apptainer exec --nv {image}'.", "CMD")]
Gpus = Annotated[str | None, option("Use only these GPUs, by index or UUID.", "0,1")]
Tags = Annotated[list[str] | None, option("Only scenarios with this tag. Repeatable.", "TAG", "--tag")]


def site() -> "Site":
    """Call it first: the Hub's library reads its variables as it is imported."""
    from harness.runner.site import load_site

    found = load_site()
    found.apply()
    return found


def load(file: Path, assignments: list[str] | None) -> "Scenario":
    from harness.scenario import examples
    from harness.scenario.overrides import parse_assignments

    if not file.exists():
        file = examples.shipped().get(str(file), file)
    return harness.load_scenario(file, parse_assignments(assignments or ()))


def parsed(flag: str, parse: Any, text: str | None) -> Any:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None
