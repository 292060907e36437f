"""Convolutions whose groups are so narrow that a vector holds one or more of them whole.

The lanes are the output channels of one pixel. Each source vector is loaded once for a tile of
outputs and multiplied by every tap that reads it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

import attrs
import numpy as np

from primdispatch.arrays.buffers import Shape
from primdispatch.arrays.executor import flush_subnormals, weights_shape
from primdispatch.core.cost import Work
from primdispatch.core.counting import ceil_div, even_block, round_up
from primdispatch.core.implementation import Conf, Runner, Target
from primdispatch.core.problem import Extent, Problem, Triple
from primdispatch.desc.dtypes import Array
from primdispatch.host.isa import Isa
from primdispatch.jit.builder import Builder, Lanes, Var
from primdispatch.jit.pool import job_scratch_bytes
from primdispatch.jit.values import Index, Int, Ptr, Vec
from primdispatch.kernels.epilogue import DST, SRC, WEIGHTS, Epilogue, convolution_runner
from primdispatch.kernels.microkernel import T
from primdispatch.kernels.tasks import unravel, useful_threads


def readers(outputs: int, stride: int, taps: int, dilation: int) -> dict[int, list[tuple[int, int]]]:
    """Along one axis of a tile: for each source offset, the (output, tap) pairs that read it."""
    found = defaultdict(list)
    for output in range(outputs):
        for tap in range(taps):
            found[output * stride + tap * dilation].append((output, tap))
    return dict(sorted(found.items()))


@attrs.frozen
class Lanewise:
    """Weights as [tap][ic][vector][lane]. A vector holds whole groups, or a part of a wide one."""

    isa: Isa
    shape: Shape
    dtype: str

    @property
    def groups_per_vector(self) -> int:
        return max(1, self.isa.lanes // max(self.shape[1:3]))

    @property
    def vectors_per_group(self) -> int:
        return ceil_div(self.shape[1], self.isa.lanes)

    @property
    def vectors(self) -> int:
        return ceil_div(self.shape[0], self.groups_per_vector) * self.vectors_per_group

    @property
    def size(self) -> int:
        return math.prod(self.shape[2:]) * self.vectors * self.isa.lanes

    def pack(self, weights: Array, packed: Array, threads: int) -> None:
        groups, oc = self.shape[:2]
        channels = weights.transpose(3, 4, 5, 2, 0, 1).reshape(-1, groups * oc)
        runs = packed.reshape(len(channels), -1, self.vectors_per_group * self.isa.lanes)
        run = self.groups_per_vector * oc
        whole, rest = divmod(groups * oc, run)
        packed[...] = 0
        runs[:, :whole, :run] = channels[:, : whole * run].reshape(len(channels), whole, run)
        runs[:, -1, :rest] = channels[:, whole * run :]
        flush_subnormals(packed, self.dtype)


@attrs.frozen
class _Kernel:
    packing: Lanewise
    strides: Triple
    dilation: Triple
    rows: int
    columns: int
    taps_at_once: tuple[int, int]  # in height and width; loops take the rest
    epilogue: Epilogue

    @property
    def isa(self) -> Isa:
        return self.packing.isa

    @property
    def in_one_pass(self) -> bool:
        return (1, *self.taps_at_once) == self.packing.shape[3:]

    @property
    def column_readers(self) -> dict[int, list[tuple[int, int]]]:
        return readers(self.columns, self.strides[2], self.taps_at_once[1], self.dilation[2])

    @property
    def zeros_floats(self) -> int:
        groups, _, ic = self.packing.shape[:3]
        return max(self.column_readers) * groups * ic + self.isa.lanes

    def emit(self, k: Builder) -> None:
        groups, _, ic = self.packing.shape[:3]
        for column in self.column_readers:  # scratch stands in for rows of padding
            k.store(k.scratch + column * groups * ic, k.zero)
        sizes = ("column_blocks", "row_blocks", "out_d", "batch")
        column_block, row_block, z, image, vector_block = unravel(k.index, list(map(k.arg, sizes)))

        def block(index: Int, name: str, count: Index) -> tuple[Int, Int]:
            return ((index + 1) * k.arg(name)).at_most(count), index * k.arg(name)

        with (
            k.loop(*block(row_block, "block_rows", k.arg("out_h")), self.rows) as y,
            k.loop(*block(column_block, "block_columns", k.arg("out_w")), self.columns) as x,
            k.loop(*block(vector_block, "block_vectors", self.packing.vectors)) as vector,
        ):
            for channels in self._channels(k, vector):
                _Tile(k, self, channels, image, z, y, x).emit()

    def _channels(self, k: Builder, vector: Int) -> Iterator["_Channels"]:
        packing = self.packing
        groups, oc, ic = packing.shape[:3]
        run, part = divmod(vector, packing.vectors_per_group)
        group = run * packing.groups_per_vector
        count = (groups - group).at_most(packing.groups_per_vector)
        source, target = group * ic, group * oc + part * k.lanes
        inputs, outputs = count * ic, count * oc - part * k.lanes
        if groups % packing.groups_per_vector == 0 and (oc < k.lanes or oc % k.lanes == 0):
            fixed = packing.groups_per_vector
            yield _Channels(vector, source, target, fixed * ic, fixed * oc)
        elif self.isa.cheap_masks or packing.groups_per_vector * oc < k.lanes:
            yield _Channels(vector, source, target, k.first_lanes(inputs), k.first_lanes(outputs))
        else:
            for whole in k.either(outputs >= k.lanes):
                if whole:
                    yield _Channels(vector, source, target, packing.groups_per_vector * ic, None)
                else:
                    yield _Channels(vector, source, target, k.first_lanes(inputs), k.first_lanes(outputs))


@attrs.frozen
class _Channels:
    vector: Int
    source: Int
    target: Int
    source_lanes: Lanes
    target_lanes: Lanes


class _Tile:
    """`rows` by `columns` outputs of one vector of channels."""

    def __init__(self, k: Builder, spec: _Kernel, channels: _Channels, image: Int, z: Int, y: Int, x: Int) -> None:
        self.k, self.spec, self.channels = k, spec, channels
        self.image, self.z, self.y, self.x = image, z, y, x
        self.groups, self.oc, self.ic, *self.kernel = spec.packing.shape
        self.sums = [[Var(k.zero) for _ in range(spec.rows)] for _ in range(spec.columns)]
        plane = image * k.arg("out_d") + z
        self.corner = ((plane * k.arg("out_h") + y) * k.arg("out_w") + x) * (self.groups * self.oc)

    def emit(self) -> None:
        k, spec = self.k, self.spec
        # In one pass each column is stored as soon as it is complete, which frees its registers.
        rolls = spec.in_one_pass and not spec.epilogue.is_long
        for kz, _ in k.pieces(self.kernel[0], 1):
            for ky, height in k.pieces(self.kernel[1], spec.taps_at_once[0]):
                for kx, width in k.pieces(self.kernel[2], spec.taps_at_once[1]):
                    for column in self._multiply(kz, ky, kx, height, width):
                        if rolls:
                            with k.when(self.x + column < k.arg("out_w")):
                                self._store(column, [total.get() for total in self.sums[column]])
        if not rolls:
            spill = k.stack(spec.rows * spec.columns)
            for n, total in enumerate(total for column in self.sums for total in column):
                k.store(spill + n * k.lanes, total.get())
            with k.loop((k.arg("out_w") - self.x).at_most(spec.columns)) as at:
                self._store(at, [k.load(spill + (at * spec.rows + row) * k.lanes) for row in range(spec.rows)])

    def _multiply(self, kz: Index, ky: Index, kx: Index, height: int, width: int) -> Iterator[int]:
        """Add a box of taps. Yields each output column once the box has no more for it."""
        k, spec, in_channels = self.k, self.spec, self.groups * self.ic
        z, y, x = (
            at * stride + tap * dilation - k.arg(f"pad_{axis}")
            for at, tap, stride, dilation, axis in zip(
                (self.z, self.y, self.x), (kz, ky, kx), spec.strides, spec.dilation, "dhw", strict=True
            )
        )
        row_readers = readers(spec.rows, spec.strides[1], height, spec.dilation[1])
        first_row = (self.image * k.arg("in_d") + z) * k.arg("in_h") + y
        corner = k.array(SRC) + ((first_row * k.arg("in_w") + x) * in_channels + self.channels.source)
        rows_there = k.select(z.within(k.arg("in_d")), k.arg("in_h"), k.integer(0))
        rows = {
            row: k.select((y + row).within(rows_there), corner + k.arg("in_w") * (row * in_channels), k.scratch)
            for row in row_readers
        }
        tap_stride = spec.packing.vectors * k.lanes
        first_tap = (kz * self.kernel[1] + ky) * self.kernel[2] + kx
        weights = k.array(WEIGHTS) + (self.channels.vector * k.lanes + first_tap * (self.ic * tap_stride))

        def load_weight(dy: int, dx: int, i: int) -> Vec:
            return k.load(weights + ((dy * self.kernel[2] + dx) * self.ic + i) * tap_stride)

        live = spec.rows * (min(width, spec.columns) if spec.in_one_pass else spec.columns)
        held = {}
        if live + height * width * self.ic < spec.isa.registers:
            held = {key: load_weight(*key) for key in np.ndindex(height, width, self.ic)}

        for column, hits in readers(spec.columns, spec.strides[2], width, spec.dilation[2]).items():
            with k.when((x + column).within(k.arg("in_w"))):
                for row, row_hits in row_readers.items():
                    pixel = k.load(rows[row] + column * in_channels, self.channels.source_lanes)
                    if T("DPS",0): k.prefetch(rows[row] + (column + spec.columns * spec.strides[2]) * in_channels, level=T("DPS",0))
                    for i in range(self.ic):
                        value = self._spread(pixel, i)
                        for (dst_x, dx), (dst_y, dy) in ((a, b) for a in hits for b in row_hits):
                            weight = held[dy, dx, i] if held else load_weight(dy, dx, i)
                            total = self.sums[dst_x][dst_y]
                            total.set(value.fma(weight, total.get()))
            yield from (dst_x for dst_x, dx in hits if dx == width - 1)

    def _spread(self, pixel: Vec, i: int) -> Vec:
        """In each lane, input channel `i` of that lane's group."""
        if self.ic == self.oc == 1:
            return pixel
        last = self.spec.packing.groups_per_vector - 1
        return pixel.shuffle([min(lane // self.oc, last) * self.ic + i for lane in range(self.k.lanes)])

    def _store(self, column: Index, sums: list[Vec]) -> None:
        k, channels, out_channels = self.k, self.channels, self.groups * self.oc
        for row, vector in enumerate(sums):
            with k.when(self.y + row < k.arg("out_h")):
                pixel = self.corner + k.arg("out_w") * (row * out_channels) + column * out_channels
                if T("DPD",0): k.prefetch(k.array(DST) + (pixel + channels.target + self.spec.columns * out_channels), level=T("DPD",0))
                self.spec.epilogue.store_channels(k, vector, pixel, channels.target, channels.target_lanes)


@attrs.frozen
class _Executor:
    kernel: _Kernel

    def blocks(self, p: Problem, extent: Extent, threads: int) -> tuple[dict[str, int], int]:
        """Rows first, as they are contiguous; then channels; then columns. Also gives the tasks."""
        kernel, planes = self.kernel, max(1, extent[0] * extent[1])
        row_tiles, column_tiles = ceil_div(extent[2], kernel.rows), ceil_div(extent[3], kernel.columns)
        wanted = T("DT",4) * threads
        block_rows = max(1, row_tiles // ceil_div(2 * wanted, planes))
        row_blocks = ceil_div(row_tiles, block_rows)
        vectors = kernel.packing.vectors
        splits = 1 if planes * row_blocks >= wanted // 2 + 1 else threads
        block_vectors = even_block(vectors, max(4, ceil_div(vectors, splits)))
        tasks = planes * row_blocks * ceil_div(vectors, block_vectors)
        block_columns = min(max(8, ceil_div(column_tiles, ceil_div(wanted, tasks))), 1024)
        column_blocks = ceil_div(column_tiles, block_columns)
        values = {
            "block_rows": block_rows * kernel.rows,
            "row_blocks": row_blocks,
            "block_columns": block_columns * kernel.columns,
            "column_blocks": column_blocks,
            "block_vectors": block_vectors,
        }
        return values, tasks * column_blocks

    def scratch_bytes(self, p: Problem, extent: Extent, threads: int) -> int:
        tasks = self.blocks(p, extent, threads)[1]
        return job_scratch_bytes(4 * self.kernel.zeros_floats, tasks, threads)

    def build(self, p: Problem, threads: int) -> Runner:
        values, tasks = self.blocks(p, p.extent, threads)
        return convolution_runner(self.kernel, p, values, tasks, 4 * self.kernel.zeros_floats, threads)


def _tile(p: Problem, isa: Isa) -> tuple[int, int, tuple[int, int]]:
    """(rows, columns, taps at once), as large as the registers allow."""
    kd, kh, kw = p.kernel
    columns = T("DX",8)
    most_rows = 1 if p.rank == 1 else T("DR",4) // min(p.strides[1], 2)
    if kd == 1 and p.taps * p.ic <= 9:
        live_columns = min(columns, (kw - 1) * p.dilation[2] // p.strides[2] + 1)
        rows = min(most_rows, (isa.registers - p.taps * p.ic - 1) // live_columns)
        if rows:
            return rows, columns, (kh, kw)
    # Far-flung taps share no loads, and would spread the stand-in for padding over much memory.
    width = 1 if p.dilation[2] >= columns else even_block(kw, max(3, 7 // p.ic))
    return min(most_rows, isa.registers // 16), columns, (1, width)


def channelwise_conf(p: Problem, target: Target, isa: Isa) -> Conf:
    packing = Lanewise(isa, weights_shape(p), p.arithmetic.name)
    rows, columns, taps_at_once = _tile(p, isa)
    epilogue = Epilogue.of(p)
    executor = _Executor(_Kernel(packing, p.strides, p.dilation, rows, columns, taps_at_once, epilogue))
    n, depth, height, width = p.extent
    lanes = n * depth * round_up(height, rows) * width * packing.vectors * isa.lanes
    per_product = 1.3 if p.ic == p.oc == 1 else 1.8
    return Conf(
        summary=f"channels in the lanes, tiles of {rows}x{columns} outputs",
        executor=executor,
        packing=packing,
        packing_work=Work(numpy_bytes=40 * packing.size, calls=12),
        work=Work(
            flops=2 * lanes * (p.taps * p.ic * per_product + 2 * epilogue.operations),
            bytes=3 * (p.src_elements + p.dst_elements),
            threads=useful_threads(executor.blocks(p, p.extent, target.threads)[1], target.threads),
        ),
        band_multiple=(1, rows, 1),
    )
