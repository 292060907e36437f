"""Choosing the primitive of a node, and keeping what its constants become."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import attrs

from primdispatch.core.epilogue import quantisation_of
from primdispatch.core.view import Form, View
from primdispatch.desc.attr import Attr
from primdispatch.desc.dtypes import Array, type_name
from primdispatch.dispatch.choice import Choice, choose_like
from primdispatch.dispatch.walk import for_its_list
from primdispatch.graph.constants import evaluate, key_of
from primdispatch.graph.layers import FUNCTIONS
from primdispatch.graph.nodes import Node
from primdispatch.graph.off_gpu import choose_anywhere
from primdispatch.ops.arguments import Arguments
from primdispatch.runtime.binding import Binding

_SIZE_RANGE = 2.5  # a choice serves problems that are up to so many times larger or smaller


class Store:
    """Packed weights and converted constants. Any number of networks may share one.

    Each lasts as long as a program reads it.
    """

    def __init__(self) -> None:
        self._kept: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if (found := self._kept.get(key)) is None:
            found = self._kept[key] = make()
        return found


class Bound(NamedTuple):
    choice: Choice
    binding: Binding
    quantisation: dict[str, View]  # by role
    off_gpu: str | None = None  # why a GPU's network runs it on the CPU


class Layer:
    """A node that a primitive computes, with all that outlasts one set of sizes."""

    def __init__(self, node: Node, attr: Attr, store: Store) -> None:
        self.node, self._store = node, store
        own = {"post_ops": node.post_ops, "dst_dtype": type_name(node.dtype)} | node.attr
        self._attr = attrs.evolve(attr, **own | {"engine": attr.engine})
        self._keys = {role: key_of(each) for role, each in node.inputs.items() if each.is_constant}
        self._choices: list[Choice] = []
        self._kept: dict[Any, View] = {}

    def key(self, forms: Mapping[str, Form], keywords: dict[str, Any], result: Form) -> Hashable:
        """Equal for layers that `bind` alike."""
        return (
            self.node.op,
            self._attr,
            "weights" in self._keys,
            *forms.items(),
            *keywords.values(),
            result,
        )

    def bind(self, forms: Mapping[str, Form], keywords: dict[str, Any], result: Form) -> Bound:
        vary = "weights" not in self._keys
        given = Arguments(forms, keywords, self._attr, False, weights_vary=vary, result=result)
        p, attr, _, arrange, _ = FUNCTIONS[self.node.op].describe(given)
        attr, choice, off_gpu = for_its_list(p, attr), None, None
        for earlier in self._choices:
            if 1 / _SIZE_RANGE <= p.flops / earlier.primitive.problem.flops <= _SIZE_RANGE:
                choice = choose_like(p, attr, earlier)
                break
        if choice is None:
            dtypes = (form.dtype for role, form in forms.items() if role not in self._keys)
            choice, off_gpu = choose_anywhere(p, attr, dtypes)
            if not off_gpu:
                self._choices.insert(0, choice)
        binding = Binding(choice.primitive, arrange)
        constants = p.constants(quantisation_of(attr), self._bias_for_zero_point(attr))
        kept = {role: View.of(binding.ready(role, array)) for role, array in constants.items()}
        return Bound(choice, binding, kept, off_gpu)

    def _bias_for_zero_point(self, attr: Attr) -> Array | None:
        bias = self.node.inputs.get("bias")
        return evaluate(bias) if bias and attr.dst_zero_point is not None else None

    def constants(self, binding: Binding) -> dict[str, View]:
        """Its constant inputs as the primitive reads them, by role."""
        views, engine = {}, binding.primitive.engine
        for role, key in self._keys.items():
            node, is_packed = self.node.inputs[role], role == "weights"
            wanted = binding.primitive.problem.roles.get(role)
            how: Any = (
                (binding.packing, engine.place)
                if is_packed
                else (wanted and wanted.dtype, engine.place)
            )
            if (view := self._kept.get((role, how))) is None:

                def make(role: str = role, node: Node = node) -> Any:
                    array = evaluate(node)
                    return (
                        binding.packed(array) if role == "weights" else binding.typed(role, array)
                    )

                view = self._kept[role, how] = View.of(self._store.get((key, how), make))
            views["packed" if is_packed else role] = view
        return views
