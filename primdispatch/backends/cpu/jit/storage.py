"""Each stored type's way into registers and back: one row of a table for each."""

from collections.abc import Callable

import attrs

from primdispatch.backends.cpu.jit.vectors import IntVec, Vec, Vector

_LARGEST_F32_IN_S32 = float(2**31 - 128)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


@attrs.frozen
class Storage:
    widen: Callable[[Vector], Vec | IntVec]  # from the stored bits
    narrow: Callable[[Vec | IntVec], Vector]  # rounding to nearest, ties to even


def as_floats(value: Vec | IntVec) -> Vec:
    return value if isinstance(value, Vec) else value.to_floats()


def _to_f16(value: Vec | IntVec) -> Vector:
    return as_floats(value).cast("fptrunc", "half").cast("bitcast", "i16")


def _to_bf16(value: Vec | IntVec) -> Vector:
    floats = as_floats(value)
    bits = floats.bits()
    rounded = (bits + (((bits >> 16) & 1) + 0x7FFF)) >> 16
    # Rounding could carry a NaN's payload into its sign.
    return floats.is_nan().select(rounded.lift(0x7FC0), rounded).cast("trunc", "i16")


def _integers(bits: int, signed: bool) -> Storage:
    low, high = (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)

    def widen(raw: Vector) -> IntVec:
        return IntVec.of(raw if bits == 32 else raw.cast("sext" if signed else "zext", "i32"))

    def narrow(value: Vec | IntVec) -> Vector:
        """It saturates, and takes NaN as 0."""
        if isinstance(value, IntVec):
            return value if bits == 32 else value.clamped(low, high).cast("trunc", f"i{bits}")
        top = min(high, _LARGEST_F32_IN_S32)
        inside = value.is_nan().select(value.lift(0), value) if signed else value
        inside = (inside > low).select(inside, inside.lift(low))
        inside = (inside < top).select(inside, inside.lift(top))
        if bits < 32:
            return (inside + _ROUNDER).bits().cast("trunc", f"i{bits}")
        whole = inside.rounded().to_integers()
        return (value > top).select(whole.lift(high), whole)

    return Storage(widen, narrow)


STORAGE = {
    "f32": Storage(Vec.of, as_floats),
    "f16": Storage(lambda raw: Vec.of(raw.cast("bitcast", "half").cast("fpext", "float")), _to_f16),
    "bf16": Storage(lambda raw: (IntVec.of(raw.cast("zext", "i32")) << 16).as_bits(), _to_bf16),
    "s32": _integers(32, signed=True),
    "s16": _integers(16, signed=True),
    "u16": _integers(16, signed=False),
    "s8": _integers(8, signed=True),
    "u8": _integers(8, signed=False),
}
