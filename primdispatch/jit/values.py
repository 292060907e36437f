"""The values of generated code. Their operators emit LLVM instructions."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Self

import numpy as np


class Code:
    """The text of one LLVM function. Text is ten times quicker to make than llvmlite's objects."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.entry: list[str] = []  # runs before all else
        self.body: list[str] = []
        self.declarations: dict[str, None] = {}
        self._count = 0

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def assign(self, instruction: str) -> str:
        name = self.fresh("%v")
        self.body.append(f"{name} = {instruction}")
        return name

    def intrinsic(self, returns: str, name: str, *arguments: str) -> str:
        """Each argument is its type, a space and its value."""
        types = ", ".join(a[: a.index(">") + 1] if a[0] == "<" else a.split()[0] for a in arguments)
        self.declarations[f"declare {returns} @llvm.{name}({types})"] = None
        call = f"call {returns} @llvm.{name}({', '.join(arguments)})"
        if returns != "void":
            return self.assign(call)
        self.body.append(call)
        return ""


class Value:
    __slots__ = ("code", "ref")

    def __init__(self, code: Code, ref: str) -> None:
        self.code, self.ref = code, ref

    @property
    def type(self) -> str:
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("a value of generated code is not known yet; use Builder.when")

    def like(self, instruction: str) -> Self:
        """The result of an instruction that has this value's type."""
        return self.named(self.code.assign(instruction))

    def named(self, ref: str) -> Self:
        return type(self)(self.code, ref)


class Flag(Value):
    type = "i1"

    def __and__(self, other: Flag) -> Flag:
        return self.like(f"and {self}, {other.ref}")

    def __or__(self, other: Flag) -> Flag:
        return self.like(f"or {self}, {other.ref}")

    def __invert__(self) -> Flag:
        return self.like(f"xor {self}, true")


