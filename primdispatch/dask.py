"""Convolution and filters of Dask arrays, split along any axes. It needs the `dask` extra."""

import bisect
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from primdispatch.api import binder, functions
from primdispatch.api.arrays import as_array
from primdispatch.api.functions import plan_conv
from primdispatch.core.counting import ceil_div
from primdispatch.desc.conv import ConvDesc
from primdispatch.desc.dtypes import Array
from primdispatch.desc.post_ops import Binary, Sum, as_post_ops
from primdispatch.errors import InvalidArguments

try:
    import dask.array as da
    from dask.array.utils import meta_from_array
    from dask.base import tokenize
    from dask.core import flatten
    from dask.highlevelgraph import HighLevelGraph
except ImportError as error:
    raise ImportError(
        "primdispatch.dask needs Dask: install primdispatch with its [dask] extra"
    ) from error

__all__ = ["conv"]


class _Window(NamedTuple):
    """How the outputs along one axis read the source. The defaults suit the batch."""

    span: int = 1
    stride: int = 1
    before: int = 0
    mode: str = "zeros"
    up: int = 1  # `stride` and `before` count so many places for each cell


class _Piece(NamedTuple):
    """Some cells of one source chunk, along one axis."""

    chunk: int
    start: int
    stop: int


class _Block(NamedTuple):
    """One chunk of the result, along one axis."""

    size: int
    pieces: list[_Piece]
    padding: tuple[int, int] = (0, 0)
    first: int = 0  # of its outputs
    origin: int = 0  # its first cell, which lies before 0 if it has wrapped around


def conv(
    src: Any,
    weights: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    padding_mode: str = "zeros",
    dilation: Any = 1,
    groups: int = 1,
    layout: str | None = None,
    weights_layout: str | None = None,
    algorithm: str = "auto",
    operands: Any = (),
    **attr: Any,
) -> Any:
    """`primdispatch.conv` as a lazy Dask array, with the same arguments but `out`.

    The arguments are checked now, and the weights and the bias are copied now. `threads` is for
    each task, and defaults to 1, since Dask already runs a task on each core.
    """
    source = _lazy("src", src)
    weights = as_array("weights", weights, detach=True).copy()
    bias = None if bias is None else as_array("bias", bias, detach=True).copy()
    post_ops = as_post_ops(attr.get("post_ops"))
    if "out" in attr or any(isinstance(op, Sum) for op in post_ops):
        raise InvalidArguments(
            "a Dask array is not written in place, so there is no out and no Sum: "
            "use Binary('add') with an operand"
        )
    options: dict[str, Any] = attr | {
        "stride": stride,
        "padding_mode": padding_mode,
        "dilation": dilation,
        "groups": groups,
        "layout": layout,
        "weights_layout": weights_layout,
        "algorithm": algorithm,
        "threads": 1 if attr.get("threads") is None else attr["threads"],
        # Each block's operand tells its own shape.
        "post_ops": [attrs.evolve(o, shape=None) if isinstance(o, Binary) else o for o in post_ops],
    }
    is_unbatched = source.ndim < weights.ndim
    batched = source[None] if is_unbatched else source

    # A plan for an empty batch checks the arguments and works out the geometry.
    empty = np.empty((0, *batched.shape[1:]), source.dtype)
    plan = plan_conv(empty, weights, bias, padding=padding, **options)
    desc, shape = plan.explain().desc, (batched.shape[0], *plan.out_shape[1:])
    assert isinstance(desc, ConvDesc)
    spans = (
        (taps - 1) * (gap + 1) + 1 for taps, gap in zip(desc.kernel, desc.dilates, strict=True)
    )
    modes = itertools.repeat(desc.padding_mode)
    channels = len(shape) - 1 if layout and layout.lower().endswith(("c", "last")) else 1
    space = [axis for axis in range(1, len(shape)) if axis != channels]
    windows = dict(
        zip(space, map(_Window, spans, desc.strides, desc.padding_l, modes), strict=True)
    )
    ops = [op for op in post_ops if isinstance(op, Binary)]
    others = []
    for index, operand in enumerate(binder.listed(operands, len(ops))):
        other = _lazy(f"operands[{index}]", operand)
        binder.check_operand(
            f"operand{index}", other, ops[index], shape[1:] if is_unbatched else shape
        )
        others.append(other[(None,) * (len(shape) - other.ndim)])
    if not shape[0]:
        return da.empty(shape, dtype=plan.out_dtype, chunks=-1)

    axes = [
        [_Block(shape[axis], list(_pieces(_edges(chunks), range(sum(chunks)))))]
        if axis == channels
        else list(_blocks(chunks, shape[axis], windows.get(axis, _Window())))
        for axis, chunks in enumerate(batched.chunks)
    ]
    layer = functools.partial(functions.conv, weights=weights, bias=bias, **copy.deepcopy(options))
    meta = np.empty((0,) * len(shape), plan.out_dtype)
    result = _assemble(
        "conv", batched, layer, others, axes, functools.partial(_padding, space), meta
    )
    return result[0] if is_unbatched else result


