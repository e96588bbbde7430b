"""The bytes and the tensor-core arithmetic of one launch of one of our Triton kernels, from its arguments."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor
from triton.runtime import KernelInterface

from mmgvt.ops.triton.kernels.global_attention import TILE
from mmgvt.ops.triton.launch import Resources
from mmgvt.ops.triton.offsets import BLOCK_M, BLOCK_N, SIDE

_PER_TILE = ('DNORM_WEIGHT', 'DNORM_BIAS', 'DFC2_BIAS', 'DPROJ_BIAS', 'DSHORTCUT_SCALE')
_PER_SHARE = ('DFC1_WEIGHT', 'DFC1_BIAS', 'DSTAR_SCALE', 'DSTAR_BIAS', 'DFC2_WEIGHT')
_PER_SHARE += ('DQKV_WEIGHT', 'DQKV_BIAS', 'DPROJ_WEIGHT')


class Launch(NamedTuple):
    """A kernel with all that it was given."""

    kernel: KernelInterface
    programs: int
    resources: Resources
    arguments: dict


def _whole(length: int, step: int) -> int:
    return math.ceil(length / step) * step


def _touched(launch: Launch, name: str) -> float:
    """Returns the bytes read or written of a tensor argument, as a multiple of its size."""
    kernel, given = launch.kernel.__name__, launch.arguments
    norm_alone = 'WEIGHT' in given and given['WEIGHT'] is None
    if name in _PER_TILE and not norm_alone:
        return launch.programs / given['GROUPS']  # the argument is the first tile's row
    if name in _PER_SHARE:
        return math.ceil(given['tokens'] / given['tokens_per_share'])
    if (kernel, name) == ('pool_forward', 'QKV'):
        return 2 / 3 * given['GLOBAL_GROUPS'] / given['GROUPS']
    if name == 'DQKV' and kernel.startswith('attention'):
        return 1 / 3 if kernel == 'attention_query_grads' else 2 / 3
    if (kernel, name) == ('norm_qkv_backward', 'DOUT'):  # it first writes the global groups' keys and values
        return 1 + 2 / 3 * given['GLOBAL_GROUPS'] / given['GROUPS']
    return 1


def bytes_moved(launch: Launch) -> int:
    """Counts a launch's bytes. A tensor that is both read and written is two arguments, and so counts twice."""
    tensors = {name: x for name, x in launch.arguments.items() if isinstance(x, Tensor)}
    return round(sum(x.numel() * x.element_size() * _touched(launch, name) for name, x in tensors.items()))


def _rings_seen(length: int, size: int) -> list[int]:
    """Returns, for each tile of keys along an undilated axis, the distance to the furthest query that sees it."""
    origins = (max(0, min(first, length - SIDE)) for first in range(0, length, SIDE))
    return [
        max(
            at - (0 if at < size else at - size // 2),
            (length - 1 if last >= length - size else last + size // 2) - last,
        )
        for at, last in ((origin, min(origin + SIDE, length) - 1) for origin in origins)
    ]


def _attention_scores(launch: Launch) -> float:
    """Counts the attention scores that a launch computes, masked ones included."""
    given, keys = launch.arguments, launch.kernel.__name__ == 'attention_key_grads'
    height, width, size = given['height'], given['width'], given['SIZE']
    if given['WINDOWS']:
        chunks = math.ceil(height / size) * math.ceil(width / size) * given['VARIANTS'] * given['CHUNKS']
    elif keys:
        sides = [SIDE + 2 * max(y, x) for y in _rings_seen(height, size) for x in _rings_seen(width, size)]
        chunks = sum(math.ceil(side**2 / BLOCK_N) for side in sides)
    else:
        chunks = math.ceil(height / SIDE) * math.ceil(width / SIDE) * given['CHUNKS']
    dense = _whole(height * width, TILE.value) * _whole(given['grid_rows'] * given['grid_columns'], TILE.value)
    per_head = (given['BIAS'] is not None) * given['LOCAL_GROUPS'] * chunks * BLOCK_M * BLOCK_N
    per_head += (given['POOLED'] is not None) * given['GLOBAL_GROUPS'] * dense
    return given['images'] * given['HEADS'] * per_head


def flops(launch: Launch) -> int:
    """Counts a launch's FLOPs on the tensor cores, padding included."""
    kernel, given = launch.kernel.__name__, launch.arguments
    products = dict(attention_forward=2, attention_query_grads=3, attention_key_grads=4)
    if kernel in products:
        return round(2 * products[kernel] * given['PADDED'] * _attention_scores(launch))
    if not given.get('CHUNK'):
        return 0
    projection, qkv = (_whole(times * given['WIDTH'], given['CHUNK']) for times in (1, 3))
    hidden = _whole(given.get('HIDDEN', 0), given['CHUNK'])
    tokens = launch.programs * given['BLOCK']
    if kernel == 'weight_grads':
        tokens = given['GROUPS'] * _whole(given['tokens'], given['BLOCK'])
        rows = 4 * hidden + (0 if given['DQKV'] is None else qkv + projection)
    elif kernel.startswith('projection_ffn'):
        rows = (3 if kernel.endswith('backward') else 2) * hidden + (0 if given['PROJ_WEIGHT'] is None else projection)
    else:
        rows = qkv
    return 2 * tokens * rows * given['PADDED']


def roles(launch: Launch) -> list[Launch]:
    """Splits an attention launch into its local programs and its global ones, to count their code apart."""
    given = launch.arguments
    if given.get('BIAS') is None or given.get('POOLED') is None:
        return [launch]
    first, second = given['first_kind'], launch.programs - given['first_kind']
    local, global_ = (second, first) if launch.kernel.__name__ == 'attention_key_grads' else (first, second)
    return [
        launch._replace(programs=local, arguments={**given, 'POOLED': None}),
        launch._replace(programs=global_, arguments={**given, 'BIAS': None}),
    ]
