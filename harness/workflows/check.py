"""Everything that can be said of a scenario without starting it."""

from typing import Any

from pydantic import BaseModel

from harness.base.redact import Redactor
from harness.models.configs import Configs
from harness.models.warnings import ConfigWarning, concerns
from harness.runtime.protocol import Runtime
from harness.scenario import axes
from harness.scenario.schema import Scenario
from harness.workflows import plan


class Launch(BaseModel, frozen=True):
    """One variant's server, at the last rung."""

    variant: dict[str, Any]
    command: str
    served_limit: int | None
    target_limit: int | None
    draft_limit: int | None
    derived_from: dict[str, str]  # the config keys behind the last two


class Check(BaseModel, frozen=True):
    scenario: str
    ladder: dict[str, list[Any]]
    launches: list[Launch]
    warnings: list[ConfigWarning]
    unread: dict[str, str]  # for each model whose config could not be read, why
    notes: list[str]


def examine(scenario: Scenario, runtime: Runtime, configs: Configs, redactor: Redactor, notes: list[str]) -> Check:
    launches = []
    found: dict[object, ConfigWarning] = {}
    listed = scenario.model_copy(update={"scan": False})
    for index, variant in enumerate(axes.variants(scenario)):
        planned = plan.plan(listed, index, plan.Method())
        for rung in planned.problem.rungs:
            point = plan.point(scenario, planned, rung)
            limits = configs.limits(point.server)
            # Of the same concern at several rungs, the first says it all; but each rung too long is named.
            for concern in concerns(point, limits):
                once = concern.first_length is not None and scenario.axis is not None
                found.setdefault((index, concern.code) if once else concern.message, concern)
        models = {"target": limits.target, "draft": limits.draft}
        launches.append(
            Launch(
                variant=variant,
                command=runtime.describe(point.server),
                served_limit=limits.served,
                target_limit=limits.target and limits.target.length,
                draft_limit=limits.draft and limits.draft.length,
                derived_from={name: model.source for name, model in models.items() if model and model.source},
            )
        )
    check = Check(
        scenario=scenario.name,
        ladder=scenario.ladder,
        launches=launches,
        warnings=list(dict.fromkeys(found.values())),
        unread=configs.unread,
        notes=notes,
    )
    return Check.model_validate(redactor.data(check.model_dump(mode="json")))
