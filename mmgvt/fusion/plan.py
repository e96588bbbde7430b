"""Asks the fusions in turn, and runs the first that does not refuse, or else the modules themselves."""

from __future__ import annotations

from typing import Dict, NamedTuple, Sequence

from torch import Tensor, nn

from ..ops import backends, choices
from ..ops.mode import Mode
from .banded_ffn import BandedFFN
from .base import MODULES, REFERENCE, Fusion, PreparedBlocks, autocast_if_it_pays
from .cpu_blocks import CpuBlocks
from .cpu_ffn import CpuFFN
from .cpu_halves import CpuHalves
from .describe import Snapshot, describe_block
from .parts import Block, Opaque, runs_unknown_code
from .triton_blocks import TritonBlocks
from .triton_halves import TritonHalves

# The fastest come first.
FUSIONS: tuple[Fusion, ...] = (CpuBlocks(), CpuHalves(), CpuFFN(), TritonBlocks(), TritonHalves(), BandedFFN())


class _Answer(NamedTuple):
    """The fusion that takes a block, or None; and why each one before it refused."""

    fusion: Fusion | None
    block: Block | None
    refusals: dict[str, str]


class _Plan(NamedTuple):
    """How to compute some consecutive blocks that take one path."""

    path: str
    refusals: list[dict[str, str]]  # for each block
    compute: PreparedBlocks | None  # None for one block that its own module computes


class _KeptPlan(NamedTuple):
    plan: _Plan
    circumstances: tuple[object, ...]
    snapshot: Snapshot


class PlanCache(Dict[int, _KeptPlan]):
    """A stage's latest plans, by the index of their first block. It holds no copy of a weight.

    Describing the blocks in every call would take longer than a GPU needs to compute them. A plan is used again only if
    its snapshot shows that nothing has been edited. A copy of the stage starts with an empty cache.
    """

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PlanCache, ()


def _ask(module: nn.Module, x: Tensor, mode: Mode, mode_refusals: Sequence[str | None]) -> _Answer:
    refusals: dict[str, str] = {}
    block = None
    for fusion, refusal in zip(FUSIONS, mode_refusals):
        if refusal is None:
            block = describe_block(module, x) if block is None else block
            refusal = block.reason if isinstance(block, Opaque) else fusion.block_refusal(block, mode)
        if refusal is None and isinstance(block, Block):
            return _Answer(fusion, block, refusals)
        refusals[fusion.name] = str(refusal)
    return _Answer(None, None, refusals)


def _new_plan(modules: Sequence[nn.Module], x: Tensor, mode: Mode, mode_refusals: Sequence[str | None]) -> _Plan:
    """Plans the first of `modules`, and as many of the next as take the same fusion."""
    first = _ask(modules[0], x, mode, mode_refusals)
    if first.fusion is None or first.block is None:
        return _Plan(MODULES, [first.refusals], None)
    blocks, refusals = [first.block], [first.refusals]
    for module in modules[1:]:
        if runs_unknown_code(blocks[-1]):
            break
        answer = _ask(module, x, mode, mode_refusals)
        if answer.fusion is not first.fusion or answer.block is None:
            break
        blocks.append(answer.block)
        refusals.append(answer.refusals)
    return _Plan(first.fusion.name, refusals, first.fusion.prepare(blocks, mode))


def _plan(modules: Sequence[nn.Module], x: Tensor, backend: str, index: int, cache: PlanCache | None) -> _Plan:
    mode = backends.checked_mode(backend, x)
    mode_refusals = [REFERENCE if backend == 'torch' else fusion.mode_refusal(mode) for fusion in FUSIONS]
    if cache is None:
        return _new_plan(modules, x, mode, mode_refusals)
    kept, circumstances = cache.get(index), (mode, *mode_refusals)
    # The block after a plan's last counts too, since an edit may let it join them.
    if (
        kept
        and kept.circumstances == circumstances
        and kept.snapshot.matches(modules[: len(kept.plan.refusals) + 1], x)
    ):
        return kept.plan
    plan = _new_plan(modules, x, mode, mode_refusals)
    for outdated in range(index, index + len(plan.refusals)):
        cache.pop(outdated, None)
    if plan.compute is not None:
        snapshot = Snapshot(modules[: len(plan.refusals) + 1], x)
        if snapshot.may_be_kept():
            cache[index] = _KeptPlan(plan, circumstances, snapshot)
    return plan


def run_blocks(
    modules: Sequence[nn.Module], x: Tensor, backend: str, first_index: int = 0, cache: PlanCache | None = None
) -> Tensor:
    """Computes consecutive blocks of a stage. `first_index` is the index of the first of them in that stage.

    Code that we do not know may change anything, so after it has run the mode and the blocks are looked at afresh.
    """
    with autocast_if_it_pays(backend, x):
        start = 0
        while start < len(modules):
            plan = _plan(modules[start:], x, backend, first_index + start, cache)
            for index, refusals in enumerate(plan.refusals, first_index + start):
                choices.note(f'block {index}', plan.path, refusals)
            x = modules[start](x) if plan.compute is None else plan.compute(x)
            start += len(plan.refusals)
    return x
