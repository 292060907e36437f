"""The device behind a GPU engine, and the refusals that hold for all of its entries."""

from collections.abc import Iterator

from primdispatch.core.problem import Problem
from primdispatch.core.reason import Reason, Refusal, unsupported
from primdispatch.core.types import F32, S32_MAX, itemsize
from primdispatch.desc.attr import Attr
from primdispatch.dispatch.entries import overflow
from primdispatch.gpu.device import Unavailable, open_device
from primdispatch.host.gpu import Gpu

_ON_CPU = "pass engine='cpu'"


def is_gpu(attr: Attr) -> bool:
    return attr.engine not in (None, "cpu")


def device_name(attr: Attr) -> str:
    """Empty on the CPU, and where the engine has no device."""
    try:
        return open_device(attr.engine).gpu.name if attr.engine and is_gpu(attr) else ""
    except Unavailable:
        return ""


def look_at(p: Problem, attr: Attr) -> tuple[Gpu | None, Refusal]:
    """The device to ask the entries about, or else why none of them can run."""
    if not (attr.engine and is_gpu(attr)):
        return None, ()
    reasons = tuple(_problem_refusals(p))
    try:
        gpu = open_device(attr.engine).gpu
    except Unavailable as error:
        missing = unsupported(error.code, None, attr.engine, message=str(error), fix=error.fix)
        return None, (missing, *reasons)
    return None if reasons else gpu, reasons


def _problem_refusals(p: Problem) -> Iterator[Reason]:
    if p.reads_only:
        message = "the gradient of the weights has no GPU kernel"
        yield unsupported("prop_kind", p.prop_kind, "forward", message=message, fix=_ON_CPU)
    if itemsize(p.dst.dtype) == 8 or not (p.is_integer or p.arithmetic is F32):
        message = "GPU kernels compute in f32, not f64"
        yield unsupported("executor_dtype", "f64", "f32", message=message, fix="use f32")
    if p.is_integer and p.sum_bound > S32_MAX:
        yield overflow(p, "GPU kernels sum in s32", None)
