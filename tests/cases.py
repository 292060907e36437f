"""The library's entries, and convolutions to try them on beside the oracle."""

import math

import attrs
import numpy as np
import oracle
import pytest

import primdispatch as pdx

TOLERANCE = {"float64": 1e-12, "float32": 2e-5, "float16": 1e-3, "bfloat16": 8e-3}
_MARGIN = 256  # elements, more than any tile's row
_SENTINEL = -77.0

_VERDICTS = pdx.explain(pdx.ConvDesc.parse("ic8ih8oc8kh3")).verdicts
_CANNOT_RUN = {
    v.impl: r.message for v in _VERDICTS for r in v.reasons if r.code in ("isa", "extra")
}
LISTED = [verdict.impl for verdict in _VERDICTS]
RUNNABLE = [entry for entry in LISTED if entry not in _CANNOT_RUN]


def algorithm_of(entry):
    return entry.split(":")[0]


def is_generated(entry):
    return entry.split(":")[1] not in ("numpy", "scipy")


def threads_for(entry):
    """For long runs: BLAS threads spin, and take several times as long on a busy machine."""
    return None if is_generated(entry) else 1


def entries(*algorithms):
    """Parameters for the entries of these algorithms, or of all; those that cannot run skip."""
    return [
        pytest.param(e, marks=pytest.mark.skipif(e in _CANNOT_RUN, reason=_CANNOT_RUN.get(e, "")))
        for e in LISTED
        if not algorithms or algorithm_of(e) in algorithms
    ]


def reasons(report, entry):
    """One entry's refusals, by code."""
    (verdict,) = (verdict for verdict in report.verdicts if verdict.impl == entry)
    return {reason.code: reason for reason in verdict.reasons}


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_close(actual, expected):
    """The promised relative L2 error, with NaN and Inf in the same places."""
    actual = np.asarray(actual)
    tolerance, actual = TOLERANCE[actual.dtype.name], actual.astype(np.float64)
    assert actual.shape == expected.shape
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    # Test data gives outputs near 1. The floor is for a few sums that happen to cancel.
    scale = max(np.linalg.norm(expected[finite]), 0.1 * math.sqrt(min(expected.size, 100)))
    assert np.linalg.norm(actual[finite] - expected[finite]) <= tolerance * scale


def _amid(values, filler):
    """A dense copy of `values`, and the buffer that has it between two margins."""
    buffer = np.full(values.size + 2 * _MARGIN, filler, values.dtype)
    inside = buffer[_MARGIN:-_MARGIN].reshape(values.shape)
    inside[...] = values
    return inside, buffer


def _per_axis(value):
    return attrs.Factory(lambda case: (value,) * len(case.size), takes_self=True)


@attrs.frozen
class Case:
    """`ic` and `oc` are per group. A post-op is an activation, "sum", or (op, operand kind)."""

    ic: int
    oc: int
    size: tuple
    kernel: tuple = _per_axis(3)
    groups: int = 1
    batch: int = 1
    stride: tuple = _per_axis(1)
    dilation: tuple = _per_axis(1)
    padding: tuple = _per_axis((0, 0))
    mode: str = "zeros"
    channels_last: bool = True
    weights_layout: str = "oix"  # x stands for the spatial axes
    bias: bool = True
    post_ops: tuple = ()
    dtype: str = "float32"
    planned: bool = True

    def but(self, **changes):
        return attrs.evolve(self, **changes)

    def data(self):
        x = normal(self.batch, self.groups * self.ic, *self.size, dtype=self.dtype)
        w = normal(self.groups * self.oc, self.ic, *self.kernel, seed=1) / math.sqrt(
            self.ic * math.prod(self.kernel)
        )
        b = normal(len(w), seed=2, dtype=self.dtype) if self.bias else None
        return x, w.astype(self.dtype), b

    def check(self, data=None, **attr):
        """Compare with the oracle, and return the result. `Unimplemented` passes through."""
        x, w, b = data or self.data()
        window = {"stride": self.stride, "dilation": self.dilation, "padding": self.padding}
        sums = oracle.conv(x, w, b, mode=self.mode, groups=self.groups, **window)
        expected, old, post_ops, operands = self._fused(sums)

        space = "dhw"[-len(self.size) :]
        letters = self.weights_layout.replace("x", space)
        w = w.transpose([("oi" + space).index(letter) for letter in letters]).copy()
        src, _ = _amid(self._stored(x), np.nan)
        out, buffer = _amid(self._stored(old), _SENTINEL)
        operands = [_amid(self._stored(operand), np.nan)[0] for operand in operands]
        options = {
            "padding_mode": self.mode,
            "groups": self.groups,
            "layout": "channels_last" if self.channels_last else None,
            "weights_layout": letters,
            "post_ops": post_ops,
        }
        if self.planned:
            plan = pdx.plan_conv(src, w, b, **window, **options, **attr)
            assert plan.impl.startswith(attr.get("impl", ""))
            plan(src, out, tuple(operands))
        else:
            pdx.conv(src, w, b, out=out, operands=operands, **window, **options, **attr)

        assert (buffer[:_MARGIN] == _SENTINEL).all()
        assert (buffer[-_MARGIN:] == _SENTINEL).all()
        np.testing.assert_array_equal(src, self._stored(x))
        assert_close(out, self._stored(expected))
        return out

    def _stored(self, logical):
        return np.moveaxis(logical, 1, -1) if self.channels_last else logical

    def _fused(self, y):
        """The result, what `out` holds before, and the library's post-ops and operands."""
        old, post_ops, operands = np.full(y.shape, np.nan, self.dtype), [], []
        for op in self.post_ops:
            if op == "sum":
                old = normal(*y.shape, seed=3, dtype=self.dtype)
                y = y + 0.5 * old.astype(np.float64)
                post_ops.append(pdx.Sum(0.5))
            elif isinstance(op, str):
                y = oracle.post_op(op, y)
                post_ops.append(op)
            else:
                name, kind = op
                kept = {"scalar": (), "channel": (1,), "row": (y.ndim - 1,)}.get(kind, range(5))
                shape = [n if axis in kept else 1 for axis, n in enumerate(y.shape)]
                operands.append(normal(*shape, seed=4 + len(operands), dtype=self.dtype))
                y = oracle.post_op(name, y, operands[-1])
                shape = None if kind == "full" else self._stored(operands[-1]).shape
                post_ops.append(pdx.Binary(name, shape))
        return y, old, post_ops, operands


def typical(entry, channels=20, size=(9, 11)):
    """A problem of the kind that this entry is for, scaled by `channels`."""
    dense = Case(channels, channels, size, padding=((1, 1),) * len(size))
    kinds = {
        "planar": dense.but(ic=3, oc=1 + channels % 4, channels_last=False),
        "depthwise": dense.but(ic=1, oc=1, groups=channels),
        "grouped": dense.but(ic=4, oc=4, groups=max(2, channels // 4 + channels % 4)),
        "pointwise": Case(channels, channels, size, (1,) * len(size)),
    }
    return kinds.get(algorithm_of(entry), dense)
