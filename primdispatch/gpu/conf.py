"""A GPU algorithm's acceptance, and its estimated time."""

import attrs

from primdispatch.core.cost import Work
from primdispatch.core.implementation import Conf
from primdispatch.core.problem import Problem
from primdispatch.core.types import itemsize
from primdispatch.gpu.layer import Layer
from primdispatch.gpu.program import Kernel, Program
from primdispatch.gpu.rearrange import Blocks
from primdispatch.gpu.split import Split
from primdispatch.host.gpu import Gpu
from primdispatch.host.isa import Isa

# For one multiprocessor of an H100. Estimates are only compared with each other.
_FLOPS = 450e9
_BYTES_PER_SECOND = 20e9
_LAUNCH_SECONDS = 3e-6


@attrs.frozen(kw_only=True)
class GpuConf(Conf):
    executor: Kernel  # type: ignore[assignment]
    packing: Blocks | Split
    work: Work = attrs.Factory(Work)  # of the CPU, which does none
    packing_work: Work = attrs.Factory(Work)
    layer: Layer
    gpu: Gpu
    speed: float  # the kernel's rate of useful arithmetic, over the peak for plain f32

    def program(self) -> Program:
        return self.executor.program(self.gpu.engine)

    def staging_bytes(self, p: Problem) -> int:
        """Of the copies that stand in for data in a layout that the kernel does not take."""
        tensors = (
            (p.src, p.src_elements, self.layer.src_layout),
            (p.dst, p.dst_elements, self.layer.dst_layout),
        )
        return sum(n * itemsize(t.dtype) for t, n, layout in tensors if layout not in t.dense_as)

    def seconds(self, p: Problem, isa: Isa | None) -> float:
        copied = self.staging_bytes(p)
        nbytes = p.data_bytes + p.weights_elements * itemsize(p.weights.dtype) + 4 * copied
        on_one_unit = nbytes / _BYTES_PER_SECOND + p.flops / (_FLOPS * self.speed)
        return on_one_unit / self.gpu.units + _LAUNCH_SECONDS * (1 + bool(copied))


def power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
