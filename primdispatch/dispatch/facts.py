"""The head of a report: the problem as implementations saw it, and what normalising changed."""

from collections.abc import Iterable

from primdispatch.core.problem import Problem
from primdispatch.desc.attr import Attr
from primdispatch.desc.conv import ConvDesc
from primdispatch.desc.memory import MemoryDesc


def _by(values: Iterable[object]) -> str:
    return "x".join(map(str, values))


def _tensor(desc: MemoryDesc, tag: str) -> str:
    resolved = f"any -> {tag}" if desc.tag == "any" and tag != "any" else tag
    return f"{desc.dtype} {_by(desc.dims)} {resolved}"


def facts(desc: ConvDesc, attr: Attr, p: Problem, threads: int) -> dict[str, str]:
    packing = "packed on each call" if p.packs_each_call else "packed once"
    groups = f", {p.groups} groups" if p.groups > 1 else ""
    strided = ", strided or of another type" if p.src.layout and not p.src.dense_as else ""
    padding = " ".join(map("{}+{}".format, p.spatial(p.pad_l), p.spatial(p.pad_r)))
    mode = "" if p.padding_mode == "zeros" else f" ({p.padding_mode})"
    found = {
        "src": _tensor(desc.src, p.src.tag) + strided,
        "weights": f"{_tensor(desc.weights, desc.weights.tag)}{groups}, {packing}",
        "dst": _tensor(desc.dst, p.dst.tag),
        "window": (
            f"kernel {_by(p.spatial(p.kernel))}, stride {_by(p.spatial(p.strides))}, "
            f"dilation {_by(p.spatial(p.dilation))}, padding {padding}{mode}"
        ),
        "changed": "; ".join(_changes(desc, p)),
        "fused": ", ".join(["bias"] * p.has_bias + [str(op) for op in attr.post_ops]),
        "work": f"{p.flops / 1e6:,.1f} MFLOP in {p.arithmetic.name}, fpmath {_fpmath(p)}",
        "dispatch": ", ".join(_options(desc, attr, threads)),
    }
    return {label: text for label, text in found.items() if text}


def _fpmath(p: Problem) -> str:
    return p.fpmath if p.fpmath == "strict" else f"{p.fpmath} (not used)"


def _changes(desc: ConvDesc, p: Problem) -> Iterable[str]:
    if any(desc.dilates):
        yield f"zero-based dilation {_by(desc.dilates)} -> {_by(p.spatial(p.dilation))}"
    if min(desc.padding_r) < 0:
        yield (f"right padding {desc.padding_r} clamped to {p.spatial(p.pad_r)}, output size kept")


def _options(desc: ConvDesc, attr: Attr, threads: int) -> Iterable[str]:
    yield f"{desc.prop_kind}, algorithm {desc.algorithm}, heuristics {attr.heuristics}"
    yield f"{threads} thread{'s' * (threads > 1)}"
    for name in ("impl", "skip", "max_isa", "max_scratch", "deterministic", "engine"):
        if getattr(attr, name) != getattr(Attr(), name):
            yield f"{name}={getattr(attr, name)!r}"
