"""A run of blocks, as its forward and its backward pass both see it."""

from __future__ import annotations

from typing import Optional, Sequence

from torch import Tensor
from triton.runtime import KernelInterface

from . import tuning
from .attention import Maps
from .buffers import MaybeTensor
from .launch import Launcher, PerBlock, bind
from .shapes import Geometry, Linears, Vectors, ceil_div, linear_sizes, padded, vector_sizes

MaybePerBlock = Optional[PerBlock]

_ALIGNED_VALUES = 8  # of half precision, in the 16 bytes that Triton aligns to


class Run:
    """The blocks' parameters as kernel arguments, and the binding of kernels that take tiles of tokens."""

    def __init__(
        self,
        like: Tensor,
        linears: Tensor,
        vectors: Tensor,
        scales: MaybeTensor,
        masks: MaybeTensor,
        steps: Sequence[int],
        geometry: Geometry,
    ) -> None:
        self.images, self.height, self.width, self.channels = like.shape
        self.tokens, self.geometry, self.steps, self.blocks = self.height * self.width, geometry, steps, len(steps)
        self._is_aligned = not (geometry.width % _ALIGNED_VALUES or geometry.hidden % _ALIGNED_VALUES)
        self.linears = Linears(*self.parts(linears.view(self.blocks, -1), linear_sizes(geometry)))
        self.vectors = Vectors(*self.parts(vectors.view(self.blocks, -1), vector_sizes(geometry)))
        self.tilings = tuning.tilings(geometry.width, scales is not None or geometry.star_relu, like.device)
        self.gate_tiling = tuning.Tiling(tuning.rows_at_a_time(geometry.width), 0, tuning.ROWS)
        self.sizes = dict(GROUPS=geometry.groups, WIDTH=geometry.width, PADDED=padded(geometry.width))
        mixer = geometry.attention
        self.maps = mixer and Maps(mixer, self.images, self.height, self.width, like.device)

        (mixer_scale, ffn_scale), (mixer_mask, ffn_mask) = self._halves(scales), self._halves(masks)
        # The parameters of every kernel that computes the hidden layer, and those of both kernels of `projection_ffn`.
        self.ffn = dict(
            FC1_WEIGHT=self.linears.fc1_weight,
            FC1_BIAS=self.linears.fc1_bias,
            STAR_SCALE=self.linears.star_scale,
            STAR_BIAS=self.linears.star_bias,
            FC2_WEIGHT=self.linears.fc2_weight,
            FFN_SCALE=ffn_scale,
        )
        self.second_half = dict(
            self.ffn,
            PROJ_WEIGHT=self.linears.proj_weight,
            MIXER_SCALE=mixer_scale,
            MIXER_MASK=mixer_mask,
            NORM_WEIGHT=self.vectors.ffn_norm_weight,
            NORM_BIAS=self.vectors.ffn_norm_bias,
            FFN_MASK=ffn_mask,
            SHORTCUT_SCALE=self.vectors.shortcut_scale,
        )

    def per_block(self, stacked: MaybeTensor, lag: int = 0) -> MaybePerBlock:
        """The argument that gives block i `stacked[i - lag]`."""
        return None if stacked is None else PerBlock(stacked, self._is_aligned, lag)

    def parts(self, packed: Tensor, sizes: list[int]) -> list[MaybePerBlock]:
        """Cuts the rows of a (blocks, sum(sizes)) tensor into arguments. A part of size 0 is None."""
        views = iter(packed.split_with_sizes([size for size in sizes if size], 1))
        return [PerBlock(next(views), self._is_aligned) if size else None for size in sizes]

    def _halves(self, stacked: MaybeTensor) -> list[MaybePerBlock]:
        """The mixer's and the FFN's rows of a (2 * blocks, size) tensor."""
        return [None, None] if stacked is None else self.parts(stacked.view(self.blocks, -1), [stacked.shape[1]] * 2)

    def tiles(self, tiling: tuning.Tiling) -> int:
        """How many tiles each image has."""
        return ceil_div(self.tokens, tiling.block)

    def bind(self, kernel: KernelInterface, tiling: tuning.Tiling, **arguments: object) -> Launcher:
        """Binds a kernel that has a program for each tile of each group."""
        programs = self.images * self.tiles(tiling) * self.geometry.groups
        arguments.update(self.sizes, BLOCK=tiling.block)
        if tiling.chunk:
            arguments['CHUNK'] = tiling.chunk
        return bind(kernel, programs, tiling.resources, arguments)
