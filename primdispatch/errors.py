"""What the library raises and warns of."""

from typing import Any


class InvalidArguments(ValueError):
    """The problem makes no sense. The message names the argument and its value."""


class Unimplemented(NotImplementedError):
    """The problem is valid but no implementation accepts it. `report` gives every refusal."""

    def __init__(self, report: Any) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return f"no implementation accepts this problem\n\n{self.report}"


class PerformanceWarning(RuntimeWarning):
    """The result is right, but it comes much more slowly than it could."""
