"""The contract between the dispatcher and an algorithm."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import attrs

from primdispatch.core.cost import Work, seconds
from primdispatch.core.problem import Extent, Layout, Problem, Triple
from primdispatch.core.reason import Refusal
from primdispatch.desc.dtypes import Array
from primdispatch.desc.memory import Packing
from primdispatch.host.gpu import Gpu
from primdispatch.host.isa import Isa

GENERATED = "generated"  # in `Algorithm.executors`: one entry for each row of the ISA table

# A function and its arguments, which are not to be touched before it is called.
Call = tuple[Any, ...]

# run(src, packed weights, bias, dst, operands, scratch) gives the calls that compute dst, in order.
# It makes views but reads no values, so a plan can replay its calls on other arrays. Data is
# indexed (n, d, h, w, c) whatever its layout.
Runner = Callable[[Array, Array, Array | None, Array, Sequence[Array], Array], Iterable[Call]]


@attrs.frozen
class Target:
    """The executor and the machine that an entry is asked about."""

    isa: Isa | None  # None for NumPy and SciPy
    threads: int
    l2_bytes: int
    max_scratch: int  # for choices that smaller bands cannot undo
    scratch_may_grow: bool = False  # the caller set no budget, so one block may take more
    gpu: Gpu | None = None  # on a GPU engine

    def waiting_bytes(self, nbytes: float) -> float:
        """Of this much data, the part that generated code waits for: more once it outgrows L2."""
        return nbytes * (0.1 + 0.3 * min(1.0, nbytes / (2 * self.threads * self.l2_bytes)))


class Executor(Protocol):
    """An algorithm's decisions for one problem. It holds no weights."""

    def scratch_bytes(self, p: Problem, extent: Extent, threads: int) -> int:
        """Memory to compute an output box of this size."""

    def build(self, p: Problem, threads: int) -> Runner:
        """Prepare to run `p`, which is the problem or a band of it, with zero padding."""


@attrs.frozen(kw_only=True)
class Conf:
    """An acceptance. The dispatcher's wrapper adapts the caller's arrays to what it names."""

    summary: str  # the decisions in words, for explain
    executor: Executor
    packing: Packing
    work: Work
    packing_work: Work  # counts where the weights are packed on each call
    # Both hold the problem's own types. None: any strides, and for the source any type.
    src_layout: Layout | None = Layout.CHANNELS_LAST
    dst_layout: Layout | None = Layout.CHANNELS_LAST
    takes_views: bool = False  # a band of a dense array will do, dense or not
    any_dilation: bool = False  # a band may have a smaller one, so that its copy has no gaps
    band_bytes: int | None = None  # scratch and result of a band, at which it runs best
    parallel_bands: bool = False  # each thread takes bands of its own
    blas_threads: bool = False  # else BLAS is held to one
    band_multiple: Triple = (1, 1, 1)  # bands waste least at multiples of this size
    interleaves: bool = False  # it writes a phase straight into the deconvolution's result
    fpmath: str = "strict"  # else the narrower type that it computes with
    # Gives the weights as the packed buffer where they are stored just so, to spare a single call
    # the packing; else None.
    in_place: Callable[[Array], Array | None] | None = None

    def seconds(self, p: Problem, isa: Isa | None) -> float:
        """The estimated time of one call, before any reorder of the data."""
        return seconds(self.work, isa) + p.packs_each_call * seconds(self.packing_work, isa)


@attrs.frozen
class Algorithm:
    """One line of an ordered list.

    `init_conf` is pure and imports no extra. It gives a conf, or all its reasons for refusing.
    """

    name: str
    executors: tuple[str, ...]
    init_conf: Callable[[Problem, Target], Conf | Refusal]
    kind: str = "direct"  # `algorithm` must be this or "auto"
