"""The interface of a fusion, and helpers that several fusions share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Callable, ContextManager, Sequence

import torch
from torch import Tensor

from ..blocks import DropPathMasks
from ..ops import backends, choices
from ..ops.mode import Mode
from .parts import Block

MODULES = 'modules'  # the path of what no fusion takes
EAGER_ONLY = "backend='torch' runs only the eager modules"

PreparedBlocks = Callable[[Tensor], Tensor]  # draws the blocks' drop-path masks, and computes the blocks


def disable_slow_autocast(backend: str, x: Tensor) -> ContextManager[object]:
    """Switches autocast off where the modules between the CPU kernels would only emulate half precision."""
    reason = backends.slow_autocast_reason(Mode.of(backend, x))
    if reason is None:
        return nullcontext()
    choices.note('precision', 'float32', {'autocast': reason})
    return torch.autocast('cpu', enabled=False)


def eager_cpu_unsupported_reason(mode: Mode) -> str | None:
    """Returns why a CPU path that branches on the input's size cannot serve a call, or None."""
    if mode.device != 'cpu':
        return f'the input is on {mode.device}'
    return mode.formula_reason() or ('the model is being compiled' if mode.compiling else None)


def equal_runs(forms: Sequence[object]) -> list[tuple[int, int]]:
    """Returns the start and the end of each run of equal neighbours in `forms`."""
    starts = [index for index in range(len(forms)) if index == 0 or forms[index] != forms[index - 1]]
    return list(zip(starts, [*starts[1:], len(forms)]))


class Fusion(ABC):
    """A faster way to compute the blocks that it accepts."""

    name: str

    @abstractmethod
    def mode_unsupported_reason(self, mode: Mode) -> str | None:
        """Returns why the fusion cannot serve a call in this mode, whatever the block, or None."""

    @abstractmethod
    def block_unsupported_reason(self, block: Block, mode: Mode) -> str | None:
        """Returns why the fusion cannot serve this block in a mode that it supports, or None."""

    @abstractmethod
    def run(self, blocks: Sequence[Block], masks: Sequence[DropPathMasks], x: Tensor, mode: Mode) -> Tensor:
        """Computes consecutive blocks that the fusion supports, given each block's drop-path masks."""

    def prepare(self, blocks: Sequence[Block], mode: Mode) -> PreparedBlocks:
        """Returns a function that runs these blocks. An override can do here what depends on no tensor's values."""
        return lambda x: self.run(blocks, [block.draw_masks(x) for block in blocks], x, mode)
