"""What benchdnn's attributes share: parts joined by a plus, and their fields by a colon."""

import contextlib
import re
from collections.abc import Iterator, Mapping

from primdispatch.desc import checks
from primdispatch.errors import InvalidArguments

_MASKS = {
    "common": 0,
    "host_scalar": 0,
    "per_oc": 2,
    "per_ocic": 3,
    "per_dim_0": 1,
    "per_dim_1": 2,
    "per_dim_01": 3,
    "per_dim_2": 4,
    "per_dim_3": 8,
}


def parts(text: str) -> list[str]:
    """Old files join them by a semicolon, in quotes. A plus before a digit is part of a number."""
    text = text.strip("'\"").removesuffix(";")
    return re.split(r";|\+(?![0-9])", text) if text else []


@contextlib.contextmanager
def naming(flag: str, value: str) -> Iterator[None]:
    try:
        yield
    except InvalidArguments as error:
        raise InvalidArguments(f"{flag} {checks.shown(value)}: {error}") from None


def filled(fields: list[str], *defaults: str) -> list[str]:
    if len(fields) > len(defaults):
        raise InvalidArguments(f"it has {len(fields)} values, and takes at most {len(defaults)}")
    return [*fields, *defaults[len(fields) :]]


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InvalidArguments(f"{checks.shown(text)} is not a number") from None


def integer(text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,12}", text):
        raise InvalidArguments(f"{checks.shown(text)} is not an integer of at most 12 digits")
    return int(text)


def matrix_masks(axes: int) -> dict[str, int]:
    """What some names mean for a matmul's own tensors: its columns, or its rows and columns."""
    columns = 1 << axes - 1
    return {"per_oc": columns, "per_dim_1": columns, "per_ocic": columns | columns >> 1}


def mask_bits(mask: str, axes: int, special: Mapping[str, int]) -> int:
    """Bit n stands for one value for each index of axis n. `special` redefines some names."""
    named = {**_MASKS, "per_tensor": (1 << axes) - 1, **special}
    is_number = re.fullmatch(r"[0-9]{1,9}", mask)
    bits = int(mask) if is_number else named[checks.choice("the mask", mask, named)]
    if bits >= 1 << axes:
        raise InvalidArguments(f"the mask names an axis beyond the tensor's {axes}")
    return bits


def masked(mask: str, dims: tuple[int, ...], special: Mapping[str, int]) -> tuple[int, ...]:
    """The shape of an operand that broadcasts to `dims`."""
    bits = mask_bits(mask, len(dims), special)
    return tuple(size if bits >> axis & 1 else 1 for axis, size in enumerate(dims))
