"""One entry's answer, as users see it."""

import attrs

from primdispatch.core.reason import Reason


@attrs.frozen
class Verdict:
    """`seconds` is the estimated or measured time of a call, where the entry could run."""

    impl: str
    reasons: tuple[Reason, ...]
    waived: tuple[Reason, ...] = ()  # heuristic refusals that `impl` overrode
    seconds: float | None = None
    summary: str = ""

    @property
    def accepted(self) -> bool:
        return not self.reasons
