"""Choosing the primitive of a node, and keeping what its constants become."""

from __future__ import annotations

import functools
import math
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import attrs

from primdispatch.backends.numpy.buffers import Lender
from primdispatch.core.epilogue import quantisation_of
from primdispatch.core.view import View
from primdispatch.desc.attr import Attr
from primdispatch.desc.dtypes import Array, type_name
from primdispatch.dispatch.choice import Choice, choose, choose_like
from primdispatch.dispatch.walk import for_its_list
from primdispatch.graph.constants import evaluate, key_of
from primdispatch.graph.layers import FUNCTIONS
from primdispatch.graph.nodes import Node, is_copy
from primdispatch.graph.off_gpu import choose_anywhere
from primdispatch.graph.shrinking import Arrange, Forms, shrunk
from primdispatch.ops.arguments import Arguments
from primdispatch.runtime.binding import Binding

_SIZE_RANGE = 2.5  # a choice serves arrays that are up to so many times larger or smaller
_NUMPY_MARGIN = 2  # inside a network, NumPy must be estimated so many times faster to be chosen
_BOUND_KEPT = 12  # for each choice: strides make four kinds of image, and each may be wide or tall


class Store:
    """Packed weights, converted constants and the runs' memory. Networks may share one.

    Each constant lasts as long as a graph reads it.
    """

    def __init__(self) -> None:
        self._kept: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self.lender = Lender()

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if (found := self._kept.get(key)) is None:
            found = self._kept[key] = make()
        return found


class Bound(NamedTuple):
    choice: Choice
    binding: Binding
    quantisation: dict[str, View]  # by role
    constants: dict[Node, dict[str, View]]  # of each node, as this primitive reads them
    off_gpu: str | None = None  # why a GPU's network runs it on the CPU


class _Earlier(NamedTuple):
    forms: Forms
    keywords: dict[str, Any]
    arrange: Arrange
    bound: Bound


class _Kept(NamedTuple):
    """A choice, and the latest sizes that its entry was asked about."""

    work: int
    choice: Choice
    earlier: deque[_Earlier]


class Layer:
    """Nodes that differ only in their arrays, with all that outlasts one set of sizes."""

    def __init__(self, node: Node, attr: Attr, store: Store) -> None:
        self._node, self._store = node, store
        own = {"post_ops": node.post_ops, "dst_dtype": type_name(node.dtype)} | node.attr
        if (
            is_copy(node) and attr.engine_kind == "cpu"
        ):  # the engine makes it, so nothing steers its row
            own |= {"heuristics": "default", "impl": None, "skip": (), "dst_dtype": None}
        self._attr = attrs.evolve(attr, **own | {"engine": attr.engine})
        self._fixed = [role for role, each in node.inputs.items() if each.is_constant]
        self._choices: list[_Kept] = []
        self._kept: dict[Hashable, dict[Node, dict[str, View]]] = {}  # by how they are read

    @staticmethod
    def kind_of(node: Node) -> Hashable:
        """Equal for nodes that, given equal forms and keywords, may share a layer."""
        roles = [(role, each.is_constant) for role, each in node.inputs.items()]
        # The destination's zero point may join the bias.
        own = node if "dst_zero_point" in node.attr else None
        return node.op, node.post_ops, *node.attr.items(), *roles, own

    def bind(self, forms: Forms, keywords: dict[str, Any]) -> Bound:
        work = math.prod(forms["src"].shape) + math.prod(forms["dst"].shape)
        # The oldest that serves goes first, so that a size always gets the same entry.
        alike = [
            each for each in self._choices if 1 / _SIZE_RANGE <= work / each.work <= _SIZE_RANGE
        ]
        for earlier in alike[0].earlier if alike else ():
            if earlier.keywords == keywords and (bound := _for_smaller(earlier, forms)):
                return bound

        vary, inputs = "weights" not in self._fixed, {r: forms[r] for r in forms if r != "dst"}
        given = Arguments(
            inputs, keywords, self._attr, False, weights_vary=vary, result=forms["dst"]
        )
        p, attr, _, arrange, _ = FUNCTIONS[self._node.op].describe(given)
        attr, off_gpu = for_its_list(p, attr), None
        for kept in alike:
            if choice := choose_like(p, attr, kept.choice):
                break
        else:
            dtypes = (form.dtype for role, form in inputs.items() if role not in self._fixed)
            choice, off_gpu = choose_anywhere(p, attr, dtypes)
            choice = choice if off_gpu else _generated_if_close(choice, attr)
            kept = _Kept(work, choice, deque(maxlen=_BOUND_KEPT))
            self._choices += [] if off_gpu else [kept]
        binding = Binding(choice.primitive, arrange)
        constants = p.constants(quantisation_of(attr), self._bias_for_zero_point(attr))
        views = {role: View.of(binding.ready(role, array)) for role, array in constants.items()}
        how = tuple([_reading(binding, role) for role in self._fixed])
        bound = Bound(choice, binding, views, self._kept.setdefault(how, {}), off_gpu)
        kept.earlier.appendleft(_Earlier(forms, keywords, arrange, bound))
        return bound

    def _bias_for_zero_point(self, attr: Attr) -> Array | None:
        bias = self._node.inputs.get("bias")
        return evaluate(bias) if bias and attr.dst_zero_point is not None else None

    def constants(self, node: Node, bound: Bound) -> dict[str, View]:
        """The node's constant inputs as the primitive reads them, by role."""
        if (views := bound.constants.get(node)) is None:
            binding, views = bound.binding, {}
            for role in self._fixed:
                key = (key_of(node.inputs[role]), _reading(binding, role))
                array = self._store.get(key, functools.partial(_ready, node, binding, role))
                views["packed" if role == "weights" else role] = View.of(array)
            bound.constants[node] = views
        return views


def _generated_if_close(choice: Choice, attr: Attr) -> Choice:
    """After a step on BLAS its threads spin, and slow the layers that follow to half speed."""
    primitive = choice.primitive
    if primitive.target.isa or primitive.target.gpu or attr.impl or attr.heuristics != "default":
        return choice
    close = {
        verdict.impl: verdict.seconds or 0.0
        for verdict in choice.report.verdicts
        if not verdict.impl.endswith((":numpy", ":scipy"))
        and all(reason.code == "estimate" for reason in verdict.reasons)
        and (verdict.seconds or 0.0) < _NUMPY_MARGIN * choice.seconds
    }
    if not close:
        return choice
    return choose(primitive.problem, attrs.evolve(attr, impl=min(close, key=close.__getitem__)))


def _for_smaller(earlier: _Earlier, forms: Forms) -> Bound | None:
    choice = earlier.bound.choice
    if (found := shrunk(choice.primitive, earlier.arrange, earlier.forms, forms)) is None:
        return None
    primitive = attrs.evolve(choice.primitive, problem=found[0])
    seconds = choice.seconds * primitive.problem.pixels / choice.primitive.problem.pixels
    smaller = Choice(choice.report, primitive, seconds)
    return earlier.bound._replace(choice=smaller, binding=Binding(primitive, found[1]))


def _reading(binding: Binding, role: str) -> tuple[Any, str]:
    """All that decides what a constant becomes."""
    primitive = binding.primitive
    if role == "weights":
        return binding.packing, primitive.engine.place
    wanted = primitive.problem.roles.get(role)
    return wanted and (wanted.dtype, wanted.side is None), primitive.engine.place


def _ready(node: Node, binding: Binding, role: str) -> Any:
    array = evaluate(node.inputs[role])
    return binding.packed(array) if role == "weights" else binding.typed(role, array)
