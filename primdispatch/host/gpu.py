"""What algorithms may know of a GPU."""

import attrs


@attrs.frozen(kw_only=True)
class Gpu:
    engine: str  # "opencl" or "cuda"
    name: str
    units: int  # compute units, or multiprocessors
    max_lanes: int  # work items in one group
    shared_bytes: int  # that one group may use
    capability: int = 0  # CUDA's, as 90 for 9.0
    has_triton: bool = False

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start, and then wait, while the one before it finishes."""
        return self.capability >= 90

    def lanes(self, wanted: int) -> int:
        """The largest power of two that is allowed, up to `wanted`."""
        return 1 << (min(wanted, self.max_lanes).bit_length() - 1)
