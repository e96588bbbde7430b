"""What every fusion of blocks provides."""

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
REFERENCE = "backend='torch' is the plain reference"

PreparedBlocks = Callable[[Tensor], Tensor]  # which draws the blocks' drop-path masks, and computes them


def autocast_if_it_pays(backend: str, x: Tensor) -> ContextManager[object]:
    """Switches autocast off where the modules between the CPU kernels would only emulate half precision."""
    refusal = backends.autocast_refusal(Mode.of(backend, x))
    if refusal is None:
        return nullcontext()
    choices.note('precision', 'float32', {'autocast': refusal})
    return torch.autocast('cpu', enabled=False)


def eager_cpu_refusal(mode: Mode) -> str | None:
    """Why a shortcut that depends on the input's size cannot serve a call."""
    if mode.device != 'cpu':
        return f'the input is on {mode.device}'
    return mode.formula_reason() or ('the model is being compiled' if mode.compiling else None)


def eager_cpu_inference_refusal(mode: Mode) -> str | None:
    """The same, for one that has no backward pass."""
    return eager_cpu_refusal(mode) or mode.inference_refusal()


def alike_runs(forms: Sequence[object]) -> list[tuple[int, int]]:
    """The start and the end of each run of equal neighbours."""
    starts = [index for index in range(len(forms)) if index == 0 or forms[index] != forms[index - 1]]
    return list(zip(starts, [*starts[1:], len(forms)]))


class Fusion(ABC):
    """A faster way to compute the blocks that it accepts."""

    name: str

    @abstractmethod
    def mode_refusal(self, mode: Mode) -> str | None:
        """Why it cannot serve this call, whatever the block."""

    @abstractmethod
    def block_refusal(self, block: Block, mode: Mode) -> str | None:
        """Why it cannot serve this block, in a mode that it has accepted."""

    @abstractmethod
    def run(self, blocks: Sequence[Block], masks: Sequence[DropPathMasks], x: Tensor, mode: Mode) -> Tensor:
        """Computes consecutive blocks that it has accepted, each with its own drop-path masks."""

    def prepare(self, blocks: Sequence[Block], mode: Mode) -> PreparedBlocks:
        """`run` for these blocks. A fusion may do here, once, the work that depends on no tensor's values."""
        return lambda x: self.run(blocks, [block.draw_masks(x) for block in blocks], x, mode)