def _padding(space: Sequence[int], blocks: Sequence[_Block]) -> dict[str, Any]:
    return {"padding": [blocks[axis].padding for axis in space]}


def filtered(
    src: Any,
    function: Callable[..., Array],
    reaches: Mapping[int, tuple[Any, ...]],
    dtype: np.dtype[Any],
    keeps_mask: bool,
) -> Any:
    """For the filters' front ends. A reach is an axis's outputs, and the fields of its window.

    `function` gives a chunk of the result from its cells and `places`. Those are, for each axis,
    the first of the cells, the first output and the count of outputs.
    """
    _check_sizes("input", src)
    wanted = [reaches.get(axis, (size,)) for axis, size in enumerate(src.shape)]
    meta = np.empty((0,) * src.ndim, dtype)
    if not src.size:
        return da.zeros([outputs for outputs, *_ in wanted], dtype=dtype, chunks=-1)
    if keeps_mask and isinstance(meta_from_array(src), np.ma.MaskedArray):
        meta = np.ma.masked_array(meta)
    axes = [
        list(_blocks(chunks, outputs, _Window(*window)))
        for chunks, (outputs, *window) in zip(src.chunks, wanted, strict=True)
    ]
    return _assemble("filter", src, function, [], axes, _places, meta)


def _places(blocks: Sequence[_Block]) -> dict[str, Any]:
    return {"places": [(block.origin, block.first, block.size) for block in blocks]}


def _lazy(name: str, value: Any) -> Any:
    is_chunked = hasattr(value, "chunks")  # by Dask, Zarr, HDF5 or xarray
    array = da.asarray(value if is_chunked else as_array(name, value))
    as_array(name, meta_from_array(array))  # refuses masked and complex chunks
    _check_sizes(name, array)
    return array


def _check_sizes(name: str, array: Any) -> None:
    if np.isnan(array.shape).any():
        raise InvalidArguments(f"{name} has chunks of unknown size; call its compute_chunk_sizes()")


def _edges(chunks: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(chunks)]


def _blocks(chunks: Sequence[int], outputs: int, window: _Window) -> Iterator[_Block]:
    """The source's chunks over the stride, so that regular chunks stay regular, as Zarr needs."""
    edges, done = _edges(chunks), 0
    sizes = [ceil_div(chunk * window.up, window.stride) for chunk in chunks if chunk]
    upcoming = itertools.chain(sizes[:-1], itertools.repeat(max(sizes) if sizes[1:] else outputs))
    while done < outputs:
        count = min(next(upcoming), outputs - done)
        start = (done * window.stride - window.before) // window.up
        stop = ((done + count - 1) * window.stride - window.before) // window.up + window.span
        if window.mode == "circular":
            yield _Block(count, list(_pieces(edges, range(start, stop))), (0, 0), done, start)
        else:
            cells = _cells(start, stop, edges[-1], window.mode in ("reflect", "symmetric"))
            padding = (cells.start - start, stop - cells.stop)
            yield _Block(count, list(_pieces(edges, cells)), padding, done, cells.start)
        done += count


def _cells(start: int, stop: int, size: int, mirrors: bool) -> range:
    """The source cells from which padding and cropping can make the range from start to stop."""
    first, last = start, stop - 1
    if mirrors:
        first, last = min(first, 2 * (size - 1) - last), max(last, -first)
    return range(min(max(first, 0), size - 1), min(max(last, 0), size - 1) + 1)


