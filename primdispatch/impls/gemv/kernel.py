"""The vector-times-matrix kernel, for weights in either order.

Every type is multiplied in f32 lanes. Sums are cut into subtotals that are short enough to be
accurate, and for integers exact; integer subtotals are then added as s32.
"""

import functools
from collections.abc import Callable

import attrs

from primdispatch.core.counting import CACHE_LINE, round_up
from primdispatch.host.isa import Isa
from primdispatch.jit.builder import Builder, Lanes, Var
from primdispatch.jit.values import Index, Int, Ptr
from primdispatch.jit.vectors import Vec
from primdispatch.kernels.epilogue import WEIGHTS, Epilogue
from primdispatch.kernels.shuffles import transpose
from primdispatch.kernels.source import Reader, Source

_SUBTOTAL_TERMS = 256  # 256 * 255 * 255 is below 2**24
_STREAMS = 8  # rows of weights that are read side by side: one alone leaves memory half idle
_PREFETCH_BYTES = 8 * CACHE_LINE


@attrs.frozen
class Multiply:
    isa: Isa
    source: Source
    weights: str  # their type
    by_outputs: bool  # the matrix is [N][K]; else [K][N]
    rows: int  # at most
    ic: int
    oc: int | None  # None: the weights are the one vector, and the source is the matrix
    epilogue: Epilogue

    def scratch_floats(self, block: int) -> int:
        return self.rows * (round_up(self.ic, self.isa.lanes) + 2 * block)

    def emit(self, k: Builder) -> None:
        task = _Task(k, self)
        task.widen_vectors()
        if self.by_outputs:
            task.dot_products()
        else:
            task.add_up_rows()
        task.store()


