"""Race single layers against oneDNN, ONNX Runtime and PyTorch.

    pip install ".[torch,onnx]" onnxruntime
    python benchmarks/layers.py SUITE [LIBRARY ...] [--int8]

The suites are in layers.toml. For oneDNN, DNNL_LIB names libdnnl.so, such as conda-forge's.
"""

import argparse
import dataclasses
import functools
import math
import os
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onednn
from turns import THREADS, Library, Runner, race, within

import primdispatch as pdx

SUITES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
TURN_SECONDS = 0.015
F32_TOLERANCE = 2e-5


@dataclasses.dataclass(frozen=True)
class Layer:
    """A layer with a bias in f32, or u8 by s8 without one. Arrays have PyTorch's order of axes."""

    name: str
    count: int
    int8: bool

    @property
    def transposed(self) -> bool:
        return self.name.startswith("deconv ")

    @property
    def desc(self) -> pdx.ConvDesc | pdx.DeconvDesc:
        kind = pdx.DeconvDesc if self.transposed else pdx.ConvDesc
        return kind.parse("mb1" + self.name.split()[-1])

    @property
    def window(self) -> dict:
        desc = self.desc
        grouped = len(desc.weights.dims) > len(desc.src.dims)
        return {
            "stride": desc.strides,
            "padding": desc.padding_l,
            "dilation": tuple(gap + 1 for gap in desc.dilates),
            "groups": desc.weights.dims[0] if grouped else 1,
        }

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The source, the weights and the bias."""
        rng, desc = np.random.default_rng(0), self.desc
        channels, shape = desc.dst.dims[1], desc.weights.dims[1 - len(desc.src.dims) :]
        if self.int8:
            src, bias = rng.integers(0, 256, desc.src.dims, np.uint8), None
            weights = rng.integers(-128, 128, (channels, *shape), np.int8)
        else:
            src, bias = (rng.standard_normal(s, np.float32) for s in (desc.src.dims, channels))
            weights = rng.standard_normal((channels, *shape), np.float32) / math.prod(shape) ** 0.5
        return src, weights.swapaxes(0, 1).copy() if self.transposed else weights, bias

    def empty_result(self) -> np.ndarray:
        return np.empty(self.desc.dst.dims, np.int32 if self.int8 else np.float32)

    def judge(self) -> Callable[[np.ndarray], bool]:
        import torch

        wide = [a if a is None else torch.from_numpy(a).double() for a in self.arrays()]
        expected = torch_function(self)(*wide, **self.window).numpy()
        return within(expected, 0 if self.int8 else F32_TOLERANCE)


def torch_function(layer: Layer) -> Callable:
    import torch

    kind = "conv_transpose" if layer.transposed else "conv"
    return getattr(torch.nn.functional, f"{kind}{len(layer.desc.strides)}d")


def channels_last(array: np.ndarray) -> np.ndarray:
    """A copy with the same axes, whose channels are innermost in memory."""
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


def plan(layer: Layer, arrange: Callable = channels_last, **attr: str) -> Runner:
    """A plan that writes into an existing array."""
    (src, weights, bias), dst = layer.arrays(), layer.empty_result()
    src, dst = arrange(src), arrange(dst)
    planner = pdx.plan_conv_transpose if layer.transposed else pdx.plan_conv
    planned = planner(src, weights, bias, **layer.window, threads=THREADS, **attr)
    return Runner(functools.partial(planned, src, out=dst))


def one_call(layer: Layer) -> Runner:
    """A function that packs and allocates on each call, as PyTorch's does."""
    src, weights, bias = layer.arrays()
    function = pdx.conv_transpose if layer.transposed else pdx.conv
    arrays = channels_last(src), weights, bias
    return Runner(functools.partial(function, *arrays, **layer.window, threads=THREADS))


def on_onednn(layer: Layer) -> Runner:
    """Channels-last, with the weights reordered once."""
    (src, weights, bias), dst = layer.arrays(), channels_last(layer.empty_result())
    if layer.transposed:
        weights = weights.swapaxes(0, 1)
    weights = weights.reshape(layer.desc.weights.dims)
    primitive = onednn.Convolution(layer.desc, channels_last(src), weights, bias, dst)
    return Runner(primitive.execute, primitive.result)


def on_onnxruntime(layer: Layer) -> Runner | None:
    """A graph of one node, which reads and writes ONNX's channels-first arrays."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    if layer.int8:
        return None
    (src, weights, bias), dst, window = layer.arrays(), layer.empty_result(), layer.window
    node = helper.make_node(
        "ConvTranspose" if layer.transposed else "Conv",
        ["src", "weights", "bias"],
        ["dst"],
        strides=window["stride"],
        pads=window["padding"] * 2,
        dilations=window["dilation"],
        group=window["groups"],
    )
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape)]
        for name, array in (("src", src), ("dst", dst))
    ]
    held = [numpy_helper.from_array(weights, "weights"), numpy_helper.from_array(bias, "bias")]
    graph = helper.make_graph([node], "layer", *ends, held)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding, wrap = session.io_binding(), onnxruntime.OrtValue.ortvalue_from_numpy
    values = wrap(src), wrap(dst)
    binding.bind_ortvalue_input("src", values[0])
    binding.bind_ortvalue_output("dst", values[1])
    return Runner(functools.partial(session.run_with_iobinding, binding), lambda: values[1].numpy())


def on_torch(layer: Layer) -> Runner | None:
    """Eager and channels-last."""
    import torch

    if layer.int8:
        return None
    torch.set_num_threads(THREADS)
    src, weights, bias = layer.arrays()
    tensors = map(torch.from_numpy, (channels_last(src), channels_last(weights), bias))
    return Runner(functools.partial(torch_function(layer), *tensors, **layer.window))


LIBRARIES = {
    "plan": Library(plan),
    "plan-nchw": Library(functools.partial(plan, arrange=np.ascontiguousarray)),
    "plan-numpy": Library(functools.partial(plan, max_isa="numpy")),
    "conv": Library(one_call),
    # conda-forge's oneDNN needs the C++ library that lies beside it.
    "onednn": Library(
        on_onednn, {"LD_LIBRARY_PATH": os.path.dirname(os.environ.get("DNNL_LIB", ""))}
    ),
    "onnxruntime": Library(on_onnxruntime),
    "torch": Library(on_torch),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument(
        "libraries", nargs="*", default=["plan", "onednn", "onnxruntime"], help=" ".join(LIBRARIES)
    )
    parser.add_argument("--int8", action="store_true", help="u8 by s8 into s32")
    args = parser.parse_args()
    layers = [Layer(name, count, args.int8) for name, count in SUITES[args.suite].items()]
    sys.exit(not race(layers, {name: LIBRARIES[name] for name in args.libraries}, TURN_SECONDS))