class Int(Value):
    """64 bits, signed. Division, remainder and right shift take it as unsigned."""

    type = "i64"

    def _binary(self, operation: str, other: Index) -> Int:
        return self.like(f"{operation} {self}, {ref_of(other)}")

    def _compare(self, predicate: str, other: Index) -> Flag:
        return Flag(self.code, self.code.assign(f"icmp {predicate} {self}, {ref_of(other)}"))

    def __add__(self, other: Index) -> Int:
        return self if isinstance(other, int) and other == 0 else self._binary("add", other)

    def __mul__(self, other: Index) -> Int:
        return self if isinstance(other, int) and other == 1 else self._binary("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Index) -> Int:
        return self._binary("sub", other)

    def __rsub__(self, other: int) -> Int:
        return self.like(f"sub i64 {other}, {self.ref}")

    def __floordiv__(self, other: Index) -> Int:
        return self._binary("udiv", other)

    def __mod__(self, other: Index) -> Int:
        return self._binary("urem", other)

    def __divmod__(self, other: Index) -> tuple[Int, Int]:
        quotient = self // other
        return quotient, self - quotient * other

    def __lshift__(self, bits: int) -> Int:
        return self._binary("shl", bits)

    def __rshift__(self, bits: int) -> Int:
        return self._binary("lshr", bits)

    def __lt__(self, other: Index) -> Flag:
        return self._compare("slt", other)

    def __le__(self, other: Index) -> Flag:
        return self._compare("sle", other)

    def __gt__(self, other: Index) -> Flag:
        return self._compare("sgt", other)

    def __ge__(self, other: Index) -> Flag:
        return self._compare("sge", other)

    def equals(self, other: Index) -> Flag:
        return self._compare("eq", other)

    def within(self, size: Index) -> Flag:
        """0 <= self < size"""
        return self._compare("ult", size)

    def at_most(self, other: Index) -> Int:
        return self.named(self.code.intrinsic("i64", "smin.i64", str(self), f"i64 {ref_of(other)}"))

    def at_least(self, other: Index) -> Int:
        return self.named(self.code.intrinsic("i64", "smax.i64", str(self), f"i64 {ref_of(other)}"))


Index = Int | int


def ref_of(index: Index) -> str:
    return index.ref if isinstance(index, Int) else f"{index:d}"


class Ptr(Value):
    """Points at f32 values. Adding moves by elements."""

    type = "ptr"
    element = "float"

    def __add__(self, offset: Index) -> Self:
        if isinstance(offset, int) and offset == 0:
            return self
        return self.like(f"getelementptr {self.element}, {self}, i64 {ref_of(offset)}")

    def words(self) -> Words:
        return Words(self.code, self.ref)


class Words(Ptr):
    """Points at 64-bit integers and pointers."""

    element = "i64"

    def floats(self) -> Ptr:
        return Ptr(self.code, self.ref)


class Mask(Value):
    """One bit for each lane."""

    @property
    def type(self) -> str:
        return f"<{self.code.lanes} x i1>"

    def __and__(self, other: Mask) -> Mask:
        return self.like(f"and {self}, {other.ref}")

    def any(self) -> Flag:
        name = f"vector.reduce.or.v{self.code.lanes}i1"
        return Flag(self.code, self.code.intrinsic("i1", name, str(self)))


def float_ref(value: float) -> str:
    """LLVM spells an f32 as the bits of the equal f64."""
    return "0x" + struct.pack(">d", float(np.float32(value))).hex()


class Vec(Value):
    """A vector of f32. No operation is reordered or fused unless the generator asks for it."""

    @property
    def type(self) -> str:
        return f"<{self.code.lanes} x float>"

    def lift(self, other: Vec | float) -> Vec:
        if isinstance(other, Vec):
            return other
        return self.named(f"<{', '.join([f'float {float_ref(other)}'] * self.code.lanes)}>")

    def _binary(self, operation: str, other: Vec | float) -> Vec:
        return self.like(f"{operation} {self}, {self.lift(other).ref}")

    def compare(self, predicate: str, other: Vec | float) -> Mask:
        return Mask(self.code, self.code.assign(f"fcmp {predicate} {self}, {self.lift(other).ref}"))

    def __add__(self, other: Vec | float) -> Vec:
        return self._binary("fadd", other)

    def __mul__(self, other: Vec | float) -> Vec:
        return self._binary("fmul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Vec | float) -> Vec:
        return self._binary("fsub", other)

    def __rsub__(self, other: float) -> Vec:
        return self.lift(other) - self

    def __truediv__(self, other: Vec | float) -> Vec:
        return self._binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Vec:
        return self.lift(other) / self

    def __neg__(self) -> Vec:
        return self.like(f"fneg {self}")

    def __abs__(self) -> Vec:
        return self.named(self.code.intrinsic(self.type, f"fabs.v{self.code.lanes}f32", str(self)))

    def __lt__(self, other: Vec | float) -> Mask:
        return self.compare("olt", other)

    def __le__(self, other: Vec | float) -> Mask:
        return self.compare("ole", other)

    def __gt__(self, other: Vec | float) -> Mask:
        return self.compare("ogt", other)

    def __ge__(self, other: Vec | float) -> Mask:
        return self.compare("oge", other)

    def is_nan(self) -> Mask:
        return self.compare("uno", self)

    def fma(self, factor: Vec | float, addend: Vec | float) -> Vec:
        """self * factor + addend"""
        operands = map(str, (self, self.lift(factor), self.lift(addend)))
        name = f"fmuladd.v{self.code.lanes}f32"
        return self.named(self.code.intrinsic(self.type, name, *operands))

    def shuffle(self, lanes: Sequence[int], other: Vec | None = None) -> Vec:
        """Lane i of the result is lane `lanes[i]` of this vector followed by `other`."""
        picks = ", ".join(f"i32 {lane:d}" for lane in lanes)
        second = self if other is None else other
        return self.like(f"shufflevector {self}, {second}, <{len(lanes)} x i32> <{picks}>")

    def low_bits_to_exponent(self) -> Vec:
        integers = f"<{self.code.lanes} x i32>"
        bits = self.code.assign(f"bitcast {self} to {integers}")
        shift = ", ".join(["i32 23"] * self.code.lanes)
        moved = self.code.assign(f"shl {integers} {bits}, <{shift}>")
        return self.like(f"bitcast {integers} {moved} to {self.type}")
