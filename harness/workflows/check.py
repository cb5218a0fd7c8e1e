"""`crashladder check`: everything that can be said of a scenario without starting it."""

from typing import Any

from pydantic import BaseModel

from harness.base.files import cache_root
from harness.base.redact import Redactor
from harness.models.configs import Configs
from harness.models.warnings import ConfigWarning, config_warnings
from harness.runtime import registry
from harness.runtime.builds.catalog import Catalog
from harness.runtime.node import gpus, memory_cap
from harness.runtime.protocol import Runtime
from harness.scenario import axes
from harness.scenario.schema import Scenario


class CheckedLaunch(BaseModel, frozen=True):
    """One variant's server at the last rung, with its limits."""

    variant: dict[str, Any]
    command: str
    served_limit: int | None
    target_limit: int | None
    draft_limit: int | None
    derived_from: dict[str, str]  # the config keys behind the last two


class Check(BaseModel, frozen=True):
    """What `crashladder check` found."""

    scenario: str
    ladder: dict[str, list[Any]]
    launches: list[CheckedLaunch]
    warnings: list[ConfigWarning]
    unread: dict[str, str]  # for each model whose config could not be read, why
    notes: list[str]


def check_scenario(
    scenario: Scenario, runtime: Runtime, catalog: Catalog, configs: Configs, redactor: Redactor
) -> Check:
    """Return each variant's launch and limits, and the warnings from the models' configs at every rung."""
    launches, axis, here = [], scenario.axis, gpus.discover()
    notes = []
    warnings: dict[object, ConfigWarning] = {}
    rungs = [rung or {axis: 1} for rung in axes.fixed_rungs(scenario)] if axis else [{}]
    if axis == "prompt_tokens":
        rungs += [{axis: rung} for rung in scenario.ladder[axis] if axes.is_relative_rung(axis, rung)]
    for index, variant in enumerate(axes.variants(scenario)):
        for rung in rungs:
            point = axes.point_at(scenario, variant | rung)
            limits = configs.limits(point.server)
            for warning in config_warnings(point, limits):
                # An overrun is named once for each variant, and any other warning once for each wording.
                is_overrun = warning.first_length is not None and axis is not None
                warnings.setdefault((index, warning.code) if is_overrun else warning.message, warning)
        models = {"target": limits.target, "draft": limits.draft}
        server = memory_cap.capped(point.server, here)
        if server != point.server:
            notes = [memory_cap.NOTE]
        launch = runtime.describe(catalog.located(server))
        launches.append(
            CheckedLaunch(
                variant=variant,
                command=launch if isinstance(launch, str) else str(launch.masked(redactor)),
                served_limit=limits.served,
                target_limit=limits.target and limits.target.length,
                draft_limit=limits.draft and limits.draft.length,
                derived_from={name: model.source for name, model in models.items() if model and model.source},
            )
        )
    if not all(map(catalog.is_installed, axes.servers(scenario))):
        notes.append(f"a run installs vLLM into {cache_root()}")
    if obstacle := registry.cannot_start(scenario, runtime):
        notes.append(f"a run would be refused: {obstacle}")
    if scenario.hunt:
        notes.append("this scenario hunts, so it chooses its own traffic and has no ladder")
    found = {"launches": launches, "warnings": list(dict.fromkeys(warnings.values())), "unread": configs.unread}
    check = Check.model_validate({"scenario": scenario.name, "ladder": scenario.ladder, "notes": notes, **found})
    return Check.model_validate(redactor.data(check.model_dump(mode="json")))
