"""The head of a report: the problem as implementations saw it, and what normalising changed."""

from collections.abc import Iterable

from primdispatch.core.problem import Problem
from primdispatch.core.steps import given
from primdispatch.desc.attr import Attr
from primdispatch.desc.conv import DeconvDesc
from primdispatch.desc.matmul import MatmulDesc
from primdispatch.desc.memory import MemoryDesc
from primdispatch.desc.operation import Desc, data_of
from primdispatch.dispatch import acl
from primdispatch.dispatch.gpu_entries import device_name, is_gpu


def _by(values: Iterable[object]) -> str:
    return "x".join(map(str, values))


def _tensor(desc: MemoryDesc, tag: str) -> str:
    resolved = f"any -> {tag}" if desc.tag == "any" and tag != "any" else tag
    return f"{desc.dtype} {_by(desc.dims)} {resolved}"


def facts(desc: Desc, attr: Attr, p: Problem, threads: int, fpmath: str) -> dict[str, str]:
    """`fpmath` is what the chosen entry uses."""
    packing = ", packed on each call" if p.packs_each_call else ", packed once"
    groups = f", {p.groups} groups" if p.groups > 1 else ""
    strided = ", strided or of another type" if p.src.layout and not p.src.dense_as else ""
    src, dst = data_of(desc)
    src_name, weights_name, dst_name = _names(desc, p)
    weights = _tensor(desc.weights, desc.weights.tag) + groups + packing * (not p.reads_only)
    sums = "exact integers" if p.is_integer else p.arithmetic.name
    found = {
        src_name: _tensor(src, p.src.tag) + strided,
        weights_name: weights,
        dst_name: _tensor(dst, p.dst.tag),
        "window": "" if isinstance(desc, MatmulDesc) else _window(p),
        "changed": "; ".join(_changes(desc, attr, p)),
        "fused": ", ".join(_fused(desc, attr, p)),
        "work": f"{p.flops / 1e6:,.1f} MFLOP in {sums}, fpmath {_fpmath(p.fpmath, fpmath)}",
        "device": device_name(attr),
        "dispatch": ", ".join(_options(attr, p, threads)),
    }
    return {label: text for label, text in found.items() if text}


def _names(desc: Desc, p: Problem) -> tuple[str, str, str]:
    if p.prop_kind == "backward_data":
        return "diff_dst", "weights", "diff_src"
    if not p.reads_only:
        return "src", "weights", "dst"
    if isinstance(desc, DeconvDesc):
        return "diff_dst", "gradient", "src"
    return "src", "gradient", "diff_dst"


def _window(p: Problem) -> str:
    padding = " ".join(map("{}+{}".format, p.spatial(p.pad_l), p.spatial(p.pad_r)))
    mode = "" if p.padding_mode == "zeros" else f" ({p.padding_mode})"
    return (
        f"{'transposed, ' * p.transposed}kernel {_by(p.spatial(p.kernel))}, "
        f"stride {_by(p.spatial(p.strides))}, dilation {_by(p.spatial(p.dilation))}, "
        f"padding {padding}{mode}"
    )


def _fused(desc: Desc, attr: Attr, p: Problem) -> Iterable[str]:
    """In the order of the formula."""
    has_bias = desc.bias is not None and p.prop_kind != "backward_data"
    is_late = any(step.constant == "bias" for step in p.steps)
    yield from given(attr, "src_zero_point", "weights_zero_point")
    yield from ["bias"] * (has_bias and not is_late)
    yield from given(attr, "src_scale", "weights_scale")
    yield from ["bias"] * is_late
    yield from map(str, attr.post_ops)
    yield from given(attr, "dst_scale", "dst_zero_point")


def _fpmath(permitted: str, used: str) -> str:
    if permitted == "strict":
        return permitted
    return f"{permitted} ({'not used' if used == 'strict' else f'used: {used}'})"


def _changes(desc: Desc, attr: Attr, p: Problem) -> Iterable[str]:
    if attr.heuristics == "acl" and not acl.applies(p, attr):
        subject = "GPU" if is_gpu(attr) else p.kind
        yield f"heuristics acl has no rules for a {subject}, so the estimates decide"
    if isinstance(desc, MatmulDesc):
        if len(desc.dst.dims) > 2:
            rows = p.out_size[1] * p.out_size[2]
            yield f"batch folded into {p.batch} x {rows}x{p.ic}:{p.ic}x{p.oc}"
        return
    if p.prop_kind == "backward_data":
        yield f"the gradient of the data is a {p.kind}"
    if any(desc.dilates):
        yield f"zero-based dilation {_by(desc.dilates)} -> {_by(p.spatial(p.dilation))}"
    if min(desc.padding_r) < 0 and not p.transposed:
        yield f"right padding {desc.padding_r} clamped to {p.spatial(p.pad_r)}, output size kept"


def _options(attr: Attr, p: Problem, threads: int) -> Iterable[str]:
    yield f"{p.prop_kind}, algorithm {p.algorithm}, heuristics {attr.heuristics}"
    if not is_gpu(attr):
        yield f"{threads} thread{'s' * (threads > 1)}"
    for name in ("impl", "skip", "max_isa", "max_scratch", "deterministic", "engine"):
        if getattr(attr, name) != getattr(Attr(), name):
            yield f"{name}={getattr(attr, name)!r}"
