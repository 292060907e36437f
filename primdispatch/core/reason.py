"""Why an implementation refuses a problem."""

from typing import Literal

import attrs


@attrs.frozen
class Reason:
    """One objection. `code` and `kind` are stable; the wording is not.

    "unsupported" means that the entry cannot run the problem. "heuristic" means that it is
    probably slower, and forcing the entry waives it. `fix` is a change that removes the objection.
    """

    code: str
    kind: Literal["unsupported", "heuristic"]
    message: str
    actual: object = None
    wanted: object = None
    fix: str | None = None

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}" + (f" (fix: {self.fix})" if self.fix else "")


Refusal = tuple[Reason, ...]


def _mismatch(code: str, actual: object, wanted: object) -> str:
    return f"{code.replace('_', ' ')} is {actual}, want {wanted}"


def unsupported(
    code: str, actual: object, wanted: object, *, fix: str | None = None, message: str = ""
) -> Reason:
    message = message or _mismatch(code, actual, wanted)
    return Reason(code, "unsupported", message, actual, wanted, fix)


def heuristic(
    code: str, actual: object, wanted: object, *, fix: str | None = None, message: str = ""
) -> Reason:
    message = message or _mismatch(code, actual, wanted)
    return Reason(code, "heuristic", message, actual, wanted, fix)
