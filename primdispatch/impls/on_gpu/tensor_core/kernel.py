"""The implicit GEMM's source, in Triton.

On Hopper the copy engine (TMA) fetches each tap's pixels as one box of the source, and fills in
the padding. Other problems and other cards gather them through pointers.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from primdispatch.backends.gpu.indices import Flag, Index, dot, every
from primdispatch.backends.gpu.layer import Layer
from primdispatch.backends.gpu.source import KernelSource, TensorMap
from primdispatch.backends.gpu.split import PARTS, Split
from primdispatch.backends.gpu.triton_writer import Block, TritonWriter, as_factor
from primdispatch.host.gpu import Gpu
from primdispatch.impls.on_gpu.tensor_core.gemm import ImplicitGemm
from primdispatch.impls.on_gpu.tensor_core.runs import Run, write_runs


@attrs.frozen
class TritonKernel:
    layer: Layer  # that of `gemm`, with the pitches of its arrays
    gemm: ImplicitGemm

    def source(self, gpu: Gpu) -> KernelSource:
        gemm = attrs.evolve(self.gemm, layer=self.layer)
        k = _GemmWriter(gemm)
        program = k.counter("program", "tl.program_id(0)", gemm.programs)
        if gemm.is_one_wave:
            k.write_constants(program)
        write_runs(k, gemm, program, k.has_low_parts(), k.write_products, k.write_epilogue)
        return k.finish("tensor_core", gemm.programs, gemm.warps, gemm.stages)


class _Tile(NamedTuple):
    corner: list[Index]  # (n, d, h, w) of its box, if it has one
    rows: list[Index]  # (n, d, h, w) of each row
    exists: Flag  # for each row
    column: Index  # the first
    group: Index
    matrix: Index  # of the weights
    phases: list[Index]


class _Columns(NamedTuple):
    """Those of a tile."""

    own: Index  # each one's channel in its group
    channel: Index
    stacked: list[Index]  # its phases, the width's first
    exist: Flag
    shape: Block


class _GemmWriter(TritonWriter):
    def __init__(self, gemm: ImplicitGemm) -> None:
        super().__init__(gemm.gpu)
        self._gemm, self._layer = gemm, gemm.layer

    def has_low_parts(self) -> Index:
        """1 if any weight has one, else 0."""
        if not isinstance(packing := self._gemm.packing, Split):
            return self.constant(0)
        mark = f"tl.load({self.parameter('weights', 'f32')} + {packing.mark_at}).to(tl.int32)"
        return self.counter("has_low_parts", mark, 2)

    def write_products(self, run: Run) -> None:
        gemm, tile = self._gemm, self._locate(run.tile, 0)
        walks = [axis.taps_of(self, p) for axis, p in zip(gemm.axes, tile.phases, strict=True)]
        chunks = gemm.tap_length // gemm.depth
        steps = self.constant(gemm.steps)
        if not gemm.merges_taps:
            steps = self.let("steps", walks[0].number * walks[1].number * walks[2].number * chunks)
        first = self.let("first_step", run.subtotal * gemm.subtotal_steps)
        steps = self.let("steps", (steps - first).at_least(0).at_most(gemm.subtotal_steps))
        with self.loop("step", steps) as step:
            step = self.let("step", (first + step).within(0, gemm.steps - 1))
            sizes = {
                f"tap_{a}": w.number.at_least(1) for a, w in zip("xyz", walks[::-1], strict=True)
            }
            if gemm.merges_taps:
                along = step * gemm.depth
                terms = self.let("term", along + self.range("lane", gemm.depth, axis=1))
                channel, *taps = self.split(terms, {"channel": gemm.tap_length, **sizes})
                exists = terms < gemm.tap_length * math.prod(axis.taps for axis in gemm.axes)
            else:
                chunk, *taps = self.split(step, {"chunk": chunks, **sizes})
                channel = chunk * gemm.depth
                numbers = [w.first + tap * w.step for w, tap in zip(walks, taps[::-1], strict=True)]
                _, height, width = (axis.taps for axis in gemm.axes)
                along = dot(numbers, (height * width, width, 1)) * gemm.tap_length + channel
                if not gemm.box:
                    channel = self.let("channel", channel + self.range("lane", gemm.depth, axis=1))
                exists = channel < self._layer.ic
            offsets = [
                w.first_cell + t * w.cell_step for w, t in zip(walks, taps[::-1], strict=True)
            ]
            if gemm.box:
                a = self._copy_source(tile, offsets, channel)
            else:
                a = self._gather_source(tile, offsets, channel, exists)
            for sums, part in run.parts.items():
                matrix = part * self._layer.weights_shape[0] + tile.matrix
                b = self._weights(matrix * gemm.all_columns, tile.column, along)
                left, right = (b, a) if gemm.swapped else (a, b)
                self.line(f'{sums} = tl.dot({left}, {right}.T, {sums}, input_precision="tf32")')

    def _locate(self, number: Index, row_axis: int) -> _Tile:
        gemm, layer = self._gemm, self._layer
        place = dict(zip(gemm.counts, self.split(number, gemm.counts), strict=True))
        row, corner = self.range("row", gemm.rows, row_axis), []
        if gemm.box:
            sides = dict(zip("nzyx", gemm.box, strict=True))
            corner = [self.let(f"corner_{a}", place[f"tile_{a}"] * n) for a, n in sides.items()]
            within = self.split(row, {f"box_{a}": sides[a] for a in "xyzn"})[::-1]
            rows = [first + offset for first, offset in zip(corner, within, strict=True)]
            exists = every(index < count for index, count in zip(rows, gemm.extent, strict=True))
        else:
            row = self.let("row", place["tile_row"] * gemm.rows + row)
            exists = self.flag("exists", row < math.prod(gemm.extent) // gemm.counts["tile_n"])
            rows = self.split(row, dict(zip("xyzn", gemm.extent[::-1], strict=True)))[::-1]
            # Rows past the end are never touched, so their ranges need not count.
            rows = [index.within(0, n - 1) for index, n in zip(rows, gemm.extent, strict=True)]
            rows[0] += place["tile_n"]
        return _Tile(
            corner,
            rows,
            exists,
            self.let("first_column", place["tile_column"] * gemm.columns),
            place["group"],
            place["tile_n" if layer.weights_per_image else "group"],
            [place[f"phase_{a}"] for a in "zyx"],
        )

    def _boxed(
        self, name: str, corner: Sequence[Index], channel: Index, channels: int
    ) -> tuple[str, str]:
        """Declares the tensor map of "src" or "dst". Gives its name, and a box's coordinates."""
        gemm, layer, is_src = self._gemm, self._layer, name == "src"
        assert gemm.box
        space = [axis.size if is_src else axis.outputs for axis in layer.axes]
        inputs = gemm.src_channels or layer.groups * layer.ic
        shape = (layer.images, *space, inputs if is_src else layer.groups * layer.oc)
        steps = (1, *(axis.advance if is_src else 1 for axis in gemm.axes), 1)
        strides = layer.src_strides if is_src else layer.results["dst"].strides
        box, at = (*gemm.box, channels), (*corner, channel)
        kept = [a for a in range(5) if a >= 3 or (shape[a], box[a], at[a].constant) != (1, 1, 0)]
        shape, strides, box, steps = (
            tuple(values[a] for a in kept[::-1]) for values in (shape, strides, box, steps)
        )
        dtype = layer.src_dtype if is_src else layer.dst_dtype
        tensor_map = TensorMap(shape, strides, box, steps, is_src and dtype == "f32")
        listed = ", ".join(str(self.let("at", at[a])) for a in kept)
        return self.parameter(name, dtype, tensor_map), f"[{listed}]"

    def _copy_source(self, tile: _Tile, offsets: Sequence[Index], channel: Index) -> str:
        gemm, layer = self._gemm, self._layer
        cells = zip(tile.corner[1:], gemm.axes, offsets, strict=True)
        corner = [tile.corner[0], *(first * axis.advance + offset for first, axis, offset in cells)]
        src, at = self._boxed("src", corner, tile.group * layer.ic + channel, gemm.depth)
        return self.declare("", "a", f"{src}.load({at}).reshape({gemm.rows}, {gemm.depth})")

    def _gather_source(
        self, tile: _Tile, offsets: Sequence[Index], channel: Index, exists: Flag
    ) -> str:
        gemm, layer = self._gemm, self._layer
        at = tile.rows[0] * layer.src_strides[0] + tile.group * layer.ic
        within, inside = channel, tile.exists & exists
        for axis, row, offset, stride in zip(
            gemm.axes, tile.rows[1:], offsets, layer.src_strides[1:4], strict=True
        ):
            cell, flag = axis.padded(self, row * axis.advance + offset)
            inside &= flag
            if axis.mode == "zeros":  # a row's part and a column's, so that only their sum is 2-D
                at, within = at + row * (axis.advance * stride), within + offset * stride
            else:
                at += cell * stride
        a = self.load(
            self.parameter("src", layer.src_dtype), at + within, inside, (gemm.rows, gemm.depth)
        )
        return self.declare("", "a", as_factor(a, layer.src_dtype))

    def _weights(self, before: Index, first: Index, along: Index) -> str:
        """A step's weights, of a matrix that has `before` columns of other matrices before it."""
        gemm, dtype = self._gemm, self._layer.src_dtype
        if gemm.box:
            matrices = self._layer.weights_shape[0] * (PARTS if gemm.splits_weights else 1)
            shape, box = (gemm.length, matrices * gemm.all_columns), (gemm.depth, gemm.columns)
            tensor_map = TensorMap(shape, (1, gemm.length), box, (1, 1), dtype == "f32")
            corner = f"[{self.let('at', before + first)}, {self.let('at', along)}]"
            weights = self.parameter("weights", dtype, tensor_map)
            return self.declare("", "b", f"{weights}.load({corner})")
        column = self.let("column", first + self.range("lane", gemm.columns, axis=0))
        at = (before + column) * gemm.length + along + self.range("lane", gemm.depth, axis=1)
        weights = self.parameter("weights", dtype)
        b = self.load(weights, at, column < gemm.all_columns, (gemm.columns, gemm.depth))
        return self.declare("", "b", as_factor(b, dtype))

    def _columns(self, tile: _Tile) -> _Columns:
        gemm, layer = self._gemm, self._layer
        lane = self.range("lane", gemm.columns, 0 if gemm.swapped else 1)
        column = self.let("column", tile.column + lane)
        sizes = {f"stack_{a}": n for a, n in zip("xyz", gemm.stacks[::-1], strict=True)}
        own, *stacked = self.split(column, {"own_channel": layer.oc, **sizes})
        return _Columns(
            own,
            self.let("channel", tile.group * layer.oc + own),
            stacked,
            self.flag("has_column", column < gemm.all_columns),
            (gemm.columns, 1) if gemm.swapped else (1, gemm.columns),
        )

    def write_constants(self, number: Index) -> None:
        """Before the products, they arrive while those run."""
        columns = self._columns(self._locate(number, 0))
        self.load_constants(self._layer.epilogue, columns.channel, columns.exist, columns.shape)

    def write_epilogue(self, number: Index, x: str) -> None:
        gemm, layer = self._gemm, self._layer
        tile = self._locate(number, row_axis=1 if gemm.swapped else 0)
        own, channel, stacked, has_column, line = self._columns(tile)
        if not gemm.is_one_wave:
            self.load_constants(layer.epilogue, channel, has_column, line)
        cells = []
        for index, (axis, stack) in enumerate(zip(layer.axes, gemm.stacks, strict=True)):
            position = tile.rows[1 + index]
            if stack > 1:
                phase = stacked[2 - index].within(0, stack - 1)
                cells.append(position * stack + phase - axis.pad % stack)
            else:
                cells.append(position * axis.phases + tile.phases[index])
        inside = every(
            cell.inside(axis.outputs) for cell, axis in zip(cells, layer.axes, strict=True)
        )
        inside &= tile.exists & has_column
        cells = [tile.rows[0], *cells, channel]
        shape = (gemm.columns, gemm.rows) if gemm.swapped else (gemm.rows, gemm.columns)
        if isinstance(packing := gemm.packing, Split):
            scale_at = tile.matrix * layer.oc + own + packing.scales_at
            scale = self.load(self.parameter("weights", "f32"), scale_at, has_column, line)
            x = self.declare("", "t", f"{x} * {scale}")
        result = self.through_epilogue(layer.epilogue, layer.results, x, cells, inside, shape)
        if gemm.copies_out:
            dst, corner = self._boxed(
                "dst", tile.corner, tile.group * layer.oc + tile.column, gemm.columns
            )
            self.line(f"{dst}.store({corner}, {result})")
        else:
            self.store(layer.results["dst"], cells, inside, shape, result)
