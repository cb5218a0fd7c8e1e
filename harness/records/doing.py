"""What a journal is kept for: a run, a verification, the trials of a reduction, or a hunt."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field


class Running(BaseModel, frozen=True):
    """An ordinary run, which searches its scenario's ladder."""

    kind: Literal["running"] = "running"


class Verifying(BaseModel, frozen=True):
    """`verify` tries whether some changes fix the failure of a run."""

    kind: Literal["verifying"] = "verifying"
    run: str  # when that run started
    changes: dict[str, Any]
    replaced: dict[str, Any]  # what each of those was in the run
    files: dict[str, str]  # the SHA-256 of each file that the changed scenario reads
    sanitize: bool = False  # the changed server must also pass under the sanitizer


class Reducing(BaseModel, frozen=True):
    """`reduce` makes the failure of one variant of a run smaller."""

    kind: Literal["reducing"] = "reducing"
    run: str  # when that run started
    variant: int


class Hunting(BaseModel, frozen=True):
    """`hunt` makes up traffic from a seed."""

    kind: Literal["hunting"] = "hunting"
    seed: int


Doing = Annotated[Running | Verifying | Reducing | Hunting, Field(discriminator="kind")]
