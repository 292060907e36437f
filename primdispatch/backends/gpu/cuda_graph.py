"""A run of launches as one CUDA graph.

It is built node by node, not captured, so that nothing which another thread does can spoil it.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

from primdispatch.backends.gpu.cuda_driver import Context, Function, beside_any_capture, call
from primdispatch.backends.gpu.device import Buffer, Order


class CudaGraph:
    def __init__(self, context: Context, orders: Sequence[Order]) -> None:
        self._context = context
        self._kernels: list[Function] = [kernel for kernel, _ in orders]
        self._nodes: list[Any] = []
        with context, beside_any_capture():
            # Its nodes name those of the executable, so both stay.
            graph = call(driver.cuGraphCreate, 0)
            weakref.finalize(self, driver.cuGraphDestroy, graph).atexit = False
            for kernel, buffers in orders:
                self._append(graph, kernel, buffers)
            self.executable = call(driver.cuGraphInstantiate, graph, 0)
            weakref.finalize(self, driver.cuGraphExecDestroy, self.executable).atexit = False

    def _append(self, graph: Any, kernel: Function, buffers: Sequence[Buffer]) -> None:
        arguments = kernel.arguments(tuple([buffer.address for buffer in buffers]))
        node = call(driver.cuGraphAddKernelNode, graph, None, 0, kernel.node(arguments))
        if self._nodes:
            edge = driver.CUgraphEdgeData()
            if kernel.source.starts_early:
                edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
                edge.type = int(driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
            call(driver.cuGraphAddDependencies, graph, self._nodes[-1:], [node], [edge], 1)
        self._nodes.append(node)

    def rebind(self, index: int, buffers: Sequence[Buffer]) -> None:
        kernel, node = self._kernels[index], self._nodes[index]
        with self._context:
            arguments = kernel.arguments(tuple([buffer.address for buffer in buffers]))
            call(
                driver.cuGraphExecKernelNodeSetParams, self.executable, node, kernel.node(arguments)
            )
