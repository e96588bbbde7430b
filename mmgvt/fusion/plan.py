"""Asks the fusions in turn, and runs the first that does not refuse, or else the modules themselves."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from torch import Tensor, nn

from ..ops import backends, choices
from ..ops.mode import Mode
from .banded_ffn import BandedFFN
from .base import MODULES, REFERENCE, Fusion, autocast_if_it_pays
from .cpu_blocks import CpuBlocks
from .cpu_ffn import CpuFFN
from .cpu_halves import CpuHalves
from .describe import describe_block
from .parts import Block, Opaque, runs_unknown_code
from .triton_blocks import TritonBlocks
from .triton_halves import TritonHalves

# The fastest come first.
FUSIONS: tuple[Fusion, ...] = (CpuBlocks(), CpuHalves(), CpuFFN(), TritonBlocks(), TritonHalves(), BandedFFN())


class _Verdict(NamedTuple):
    """The fusion that takes a block, or None; and why each one before it refused."""

    fusion: Fusion | None
    block: Block | None
    refusals: dict[str, str]


def _ask(module: nn.Module, x: Tensor, mode: Mode, mode_refusals: Sequence[str | None]) -> _Verdict:
    refusals: dict[str, str] = {}
    block = None
    for fusion, refusal in zip(FUSIONS, mode_refusals):
        if refusal is None:
            block = describe_block(module, x) if block is None else block
            refusal = block.reason if isinstance(block, Opaque) else fusion.block_refusal(block, mode)
        if refusal is None and isinstance(block, Block):
            return _Verdict(fusion, block, refusals)
        refusals[fusion.name] = str(refusal)
    return _Verdict(None, None, refusals)


def run_blocks(modules: Sequence[nn.Module], x: Tensor, backend: str, first_index: int = 0) -> Tensor:
    """Computes consecutive blocks of a stage. `first_index` is the place of the first, for `mmgvt.explain`.

    Code that we do not know may change anything, so after it has run the mode and the blocks are looked at afresh.
    """
    with autocast_if_it_pays(backend, x):
        return _run_blocks(modules, x, backend, first_index)


def _run_blocks(modules: Sequence[nn.Module], x: Tensor, backend: str, first_index: int) -> Tensor:
    start = 0
    while start < len(modules):
        mode = backends.checked_mode(backend, x)
        mode_refusals = [REFERENCE if backend == 'torch' else fusion.mode_refusal(mode) for fusion in FUSIONS]
        verdict = _ask(modules[start], x, mode, mode_refusals)
        fusion, blocks = verdict.fusion, [] if verdict.block is None else [verdict.block]
        choices.note(f'block {first_index + start}', MODULES if fusion is None else fusion.name, verdict.refusals)
        if fusion is None:
            x, start = modules[start](x), start + 1
            continue
        for index in range(start + 1, len(modules)):
            if runs_unknown_code(blocks[-1]):
                break
            verdict = _ask(modules[index], x, mode, mode_refusals)
            if verdict.fusion is not fusion or verdict.block is None:
                break
            choices.note(f'block {first_index + index}', fusion.name, verdict.refusals)
            blocks.append(verdict.block)
        x, start = fusion.run(blocks, [block.draw_masks(x) for block in blocks], x, mode), start + len(blocks)
    return x
