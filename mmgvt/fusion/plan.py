"""Runs each block by the first fusion that supports it, or else by its modules."""

from __future__ import annotations

from typing import Dict, NamedTuple, Sequence

from torch import Tensor, nn

from ..ops import backends, choices
from ..ops.mode import Mode
from .banded_ffn import BandedFFN
from .base import EAGER_ONLY, MODULES, Fusion, PreparedBlocks, disable_slow_autocast
from .cpu_blocks import CpuBlocks
from .cpu_ffn import CpuFFN
from .cpu_halves import CpuHalves
from .describe import Snapshot, describe_block
from .parts import Block, Opaque, runs_unknown_code
from .triton_blocks import TritonBlocks
from .triton_halves import TritonHalves

# The fastest come first.
FUSIONS: tuple[Fusion, ...] = (CpuBlocks(), CpuHalves(), CpuFFN(), TritonBlocks(), TritonHalves(), BandedFFN())


class _Plan(NamedTuple):
    """How to compute some consecutive blocks that take one path."""

    path: str
    reasons: list[dict[str, str]]  # for each block
    compute: PreparedBlocks | None  # None for one block that its module computes


class _CachedPlan(NamedTuple):
    plan: _Plan
    conditions: tuple[object, ...]
    snapshot: Snapshot


class PlanCache(Dict[int, _CachedPlan]):
    """A stage's latest plans, by the index of their first block. It holds no copy of a weight.

    Describing the blocks in every call would take longer than a GPU needs to compute them. A plan is used again only if
    its snapshot shows that nothing has been edited. A copy of the stage starts with an empty cache.
    """

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PlanCache, ()


def _select_fusion(
    module: nn.Module, x: Tensor, mode: Mode, mode_reasons: Sequence[str | None]
) -> tuple[Fusion | None, Block | None, dict[str, str]]:
    """Returns the fusion that takes a block and its description, or None twice; and why those before it could not."""
    reasons: dict[str, str] = {}
    block = None
    for fusion, reason in zip(FUSIONS, mode_reasons):
        if reason is None:
            block = describe_block(module, x) if block is None else block
            reason = block.reason if isinstance(block, Opaque) else fusion.block_unsupported_reason(block, mode)
        if reason is None and isinstance(block, Block):
            return fusion, block, reasons
        reasons[fusion.name] = str(reason)
    return None, None, reasons


def _new_plan(modules: Sequence[nn.Module], x: Tensor, mode: Mode, mode_reasons: Sequence[str | None]) -> _Plan:
    """Plans the first of `modules`, and as many of the next as take the same fusion."""
    fusion, block, reasons = _select_fusion(modules[0], x, mode, mode_reasons)
    if fusion is None or block is None:
        return _Plan(MODULES, [reasons], None)
    blocks, all_reasons = [block], [reasons]
    for module in modules[1:]:
        if runs_unknown_code(blocks[-1]):
            break
        next_fusion, block, reasons = _select_fusion(module, x, mode, mode_reasons)
        if next_fusion is not fusion or block is None:
            break
        blocks.append(block)
        all_reasons.append(reasons)
    return _Plan(fusion.name, all_reasons, fusion.prepare(blocks, mode))


def _plan(modules: Sequence[nn.Module], x: Tensor, backend: str, index: int, cache: PlanCache | None) -> _Plan:
    mode = backends.checked_mode(backend, x)
    mode_reasons = [EAGER_ONLY if backend == 'torch' else fusion.mode_unsupported_reason(mode) for fusion in FUSIONS]
    if cache is None:
        return _new_plan(modules, x, mode, mode_reasons)
    cached, conditions = cache.get(index), (mode, *mode_reasons)
    # The block after a plan's last counts too, since an edit may let it join them.
    if (
        cached
        and cached.conditions == conditions
        and cached.snapshot.matches(modules[: len(cached.plan.reasons) + 1], x)
    ):
        return cached.plan
    plan = _new_plan(modules, x, mode, mode_reasons)
    for outdated in range(index, index + len(plan.reasons)):
        cache.pop(outdated, None)
    if plan.compute is not None:
        snapshot = Snapshot(modules[: len(plan.reasons) + 1], x)
        if snapshot.is_cacheable():
            cache[index] = _CachedPlan(plan, conditions, snapshot)
    return plan


def run_blocks(
    modules: Sequence[nn.Module], x: Tensor, backend: str, first_index: int = 0, cache: PlanCache | None = None
) -> Tensor:
    """Computes consecutive blocks of a stage. `first_index` is the index of the first of them in that stage.

    An unknown module may change anything, so the mode and the remaining blocks are examined again after it has run.
    """
    with disable_slow_autocast(backend, x):
        start = 0
        while start < len(modules):
            plan = _plan(modules[start:], x, backend, first_index + start, cache)
            for index, reasons in enumerate(plan.reasons, first_index + start):
                choices.note(f'block {index}', plan.path, reasons)
            x = modules[start](x) if plan.compute is None else plan.compute(x)
            start += len(plan.reasons)
    return x
