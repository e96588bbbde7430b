"""A run of blocks, as its forward and its backward pass both see it."""

from __future__ import annotations

from itertools import accumulate
from typing import Sequence

from triton.runtime import KernelInterface

from . import tuning
from .attention import Maps
from .buffers import Outputs, PackedBlocks
from .launch import Buffers, Kernel, Pointer, Tensors
from .shapes import Geometry, Linears, Vectors, ceil_div, linear_sizes, padded, vector_sizes

_ALIGNED_VALUES = 8  # of half precision, in the 16 bytes that Triton aligns to


def parts_of(name: str, sizes: Sequence[int]) -> list[Pointer | None]:
    """Returns a pointer to each part of a block's row of the tensor `name`, or None for a part of size 0."""
    return [Pointer(name, (end - size, end)) if size else None for size, end in zip(sizes, accumulate(sizes))]


class BlockKernels:
    """The kernel arguments that point to the blocks' parameters, for both passes and for any size of image."""

    def __init__(self, geometry: Geometry) -> None:
        self.sizes = dict(GROUPS=geometry.groups, WIDTH=geometry.width, PADDED=padded(geometry.width))
        linears = self.linears = Linears(*parts_of('linears', linear_sizes(geometry)))
        vectors = self.vectors = Vectors(*parts_of('vectors', vector_sizes(geometry)))
        mixer_scale, ffn_scale = parts_of('scales', [geometry.groups * geometry.width] * 2)
        # The arguments of every kernel that computes the hidden layer, and those of both kernels of `projection_ffn`.
        self.ffn = dict(
            FC1_WEIGHT=linears.fc1_weight,
            FC1_BIAS=linears.fc1_bias,
            STAR_SCALE=linears.star_scale,
            STAR_BIAS=linears.star_bias,
            FC2_WEIGHT=linears.fc2_weight,
            FFN_SCALE=ffn_scale,
            HIDDEN=geometry.hidden,
        )
        self.second_half = dict(
            self.ffn,
            PROJ_WEIGHT=linears.proj_weight,
            MIXER_SCALE=mixer_scale,
            MIXER_MASK=Pointer('mixer_masks'),
            NORM_WEIGHT=vectors.ffn_norm_weight,
            NORM_BIAS=vectors.ffn_norm_bias,
            FFN_MASK=Pointer('ffn_masks'),
            SHORTCUT_SCALE=vectors.shortcut_scale,
            STANDARDISED=Pointer('ffn_values'),
            STATISTICS=Pointer('ffn_statistics'),
        )
        self.first_half = dict(
            NORM_WEIGHT=vectors.mixer_norm_weight,
            NORM_BIAS=vectors.mixer_norm_bias,
            WEIGHT=linears.qkv_weight,
            STANDARDISED=Pointer('mixer_values'),
            STATISTICS=Pointer('mixer_statistics'),
        )

    def tiled(self, function: KernelInterface, tiling: tuning.Tiling, **arguments: object) -> Kernel:
        """Sets up a kernel that takes tiles of a group's tokens."""
        chunk = dict(CHUNK=tiling.chunk) if tiling.chunk else {}
        return Kernel(function, tiling.resources, BLOCK=tiling.block, **chunk, **self.sizes, **arguments)


class Run:
    """The sizes of one call, and the tensors that both of its passes read."""

    def __init__(self, outputs: Outputs, packed: PackedBlocks, steps: Sequence[int], geometry: Geometry) -> None:
        self.packed, scales, masks = packed, packed.scales, packed.masks
        self.outputs, self.geometry, self.steps, self.blocks = outputs, geometry, steps, len(steps)
        self.images, self.height, self.width, self.channels = outputs.out.shape
        self.tokens, device = self.height * self.width, outputs.out.device
        self.tilings = tuning.tilings(geometry.width, scales is not None or geometry.star_relu, device)
        self.gate_tiling = tuning.gate_tiling(geometry.width)
        self.maps = geometry.attention and Maps(geometry.attention, self.images, self.height, self.width, device)
        mixer_masks, ffn_masks = (None, None) if masks is None else masks.view(self.blocks, 2, -1).unbind(1)
        self._stacked = dict(
            outputs.activations._asdict(),
            linears=outputs.linears.view(self.blocks, -1),
            vectors=packed.vectors.view(self.blocks, -1),
            scales=None if scales is None else scales.view(self.blocks, -1),
            mixer_masks=mixer_masks,
            ffn_masks=ffn_masks,
        )

    def buffers(self, shared: Tensors, stacked: Tensors) -> Buffers:
        """Returns the run's tensors together with those of one pass."""
        may_be_aligned = not (self.geometry.width % _ALIGNED_VALUES or self.geometry.hidden % _ALIGNED_VALUES)
        return Buffers(dict(shared, out=self.outputs.out), {**self._stacked, **stacked}, may_be_aligned)

    def tiles(self, tiling: tuning.Tiling) -> int:
        """Returns how many tiles each image has."""
        return ceil_div(self.tokens, tiling.block)

    def programs(self, tiling: tuning.Tiling) -> int:
        """Returns the number of programs to launch: one for each tile of each group."""
        return self.images * self.tiles(tiling) * self.geometry.groups
