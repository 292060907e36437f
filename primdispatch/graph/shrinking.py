"""The problem of smaller arrays, from that of larger ones.

A conf serves its problem and any band of it, so it serves fewer rows, or a smaller image with the
same padding. That spares a new size the checks of its arguments and the dispatch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import attrs

from primdispatch.core.problem import Problem
from primdispatch.core.strides import Shape
from primdispatch.core.view import Form, View
from primdispatch.ops import elementwise
from primdispatch.ops.convolution.problem import Convolution
from primdispatch.ops.lines import Lines
from primdispatch.ops.matmul.problem import Matmul, folded, folded_extent
from primdispatch.ops.window import triple
from primdispatch.runtime.primitive import Primitive

Forms = Mapping[str, Form]  # by role, with the result's as "dst"
Arrange = Callable[[str, View], View]


def shrunk(
    primitive: Primitive, arrange: Arrange, before: Forms, forms: Forms
) -> tuple[Problem, Arrange] | None:
    """For `forms`, if the conf that was made for `before` serves them."""
    p, src, dst = primitive.problem, forms["src"], forms["dst"]
    for role, form in forms.items():
        if form.shape != (shape := before[role].shape) and (
            role == "weights" or not _fits(form.shape, shape)
        ):
            return None
    if isinstance(p, elementwise.Elementwise) and not primitive.target.gpu:
        shape, arrange = elementwise.as_stored(dst)
        return attrs.evolve(p, shape=shape), arrange
    if not primitive.conf.cuts:
        return None
    if isinstance(p, Convolution):
        smaller = _image(p, src.shape, dst.shape)
        return (smaller, arrange) if smaller else None
    if isinstance(p, Matmul):
        return _rows(p, forms["weights"].shape, dst.shape)
    if isinstance(p, Lines) and p.inner == 1 and src.shape[-1] == before["src"].shape[-1]:
        return attrs.evolve(p, outer=math.prod(src.shape) // p.channels), arrange
    return None


def _fits(shape: Shape, within: Shape) -> bool:
    """A size of 0 or 1 can change what a problem is."""
    return all(n == most or 1 < n < most for n, most in zip(shape, within, strict=True))


def _image(p: Convolution, src: Shape, dst: Shape) -> Convolution | None:
    cells, outputs = triple(src[2:]), triple(dst[2:])
    # With a stride, the last window must end as far from the edge as before.
    axes = zip(p.in_size, cells, p.out_size, outputs, p.strides, strict=True)
    if not p.transposed and any(a - b != (c - d) * stride for a, b, c, d, stride in axes):
        return None
    return attrs.evolve(p, batch=src[0], in_size=cells, out_size=outputs)


def _rows(p: Matmul, weights: Shape, dst: Shape) -> tuple[Matmul, Arrange]:
    weights = (1,) * (len(dst) - len(weights)) + weights
    _, repeats, rows = folded_extent(dst, weights)

    def arrange(role: str, view: View) -> View:
        return view if role == "weights" else folded(view, dst, weights)

    return attrs.evolve(p, repeats=repeats, rows=rows), arrange
