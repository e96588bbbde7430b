"""The grouped norm, FFN, shortcut and the gate's mean in one Triton kernel, for inference."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import launch


@triton.jit(do_not_specialize=['tokens'])
def _kernel(
    X, OUT, SUMS, NORM_WEIGHT, NORM_BIAS, WEIGHT1, BIAS1, WEIGHT2, BIAS2, GAMMA, tokens, eps,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
    CHUNK: tl.constexpr, HAS_GAMMA: tl.constexpr, TYPE: tl.constexpr,
):  # fmt: skip
    """A program takes BLOCK tokens of one image and one group. The hidden layer never reaches memory."""
    group, block, blocks = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS, tl.cdiv(tokens, BLOCK)
    token, channel = block % blocks * BLOCK + tl.arange(0, BLOCK), tl.arange(0, PADDED)
    real, own = channel < WIDTH, group * WIDTH + channel
    inside = (token < tokens)[:, None] & real[None, :]
    offsets = ((block // blocks).to(tl.int64) * tokens + token)[:, None] * (GROUPS * WIDTH) + own[None, :]
    x = tl.load(X + offsets, inside, other=0.0).to(tl.float32)
    centred = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    normed = centred / tl.sqrt(tl.sum(centred * centred, 1) / WIDTH + eps)[:, None]
    normed *= tl.load(NORM_WEIGHT + own, real, other=0.0).to(tl.float32)[None, :]
    normed = (normed + tl.load(NORM_BIAS + own, real, other=0.0).to(tl.float32)[None, :]).to(TYPE)

    branch = tl.zeros((BLOCK, PADDED), tl.float32) + tl.load(BIAS2 + own, real, other=0.0).to(tl.float32)[None, :]
    for start in range(0, HIDDEN, CHUNK):
        unit = start + tl.arange(0, CHUNK)
        used, row = unit < HIDDEN, group * HIDDEN + unit
        up = tl.load(WEIGHT1 + row[None, :] * WIDTH + channel[:, None], real[:, None] & used[None, :], other=0.0)
        z = tl.dot(normed, up.to(TYPE), input_precision='ieee')
        z += tl.load(BIAS1 + row, used, other=0.0).to(tl.float32)[None, :]
        z = 0.5 * z * (1 + tl.erf(z * 0.7071067811865476))
        down = tl.load(WEIGHT2 + own[None, :] * HIDDEN + unit[:, None], used[:, None] & real[None, :], other=0.0)
        branch += tl.dot(z.to(TYPE), down.to(TYPE), input_precision='ieee')
    if HAS_GAMMA:
        branch *= tl.load(GAMMA + own, real, other=0.0).to(tl.float32)[None, :]
    out = tl.where(inside, x + branch, 0.0)
    tl.store(OUT + offsets, out.to(OUT.dtype.element_ty), inside)
    tl.store(SUMS + block.to(tl.int64) * (GROUPS * WIDTH) + own, tl.sum(out, 0), real)


def forward(x: Tensor, weights: list[Tensor], gamma: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """x + gamma * ffn(norm(x)) on (B, H, W, C), and its mean over H and W. Products take the matrices' type."""
    batch, tokens, channels = x.shape[0], x.shape[1] * x.shape[2], x.shape[3]
    width, hidden = weights[2].shape[1], weights[4].shape[1]
    block = 64 if width <= 128 else 32
    out = x.new_empty(x.shape)
    sums = x.new_empty(batch, triton.cdiv(tokens, block), channels, dtype=torch.float32)
    parameters = [weight.contiguous() for weight in (*weights, weights[0] if gamma is None else gamma)]
    launch.launch(
        _kernel,
        sums.numel() // width,
        *(x.contiguous(), out, sums, *parameters, tokens, eps),
        GROUPS=channels // width,
        WIDTH=width,
        PADDED=max(16, triton.next_power_of_2(width)),
        HIDDEN=hidden,
        BLOCK=block,
        CHUNK=block // 2,
        HAS_GAMMA=gamma is not None,
        TYPE=launch.operand_type(weights[2]),
    )
    return out, (sums.sum(1) / tokens).to(x.dtype)