class _Task:
    """Scratch holds the vectors as f32, then totals and subtotals as [vector][row][lane]."""

    def __init__(self, k: Builder, spec: Multiply) -> None:
        self.k, self.spec, self.rows = k, spec, range(spec.rows)
        self.image, block = divmod(k.index, k.arg("blocks"))
        self.first = block * k.arg("block")
        self.outputs = spec.oc or k.arg("outputs")
        self.count = (self.outputs - self.first).at_most(k.arg("block"))
        reader = Reader(k, spec.source)
        sides = [(reader.array, reader.load), (k.array(WEIGHTS, spec.weights), k.load)]
        (self.vectors, self.load_vector), (matrices, self.load_matrix) = (
            sides if spec.oc else sides[::-1]
        )
        self.matrix = matrices + self.image * self.outputs * spec.ic
        self.pitch = round_up(spec.ic, k.lanes)
        self.totals = k.scratch + spec.rows * self.pitch
        self.subtotals = self.totals + k.arg("block") * spec.rows
        self.streams = min(_STREAMS, (spec.isa.registers - 4) // spec.rows)

    def widen_vectors(self) -> None:
        k, spec = self.k, self.spec
        with k.loop(spec.rows) as row:  # a band may have fewer: its last row repeats
            real = self.image * k.arg("rows") + row.at_most(k.arg("rows") - 1)
            for at, lanes in k.pieces(spec.ic, k.lanes):
                values = self.load_vector(self.vectors + (real * spec.ic + at), lanes)
                if lanes < k.lanes:  # the other side's filler lanes may hold its zero point
                    values = k.first_lanes(lanes).select(values, k.zero)
                k.store(k.scratch + (row * self.pitch + at), values)

    def _add(self, a: Vec, b: Vec) -> Vec:
        """Of totals."""
        return (a.bits() + b.bits()).as_bits() if self.spec.epilogue.is_integer else a + b

    def _add_subtotal(self, total: Ptr, subtotal: Vec) -> None:
        if self.spec.epilogue.is_integer:
            subtotal = subtotal.to_integers().as_bits()
        self.k.store(total, self._add(self.k.load(total), subtotal))

    def _clear(self, memory: Ptr, count: Index) -> None:
        with self.k.loop(count, step=self.k.lanes) as at:
            self.k.store(memory + at, self.k.zero)

    def _each_vector(self, body: Callable[[Int, Lanes], None]) -> None:
        """Of the task's columns. Only the matrix's last vector can be partial."""
        k, oc = self.k, self.spec.oc
        whole = self.count // k.lanes * k.lanes
        with k.loop(whole, step=k.lanes) as at:
            body(at, None)
        if oc is None or oc % k.lanes:
            with k.when(whole < self.count):
                body(whole, oc % k.lanes if oc else k.first_lanes(self.count - whole))

    def _load(self, at: Ptr, lanes: Lanes) -> Vec:
        if at.itemsize * self.k.lanes >= CACHE_LINE // 2:
            self.k.prefetch(at + _PREFETCH_BYTES // at.itemsize)
        return self.load_matrix(at, lanes)

    def add_up_rows(self) -> None:
        k, spec = self.k, self.spec
        size = k.arg("block") * spec.rows
        self._clear(self.totals, size)

        def add(first: Index, values: list[list[Vec]], at: Int, lanes: Lanes) -> None:
            places = [self.subtotals + (at * spec.rows + row * k.lanes) for row in self.rows]
            sums, corner = (
                list(map(k.load, places)),
                self.matrix + (self.first + at + first * self.outputs),
            )
            for n, factors in enumerate(values):
                weights = self._load(corner + n * self.outputs, lanes)
                sums = [x.fma(weights, total) for x, total in zip(factors, sums, strict=True)]
            for place, total in zip(places, sums, strict=True):
                k.store(place, total)

        for start, length in k.pieces(spec.ic, _SUBTOTAL_TERMS):
            self._clear(self.subtotals, size)
            for first, count in k.pieces(length, self.streams):
                values = [
                    [
                        k.broadcast(k.scratch + (start + first + (n + row * self.pitch)))
                        for row in self.rows
                    ]
                    for n in range(count)
                ]
                self._each_vector(functools.partial(add, start + first, values))
            with k.loop(size, step=k.lanes) as at:
                self._add_subtotal(self.totals + at, k.load(self.subtotals + at))

    def dot_products(self) -> None:
        k, spec = self.k, self.spec
        outputs = min(k.lanes, 1 << self.streams.bit_length() - 1)
        square = k.stack(spec.rows * k.lanes)  # [row][output][lane]
        with k.loop(self.count, step=k.lanes) as at:
            self._clear(square, spec.rows * k.lanes**2)
            with k.loop((self.count - at).at_most(k.lanes), step=outputs) as first:
                columns = [
                    (self.first + at + first + n).at_most(self.outputs - 1) for n in range(outputs)
                ]
                self._dot(
                    [self.matrix + column * spec.ic for column in columns],
                    square + first * k.lanes,
                )
            with k.loop(spec.rows) as row:
                lines = [k.load(square + (row * k.lanes + n) * k.lanes) for n in range(k.lanes)]
                total = functools.reduce(self._add, transpose(lines))
                k.store(self.totals + (at * spec.rows + row * k.lanes), total)

    def _dot(self, columns: list[Ptr], totals: Ptr) -> None:
        k = self.k
        for start, length in k.pieces(self.spec.ic, _SUBTOTAL_TERMS * k.lanes):
            sums = [[Var(k.zero) for _ in columns] for _ in self.rows]
            for at, lanes in k.pieces(length, k.lanes):
                weights = [self._load(column + (start + at), lanes) for column in columns]
                for row, line in enumerate(sums):
                    x = k.load(k.scratch + (start + at + row * self.pitch))
                    for weight, total in zip(weights, line, strict=True):
                        total.set(x.fma(weight, total.get()))
            for row, line in enumerate(sums):
                for n, total in enumerate(line):
                    self._add_subtotal(totals + (row * k.lanes + n) * k.lanes, total.get())

    def store(self) -> None:
        k, spec = self.k, self.spec
        with k.loop(k.arg("rows")) as row:
            pixel = (self.image * k.arg("rows") + row) * self.outputs

            def finish(at: Int, lanes: Lanes) -> None:
                total = k.load(self.totals + (at * spec.rows + row * k.lanes))
                sums = total.bits() if spec.epilogue.is_integer else total
                if spec.oc:
                    spec.epilogue.store_channels(k, sums, pixel, self.first + at, lanes)
                else:
                    offset = pixel + self.first + at
                    spec.epilogue.store(k, sums, offset, lambda n: k.broadcast(k.array(n)), lanes)

            self._each_vector(finish)
