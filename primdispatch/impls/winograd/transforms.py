"""The matrices of F(tile, 3): y = At [(G w Gt) * (Bt x B)] A."""

import functools

import attrs
import numpy as np
from numpy.polynomial import polynomial

from primdispatch.desc.dtypes import Array

# With infinity, these are the interpolation points. The usual 0, 1, 2 and their negatives give
# F(4,3) several times the error, too near the f32 tolerance.
_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 0.625, -0.625, 1.5, -1.5)}
TILES = tuple(_POINTS)


@attrs.frozen(eq=False)
class Transforms:
    source: Array  # Bt: (tile + 2, tile + 2)
    weights: Array  # G: (tile + 2, 3)
    sums: Array  # At: (tile, tile + 2)


@functools.cache
def transforms(tile: int) -> Transforms:
    """Toom-Cook: G and A evaluate polynomials at the points, and B interpolates."""
    points, side = np.array(_POINTS[tile]), tile + 2
    source, weights, sums = np.zeros((side, side)), np.zeros((side, 3)), np.zeros((tile, side))
    for row, point in enumerate(points):
        others = np.delete(points, row)
        source[row, :-1] = polynomial.polyfromroots(others)
        weights[row] = point ** np.arange(3) / np.prod(point - others)
        sums[:, row] = point ** np.arange(tile)
    source[-1] = polynomial.polyfromroots(points)
    weights[-1, -1] = sums[-1, -1] = 1
    return Transforms(source, weights, sums)
