"""The record of one walk down the list."""

from collections.abc import Iterator
from typing import Any

import attrs

from primdispatch.core.implementation import Conf
from primdispatch.core.problem import Problem
from primdispatch.core.reason import Reason
from primdispatch.desc.attr import Attr
from primdispatch.desc.operation import Desc
from primdispatch.dispatch import render
from primdispatch.dispatch.facts import facts
from primdispatch.dispatch.verdict import Verdict
from primdispatch.gpu.conf import GpuConf


@attrs.frozen(repr=False)
class Report:
    """The normalised problem and every entry's verdict. Print it, or show it in a notebook."""

    desc: Desc
    attr: Attr
    verdicts: tuple[Verdict, ...]
    measured: frozenset[str]  # the entries whose `seconds` is a timing, not an estimate
    _problem: Problem
    _threads: int
    _conf: Conf | None = attrs.field(eq=False)  # the chosen entry's

    @property
    def problem(self) -> str:
        """The sizes as a benchdnn descriptor."""
        return str(self.desc)

    @property
    def chosen(self) -> str | None:
        """The first entry that accepted."""
        return next((verdict.impl for verdict in self.verdicts if verdict.accepted), None)

    @property
    def source(self) -> str | None:
        """The chosen GPU kernel, in OpenCL C, CUDA C or Triton. None on the CPU."""
        return self._conf.program().source if isinstance(self._conf, GpuConf) else None

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""

        def listed(reasons: tuple[Reason, ...]) -> list[dict[str, Any]]:
            return [attrs.asdict(reason) for reason in reasons]

        return {
            "problem": self.problem,
            "normalised": self._facts(),
            "chosen": self.chosen,
            "verdicts": [
                {
                    "impl": verdict.impl,
                    "accepted": verdict.accepted,
                    "reasons": listed(verdict.reasons),
                    "waived": listed(verdict.waived),
                    "seconds": verdict.seconds,
                    "measured": verdict.impl in self.measured,
                    "summary": verdict.summary,
                }
                for verdict in self.verdicts
            ],
        }

    def __repr__(self) -> str:
        return render.plain(self._lines())

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        return render.for_terminal(self._lines(), console, options.max_width)

    def _repr_html_(self) -> str:
        return render.html(self._lines())

    def _facts(self) -> dict[str, str]:
        fpmath = self._conf.fpmath if self._conf else "strict"
        return facts(self.desc, self.attr, self._problem, self._threads, fpmath)

    def _lines(self) -> list[render.Line]:
        return render.lines(self.problem, self._facts(), self.verdicts, self.chosen, self.measured)
