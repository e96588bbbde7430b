"""Pieces that several kernels share.

Activations are (tokens, groups, width), with the tokens of all images in a row. A program of a half-block kernel takes
a tile of one image's tokens in one group. Sums are float32, and products take the type of the weights.
"""

import os

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
_INTERPRETED = tl.constexpr(os.environ.get('TRITON_INTERPRET') == '1')

# Half precision takes the normal distribution as sigmoid(a x + b x^3 + c x^5), which gives GELU to within 3e-5.
_GELU_A, _GELU_B, _GELU_C = tl.constexpr(1.5950158), tl.constexpr(7.40113e-2), tl.constexpr(-7.03034e-4)
_GELU_LARGEST_SQUARE = tl.constexpr(49.0)  # the sigmoid is saturated there, and the polynomial would turn back
_ROOT_OF_HALF, _NORMAL_PEAK = tl.constexpr(0.7071067811865476), tl.constexpr(0.3989422804014327)
_LARGEST_FLOAT16 = tl.constexpr(65504.0)
_HIDE = tl.constexpr(
    '{ .reg .b32 both; .reg .pred meet; and.b32 both, $2, $3; setp.ne.b32 meet, both, 0; '
    'selp.b32 $0, 0xff800000, $1, meet; }'
)


@triton.jit
def dot(a, b, start=None):
    """Returns start + a @ b, with `a` rounded to the type of `b`."""
    a = a.to(b.dtype)
    if _INTERPRETED:  # which cannot multiply bfloat16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, start, input_precision='ieee')


@triton.jit
def reciprocal(x):
    """Returns 1 / x for a positive x, in two instructions where a division takes several."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def log2(x):
    """Computes log2 in one instruction, where the library's takes thirty."""
    if _INTERPRETED:
        result = tl.log2(x)
    else:
        result = tl.inline_asm_elementwise('lg2.approx.ftz.f32 $0, $1;', '=r,r', [x], tl.float32, True, 1)
    return result


@triton.jit
def hide_where_bits_meet(scores, first, second):
    """Sets scores to minus infinity where `first & second` is not 0. The compiler's code for it is twice as long."""
    if _INTERPRETED or first.dtype != tl.int32:
        result = tl.where((first & second) != 0, float('-inf'), scores)
    else:
        result = tl.inline_asm_elementwise(_HIDE, '=r,r,r,r', [scores, first, second], tl.float32, True, 1)
    return result


@triton.jit
def token_tile(tokens, GROUPS: tl.constexpr, BLOCK: tl.constexpr):
    """Returns this program's group, tile and image; its first token; and which of its rows are tokens of that image."""
    group, tile, tiles = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS, tl.cdiv(tokens, BLOCK)
    image, start = tile // tiles, tile % tiles * BLOCK
    return group, tile, image, image.to(tl.int64) * tokens + start, tl.arange(0, BLOCK) < tokens - start


@triton.jit
def load_tile(pointer, rows, row_ok, stride, columns, COLUMNS: tl.constexpr):
    """Loads pointer[rows, columns] of a matrix with COLUMNS columns, and zeros outside it."""
    inside = row_ok[:, None] & (columns < COLUMNS)[None, :]
    return tl.load(pointer + (rows[:, None] * stride + columns[None, :]), inside, other=0.0)


@triton.jit
def store_tile(pointer, rows, row_ok, stride, columns, COLUMNS: tl.constexpr, values):
    inside = row_ok[:, None] & (columns < COLUMNS)[None, :]
    tl.store(pointer + (rows[:, None] * stride + columns[None, :]), values.to(pointer.dtype.element_ty), inside)


@triton.jit
def load_weights(pointer, group, rows, ROWS: tl.constexpr, columns, COLUMNS: tl.constexpr):
    """Loads a tile of one group's matrix, in a stack of (ROWS, COLUMNS) ones."""
    return load_tile(pointer + group * (ROWS * COLUMNS), rows, rows < ROWS, COLUMNS, columns, COLUMNS)


@triton.jit
def load_vector(pointer, index, columns, SIZE: tl.constexpr):
    """Loads some columns of one vector in a stack of them, as a float32 row."""
    return tl.load(pointer + index * SIZE + columns, columns < SIZE, other=0.0).to(tl.float32)[None, :]


@triton.jit
def store_column_sums(pointer, group, channels, WIDTH: tl.constexpr, values):
    """Stores one tile's part of a sum over tokens."""
    tl.store(pointer + group * WIDTH + channels, tl.sum(values, 0), channels < WIDTH)


@triton.jit
def standardise(x, channels, WIDTH: tl.constexpr, eps):
    """Returns each row at mean 0 and variance 1, and each row's mean and inverse deviation."""
    mean = tl.sum(x, 1) * (1.0 / WIDTH)
    centred = tl.where((channels < WIDTH)[None, :], x - mean[:, None], 0.0)
    inverse_std = tl.rsqrt(tl.sum(centred * centred, 1) * (1.0 / WIDTH) + eps)
    return centred * inverse_std[:, None], mean, inverse_std


@triton.jit
def standardise_backward(grad, standardised, inverse_std, channels, WIDTH: tl.constexpr):
    """Returns the gradient of `standardise`'s input, given that of its output."""
    mean = tl.sum(grad, 1) * (1.0 / WIDTH)
    projection = tl.sum(grad * standardised, 1) * (1.0 / WIDTH)
    return (grad - mean[:, None] - standardised * projection[:, None]) * inverse_std[:, None]


@triton.jit
def store_statistics(STATISTICS, first, group, rows, row_ok, GROUPS: tl.constexpr, mean, inverse_std):
    """Stores each row's mean and inverse deviation in STATISTICS, which is (tokens, groups, 2)."""
    pointer = STATISTICS + 2 * (first * GROUPS + group) + rows * (2 * GROUPS)
    tl.store(pointer, mean, row_ok)
    tl.store(pointer + 1, inverse_std, row_ok)


@triton.jit
def load_statistics(STATISTICS, first, group, rows, row_ok, GROUPS: tl.constexpr):
    pointer = STATISTICS + 2 * (first * GROUPS + group) + rows * (2 * GROUPS)
    return tl.load(pointer, row_ok, other=0.0), tl.load(pointer + 1, row_ok, other=1.0)


@triton.jit
def gelu(x, TYPE: tl.constexpr):
    """Returns the exact GELU and its derivative, to the precision of TYPE."""
    if tl.float32 == TYPE:
        below = 0.5 + 0.5 * tl.erf(x * _ROOT_OF_HALF)
        density = _NORMAL_PEAK * tl.exp(-0.5 * x * x)
    else:
        square = tl.minimum(x * x, _GELU_LARGEST_SQUARE)
        slope = (square * (-LOG2_E * _GELU_C) - LOG2_E * _GELU_B) * square - LOG2_E * _GELU_A
        below = reciprocal(1.0 + tl.exp2(x * slope))
        density = (below - below * below) * ((square * (5 * _GELU_C) + 3 * _GELU_B) * square + _GELU_A)
    return x * below, below + x * density


@triton.jit
def activate(x, star_scale, star_bias, TYPE: tl.constexpr):
    """Returns the FFN's activation and its derivative: StarReLU if it has a scale, else GELU."""
    if star_scale is None:
        value, derivative = gelu(x, TYPE)
    else:
        positive = tl.where(x < 0.0, 0.0, x)
        value, derivative = star_scale * positive * positive + star_bias, 2 * star_scale * positive
        if tl.float16 == TYPE:
            value = tl.clamp(value, -_LARGEST_FLOAT16, _LARGEST_FLOAT16, tl.PropagateNan.ALL)
    return value, derivative