def _pieces(edges: Sequence[int], cells: range) -> Iterator[_Piece]:
    """Cells past either end wrap around."""
    while cells:
        at = cells.start % edges[-1]
        chunk = bisect.bisect_right(edges, at) - 1
        count = min(len(cells), edges[chunk + 1] - at)
        yield _Piece(chunk, at - edges[chunk], at - edges[chunk] + count)
        cells = cells[count:]


def _assemble(
    label: str,
    src: Any,
    layer: Callable[..., Array],
    operands: Sequence[Any],
    axes: Sequence[Sequence[_Block]],
    keywords_of: Callable[[Sequence[_Block]], dict[str, Any]],
    meta: Array,
) -> Any:
    """A task for each block, and one for each halo, so that only halos travel between workers."""
    chunks = tuple(tuple(block.size for block in axis) for axis in axes)
    operands = [
        operand.rechunk([(1,) if n == 1 else c for n, c in zip(operand.shape, chunks, strict=True)])
        for operand in operands
    ]
    token = tokenize(src, layer, operands, repr(axes))
    blank = _blank(f"{label}-{token}", chunks, meta)
    name, src_name, *operand_names = map(_name_in_graph, (blank, src, *operands))
    layer_key = f"{label}-layer-{token}"
    graph: dict[Any, Any] = {layer_key: (functools.partial(copy.copy, layer),)}

    def key_of(pieces: Sequence[_Piece]) -> tuple[Any, ...]:
        chunk = (src_name, *(piece.chunk for piece in pieces))
        if all(p.stop - p.start == c[p.chunk] for p, c in zip(pieces, src.chunks, strict=True)):
            return chunk
        halo = (f"{label}-halo-{token}", *itertools.chain(*pieces))
        box = tuple(slice(piece.start, piece.stop) for piece in pieces)
        graph[halo] = (functools.partial(_cut, box), chunk)
        return halo

    def nested(blocks: Sequence[_Block], *outer: _Piece) -> Any:
        if not blocks:
            return key_of(outer)
        return [nested(blocks[1:], *outer, piece) for piece in blocks[0].pieces]

    for index in itertools.product(*(range(len(axis)) for axis in axes)):
        blocks = [axis[at] for axis, at in zip(axes, index, strict=True)]
        task = functools.partial(_compute, keywords_of(blocks))
        others = [
            (operand_name, *map(int.__mod__, index, operand.numblocks))
            for operand_name, operand in zip(operand_names, operands, strict=True)
        ]
        graph[name, *index] = (task, layer_key, nested(blocks), others)
    layers = HighLevelGraph.from_collections(name, graph, dependencies=[src, *operands])
    # Under query planning `da.Array` takes no graph. This protocol takes one in either mode.
    rebuild, arguments = blank.__dask_postpersist__()
    return rebuild(layers, *arguments)


def _blank(name: str, chunks: tuple[tuple[int, ...], ...], meta: Array) -> Any:
    """An array with the keys that the result will have. Query planning ignores `empty`'s name."""
    unnamed = da.empty(tuple(map(sum, chunks)), dtype=meta.dtype, chunks=chunks)
    return unnamed.map_blocks(np.asarray, name=name, meta=meta)


def _name_in_graph(array: Any) -> Any:
    """The name in the keys of an array's chunks. Under query planning it is not `array.name`."""
    return next(flatten(array.__dask_keys__()))[0]


def _cut(box: tuple[slice, ...], chunk: Array) -> Array:
    return chunk[box].copy()  # a view would keep the whole chunk in memory


def _compute(keywords: dict[str, Any], layer: Any, pieces: list[Any], operands: list[Array]) -> Any:
    return layer(_joined(pieces), **keywords, **({"operands": operands} if operands else {}))


def _joined(pieces: Any) -> Any:
    lone = pieces
    while isinstance(lone, list) and len(lone) == 1:
        (lone,) = lone
    if not isinstance(lone, list):
        return lone
    if not any(isinstance(piece, np.ma.MaskedArray) for piece in flatten(pieces)):
        return np.block(pieces)
    return np.ma.masked_array(np.block(pieces), np.block(_masks(pieces)))


def _masks(pieces: Any) -> Any:
    return list(map(_masks, pieces)) if isinstance(pieces, list) else np.ma.getmaskarray(pieces)
