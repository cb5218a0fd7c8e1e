"""How the requests of a probe are told apart."""

from pydantic import BaseModel

from harness.traffic.parts import part_name


class RequestId(BaseModel, frozen=True):
    """Which request of a probe this is. With neither a number nor a line, it is the tiny one that follows a script."""

    part: tuple[int, ...] = ()  # the place of its part in each list of `steps` or `mix` around it
    number: int | None = None  # among the generated requests of that part, from 0
    turn: int = 1
    line: int | None = None  # in the file of a replay

    def __str__(self) -> str:
        """Name the request by its part, and then by its line in a replay, or by its number and any later turn."""
        if self.line is not None:
            return f"{part_name(self.part)}line {self.line}"
        if self.number is None:
            return "after the script"
        return f"{part_name(self.part)}{self.number}" + (f", turn {self.turn}" if self.turn > 1 else "")
