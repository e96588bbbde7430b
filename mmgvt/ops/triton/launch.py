"""The one place where kernels start, and the number types that they compute in."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
import triton.language as tl

OPTIONS = dict(num_warps=4, num_stages=1)
_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def operand_type(x: torch.Tensor) -> Any:
    """The type of a matrix product's operands; sums are always float32. The interpreter cannot multiply bfloat16."""
    return tl.float32 if x.is_cpu and x.dtype == torch.bfloat16 else _TYPES[x.dtype]


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """The grid has one axis, since only the first may exceed 65,535."""
    with torch.cuda.device(arguments[0].device) if arguments[0].is_cuda else nullcontext():
        kernel[(programs,)](*arguments, **constants, **OPTIONS)
