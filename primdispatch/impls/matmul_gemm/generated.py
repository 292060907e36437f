"""The product on the micro-kernel.

A single call with few rows would spend most of its time writing the packed weights to memory and
reading them back. There each task packs a panel into its own scratch, just before using it.
"""

import attrs

from primdispatch.arrays.executor import matrices, reading_in_place
from primdispatch.core.counting import CACHE_LINE, round_up
from primdispatch.core.implementation import Conf, Target
from primdispatch.core.problem import Extent, Problem
from primdispatch.host.isa import Isa
from primdispatch.jit.builder import Builder
from primdispatch.jit.storage import STORAGE
from primdispatch.jit.values import Index, Int, Ptr
from primdispatch.kernels.epilogue import WEIGHTS
from primdispatch.kernels.gemm import Gemm, gemm_conf
from primdispatch.kernels.pack import READERS, Pack
from primdispatch.kernels.results import Channels
from primdispatch.kernels.rows import Consecutive
from primdispatch.kernels.runner import GeneratedExecutor, Tasks

_MOST_REPEATS = 3  # each block of rows packs every panel again


@attrs.frozen
class _PackingGemm(Gemm):
    pack: Pack

    def panel(self, k: Builder, group: Int, column: Index, vectors: int) -> Ptr:
        panels, target = self.panels, k.scratch + k.arg("panel_start")
        source = k.array(WEIGHTS, self.pack.dtype) + group * (panels.oc * panels.shape[2])
        spare = target + panels.width * panels.depth
        self.pack.panel(k, source, k.integer(column), k.integer(vectors * k.lanes), target, spare)
        return target


def _packing_in_tasks(p: Problem, target: Target, conf: Conf) -> Conf | None:
    assert isinstance(conf.executor, GeneratedExecutor)
    gemm, plain_cut = conf.executor.kernel, conf.executor.cut
    assert isinstance(gemm, Gemm)
    stored, panels = matrices(p, p.weights.dtype), gemm.panels
    order = "goti" if stored.order == "goidhw" else "gtio"
    pack = Pack(panels.isa, panels.product, stored.dtype, READERS[order])
    values, spare_bytes = pack.sizes(panels.shape, order, panels.width, p.ic)
    panel_bytes = 4 * panels.width * panels.depth + spare_bytes

    def cut(extent: Extent, threads: int) -> Tasks:
        tasks = plain_cut(extent, threads)
        start = round_up(tasks.scratch_bytes, CACHE_LINE)
        return Tasks(
            tasks.count, start + panel_bytes, {**tasks.values, **values, "panel_start": start // 4}
        )

    kernel = _PackingGemm(**attrs.asdict(gemm, recurse=False), pack=pack)
    fused = attrs.evolve(
        conf,
        summary=f"{conf.summary}, packed as it goes",
        executor=GeneratedExecutor(kernel, cut),
        packing=stored,
        work=attrs.evolve(conf.work, flops=conf.work.flops + conf.packing_work.flops),
    )
    fused = reading_in_place(p, fused, stored)
    repeats = plain_cut(p.extent, target.threads).values["pixel_blocks"]
    fits = 2 * target.threads * panel_bytes <= target.max_scratch
    return fused if fused.in_place and fits and repeats <= _MOST_REPEATS else None


def generated_conf(p: Problem, target: Target, isa: Isa) -> Conf:
    conf = gemm_conf(p, target, isa, Consecutive(p.ic, None), "GEMM", Channels(p.oc, None))
    can_read = p.packs_each_call and p.weights.dtype in STORAGE
    return (_packing_in_tasks(p, target, conf) if can_read else None) or conf
