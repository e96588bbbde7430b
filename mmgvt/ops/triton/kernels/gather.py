"""From position bias tables to the dense tiles that attention reads, and from the tiles' gradients back."""

import triton
import triton.language as tl


@triton.jit
def gather_sums(
    X, INDICES, OUT, scale, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, TERMS: tl.constexpr, BLOCK: tl.constexpr
):
    """OUT[row, j] = scale * the sum over k of X[row, INDICES[k, j]], where a negative index adds nothing."""
    PARTS: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    row, outputs = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for term in range(TERMS):
        indices = tl.load(INDICES + term * OUTPUTS + outputs, outputs < OUTPUTS, other=-1)
        total += tl.load(X + row * INPUTS + indices, indices >= 0, other=0.0)
    tl.store(OUT + row * OUTPUTS + outputs, total * scale, outputs < OUTPUTS)
