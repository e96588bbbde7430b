"""The sizes that the kernels are compiled for, and how a run's parameters are packed for them."""

from __future__ import annotations

from typing import Generic, NamedTuple, Sequence, TypeVar

WIDEST_GROUP = 256  # beyond it a tile does not fit in registers, and cuBLAS is the better multiplier
WIDEST_NORM = 2048
LARGEST_HEAD = 64
LARGEST_KERNEL = 15  # a mask has 32 bits for each axis
LARGEST_WINDOW = 16


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def padded(width: int) -> int:
    """Rounds `width` up to the next size that a tensor core's operand can have."""
    return max(16, 1 << (width - 1).bit_length())


class Attention(NamedTuple):
    """A block's attention. The global groups are the last."""

    local_groups: int
    global_groups: int
    heads: int  # per group
    head_size: int
    size: int  # of the neighbourhood or the window
    windows: int  # 1 for Swin's windows, 0 for neighbourhoods
    grid: int  # 0 keeps every key

    def unsupported_reason(self) -> str | None:
        """Returns why the kernels cannot compute this attention, or None."""
        if self.head_size > LARGEST_HEAD:
            return f'its heads are wider than {LARGEST_HEAD}'
        largest = LARGEST_WINDOW if self.windows else LARGEST_KERNEL
        return f'its {"window" if self.windows else "neighbourhood"} is over {largest}' if self.size > largest else None

    def cells(self, height: int, width: int) -> tuple[int, int]:
        """Returns the rows and columns of the pooled keys."""
        return (min(height, self.grid), min(width, self.grid)) if self.grid else (height, width)

    def padding(self, height: int, width: int) -> int:
        """Returns how many tokens fill an image up to whole windows."""
        if not self.windows:
            return 0
        return ceil_div(height, self.size) * ceil_div(width, self.size) * self.size**2 - height * width


class Geometry(NamedTuple):
    """What the blocks of a run have in common."""

    groups: int
    width: int  # of a group
    hidden: int
    star_relu: bool  # in place of GELU
    shortcut_scale: bool  # on the FFN's shortcut
    attention: Attention | None  # None if the blocks are FFN halves alone

    def to_ints(self) -> list[int]:
        """Returns the geometry as the list of integers that an operator takes."""
        return [*map(int, self[:-1]), *(self.attention or ())]  # type: ignore[arg-type]

    @staticmethod
    def from_ints(values: Sequence[int]) -> Geometry:
        """Rebuilds a geometry from the result of `to_ints`."""
        groups, width, hidden, star_relu, shortcut_scale, *attention = values
        mixer = Attention(*attention) if attention else None
        return Geometry(groups, width, hidden, bool(star_relu), bool(shortcut_scale), mixer)


Part = TypeVar('Part')


class Linears(Generic[Part]):
    """The parameters whose gradients `weight_grads` computes, in the order in which a block packs them."""

    def __init__(self, *parts: Part) -> None:
        self.qkv_weight, self.qkv_bias, self.proj_weight, self.fc1_weight, self.fc1_bias, *rest = parts
        self.star_scale, self.star_bias, self.fc2_weight = rest


class Vectors(Generic[Part]):
    """The parameters whose gradients are summed tile by tile, in the order in which a block packs them."""

    def __init__(self, *parts: Part) -> None:
        self.mixer_norm_weight, self.mixer_norm_bias, self.proj_bias, *rest = parts
        self.ffn_norm_weight, self.ffn_norm_bias, self.fc2_bias, self.shortcut_scale = rest


def linear_sizes(geometry: Geometry) -> list[int]:
    """Returns the size of each of `Linears`, or 0 if the blocks lack it."""
    channels, units = geometry.groups * geometry.width, geometry.groups * geometry.hidden
    mixed, star = channels if geometry.attention else 0, units if geometry.star_relu else 0
    matrix = units * geometry.width
    return [3 * mixed * geometry.width, 3 * mixed, mixed * geometry.width, matrix, units, star, star, matrix]


def vector_sizes(geometry: Geometry) -> list[int]:
    """Returns the size of each of `Vectors`, or 0 if the blocks lack it."""
    channels = geometry.groups * geometry.width
    mixed = channels if geometry.attention else 0
    return [mixed, mixed, mixed, channels, channels, channels, channels if geometry.shortcut_scale else 0]
