"""Layout tags, such as nhwc, acdb, axb and nChw8c."""

import functools
import math
import re

import attrs

from primdispatch.desc.checks import shown
from primdispatch.errors import InvalidArguments

MAX_DIMS = 6
_GENERIC = "abcdef"
_SYNONYMS = {"channels_last": "axb", "channels_first": "abx"}
_TAG = re.compile(r"([a-zA-Z]{1,6})((?:[1-9][0-9]{0,3}[a-z]){0,6})")


@attrs.frozen
class Format:
    """Where each logical axis lies in memory."""

    order: tuple[int, ...]  # outermost first
    blocks: tuple[tuple[int, int], ...] = ()  # (axis, size) of the inner blocks, outermost first

    def block_of(self, axis: int) -> int:
        return math.prod(size for blocked, size in self.blocks if blocked == axis)

    def stored_shape(self, dims: tuple[int, ...]) -> tuple[int, ...]:
        outer = (-(-dims[axis] // self.block_of(axis)) for axis in self.order)
        return (*outer, *(size for _, size in self.blocks))


def spatial_letters(rank: int) -> str:
    return "dhw"[3 - rank :]


def data_tag(rank: int, channels_last: bool) -> str:
    return f"n{spatial_letters(rank)}c" if channels_last else f"nc{spatial_letters(rank)}"


def _alphabets(ndim: int) -> list[str]:
    """Each way to name `ndim` logical axes."""
    named = [
        lead + spatial_letters(ndim - len(lead))
        for lead in ("nc", "oi", "goi")
        if 0 <= ndim - len(lead) <= 3
    ]
    return [_GENERIC[:ndim], *named]


@functools.lru_cache(maxsize=256)
def parse_tag(tag: str, ndim: int, argument: str = "tag") -> Format:
    """Read a plain or blocked tag for a tensor of `ndim` axes."""
    if match := _TAG.fullmatch(_SYNONYMS.get(tag.lower(), tag)):
        outer, suffix = match.groups()
        if outer.isupper() and not suffix:  # NHWC; but nChw is a blocked tag without its block
            outer = outer.lower()
        if ndim == 1 and outer in ("abx", "axb"):
            outer = "a"
        rest = "".join(letter for letter in _GENERIC[:ndim] if letter not in outer.lower())
        outer = outer.replace("x", rest, 1)
        blocks = re.findall(r"([0-9]+)([a-z])", suffix)
        capitals = {letter.lower() for letter in outer if letter.isupper()}
        for letters in _alphabets(ndim):
            if sorted(outer.lower()) == sorted(letters) and capitals == {b for _, b in blocks}:
                return Format(
                    tuple(letters.index(letter) for letter in outer.lower()),
                    tuple((letters.index(letter), int(size)) for size, letter in blocks),
                )
    raise InvalidArguments(
        f"{argument} {shown(tag)} is no layout of {ndim} axes; a tag lists the letters of "
        f"{' or '.join(_alphabets(ndim))} from the outermost axis in"
    )
