"""From descriptors and flags to the problems that a command works on."""

import re
from argparse import Namespace
from collections.abc import Iterator

import attrs

from primdispatch import impls
from primdispatch.cli.post_ops import parse_post_ops
from primdispatch.core.normalise import normalise
from primdispatch.core.problem import Problem, Usage
from primdispatch.desc import checks
from primdispatch.desc.attr import Attr
from primdispatch.desc.conv import ConvDesc
from primdispatch.desc.dtypes import dtype_name
from primdispatch.desc.memory import MemoryDesc
from primdispatch.desc.tags import parse_tag
from primdispatch.dispatch import free_memory, walk
from primdispatch.dispatch.workload import memory_needed
from primdispatch.errors import InvalidArguments

_ALGORITHMS = {"auto": "auto", "direct": "direct", "wino": "winograd", "winograd": "winograd"}
# The kind of propagation, and whether there is a bias.
_DIRECTIONS = {
    "fwd_i": ("forward_inference", False),
    "fwd_d": ("forward_training", False),
    "fwd_b": ("forward_training", True),
    "bwd_d": ("backward_data", False),
    "bwd_w": ("backward_weights", False),
    "bwd_wb": ("backward_weights", True),
}
# One flag serves problems of any rank, with groups or without.
_ANY_RANK = {"nchw": "abx", "nhwc": "axb", "oihw": "abx", "goihw": "abx"}


@attrs.frozen
class Case:
    text: str  # as it was given, with its name
    desc: ConvDesc
    attr: Attr
    usage: Usage

    @property
    def name(self) -> str:
        """What follows the descriptor's `n`."""
        name = "".join(re.split("[nN]", self.text, maxsplit=1)[1:]).strip().strip('"')
        return "".join(c if c.isprintable() else "?" for c in name[:60])

    @property
    def problem(self) -> Problem:
        return normalise(self.desc, self.attr, self.usage)


def read(args: Namespace, runs: bool, dst_copies: float = 0) -> list[Case]:
    """All the problems, checked, so that a bad one stops the command before any work.

    Where the command `runs` them, they must fit in memory, with `dst_copies` more results.
    """
    found = list(_cases(args))
    for case in found:
        desc, p = case.desc, case.problem
        able = [c for c in walk.ask_all(impls.algorithms_for(p), p, case.attr) if can_run(c)]
        if runs and able:
            copies = int(dst_copies * p.dst_elements * p.arithmetic.itemsize)
            free_memory.require(memory_needed(desc, case.attr, p, able) + copies, str(desc))
    return found


def can_run(candidate: walk.Candidate) -> bool:
    return all(reason.kind == "heuristic" for reason in candidate.reasons)


def _cases(args: Namespace) -> Iterator[Case]:
    for text in args.problems:
        desc = _desc(text, args)
        yield Case(text, desc, _attr(args, desc), Usage(one_call=args.one_call))


def _desc(text: str, args: Namespace) -> ConvDesc:
    algorithm = _ALGORITHMS[checks.choice("--alg", args.alg or "auto", _ALGORITHMS)]
    prop_kind, has_bias = _DIRECTIONS[checks.choice("--dir", args.dir or "fwd_i", _DIRECTIONS)]
    desc = ConvDesc.parse(text, algorithm=algorithm, prop_kind=prop_kind)
    src_type, weights_type, dst_type = _types(args.dt or "f32")
    if args.dst_dtype:
        dst_type = dtype_name("--dst-dtype", args.dst_dtype)
    bias_type = "f64" if dst_type == "f64" else "f32"
    if args.bia_dt:
        has_bias, bias_type = True, dtype_name("--bia-dt", args.bia_dt)
    batch = checks.integer("--mb", args.mb or desc.src.dims[0], least=0)

    def data(like: MemoryDesc, dtype: str, flag: str, tag: str | None) -> MemoryDesc:
        dims = (batch, *like.dims[1:])
        return _tensor(dims, dtype, flag if tag else "--tag", tag or args.tag)

    return attrs.evolve(
        desc,
        src=data(desc.src, src_type, "--stag", args.stag),
        weights=_tensor(desc.weights.dims, weights_type, "--wtag", args.wtag),
        dst=data(desc.dst, dst_type, "--dtag", args.dtag),
        bias=MemoryDesc(desc.dst.dims[1:2], bias_type, "x") if has_bias else None,
    )


def _types(text: str) -> list[str]:
    names = [dtype_name("--dt", name) for name in text.split(":")]
    if len(names) not in (1, 3):
        raise InvalidArguments(f"--dt takes one type or src:weights:dst, got {checks.shown(text)}")
    return names * (3 // len(names))


def _tensor(dims: tuple[int, ...], dtype: str, flag: str, tag: str | None) -> MemoryDesc:
    if not tag or tag.lower() == "any":
        return MemoryDesc(dims, dtype)
    if tag.lower() in _ANY_RANK and len(tag) != len(dims):
        tag = _ANY_RANK[tag.lower()]
    parse_tag(tag, len(dims), flag)  # for an error that names the flag
    return MemoryDesc(dims, dtype, tag)


def _attr(args: Namespace, desc: ConvDesc) -> Attr:
    return Attr(
        post_ops=parse_post_ops(args.attr_post_ops or "", desc.dst),
        impl=args.impl or None,
        skip=[name.strip() for names in args.skip for name in names.split(",") if name],
        heuristics=args.heuristics or "default",
        threads=args.threads,
        max_isa=args.max_isa or None,
        max_scratch=_bytes(args.max_scratch) if args.max_scratch else None,
        fpmath=args.fpmath or "strict",
        deterministic=args.deterministic,
        engine=args.engine or None,
    )


def _bytes(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,19}) ?(?:([kmg])(?:i?b)?)?", text.lower())
    if not match:
        raise InvalidArguments(
            f"--max-scratch takes bytes, such as 65536, 512K or 8M, got {checks.shown(text)}"
        )
    return int(match[1]) << {None: 0, "k": 10, "m": 20, "g": 30}[match[2]]
