"""The one formula behind every estimated time."""

from collections.abc import Sequence

import attrs

from primdispatch.host.isa import ISAS, Isa, host_isas

# Typical of one server core. Estimates are only compared with each other.
_BYTES_PER_SECOND = 11e9  # from beyond the core's own caches
_NUMPY_BYTES_PER_SECOND = 9e9  # read plus written, by an element-wise NumPy call
_SECONDS_PER_CALL = 2e-6  # one NumPy call or one launch of generated code


@attrs.frozen(kw_only=True)
class Work:
    """What one execution does."""

    flops: float = 0  # f32 operations at peak rate that take as long as the arithmetic does
    bytes: float = 0  # moved while the arithmetic waits
    threads: float = 1  # that share those two, less for uneven shares
    numpy_bytes: float = 0  # moved by NumPy's own loops, on one thread
    calls: float = 1


def seconds(work: Work, isa: Isa | None) -> float:
    """Without an ISA the arithmetic is BLAS's, which uses the widest that the CPU has."""
    peak = (isa or next(iter(host_isas()), ISAS[-1])).peak_flops
    shared = work.flops / peak + work.bytes / _BYTES_PER_SECOND
    serial = work.numpy_bytes / _NUMPY_BYTES_PER_SECOND + work.calls * _SECONDS_PER_CALL
    return shared / work.threads + serial


def total(works: Sequence[Work]) -> Work:
    """One after another."""
    return Work(
        flops=sum(work.flops / work.threads for work in works),
        bytes=sum(work.bytes / work.threads for work in works),
        numpy_bytes=sum(work.numpy_bytes for work in works),
        calls=sum(work.calls for work in works),
    )
