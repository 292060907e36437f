"""What the GPU algorithms' acceptances have in common."""

from __future__ import annotations

from typing import Any

import attrs

from primdispatch.backends.gpu.layer import Layer
from primdispatch.backends.gpu.source import Spec
from primdispatch.core.cost import Work
from primdispatch.core.implementation import Conf
from primdispatch.core.problem import Views
from primdispatch.core.program import Launch
from primdispatch.core.strides import Shape
from primdispatch.core.types import itemsize
from primdispatch.core.view import View
from primdispatch.host.gpu import Gpu
from primdispatch.ops.product import Product


@attrs.frozen
class GpuExecutor:
    """One kernel, which is written for the whole problem."""

    kernel: Spec

    def scratch_bytes(self, p: Any, extent: Shape, threads: int) -> int:
        return 0

    def steps(self, p: Any, views: Views, scratch: View, threads: int) -> list[Launch]:
        return [Launch(self.kernel, views)]


def gpu_conf(kernel: Spec, gpu: Gpu, **fields: Any) -> Conf:
    """`fields` are those of `Conf`."""
    return Conf(
        executor=GpuExecutor(kernel),
        cuts=False,
        pads=True,
        source=lambda: kernel.source(gpu.engine).text,
        **fields,
    )


def product_conf(
    p: Product, kernel: Spec, layer: Layer, gpu: Gpu, speed: float, **fields: Any
) -> Conf:
    """`speed` is the kernel's rate of useful arithmetic, over the peak for plain f32."""
    nbytes = p.data_bytes + p.weights_elements * itemsize(p.weights.dtype)
    layouts = {"src_layout": layer.src_layout, "dst_layout": layer.dst_layout}
    return gpu_conf(kernel, gpu, work=Work(flops=p.flops / speed, bytes=nbytes), **layouts | fields)


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
