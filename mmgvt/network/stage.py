"""A stage: a downsampler, then blocks."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from .. import fusion
from ..layers import HasBackend
from ..ops.torch_state import is_compiling, is_transformed


@contextmanager
def _frozen_statistics(norms: Sequence[_BatchNorm]) -> Iterator[None]:
    """Keeps batch norms from counting a batch a second time while their block is recomputed."""
    momenta = [norm.momentum for norm in norms]
    counters = [norm.num_batches_tracked for norm in norms if norm.num_batches_tracked is not None]
    counts = [counter.clone() for counter in counters]
    for norm in norms:
        norm.momentum = 0.0
    try:
        yield
    finally:
        for norm, momentum in zip(norms, momenta):
            norm.momentum = momentum
        for counter, count in zip(counters, counts):
            counter.copy_(count)


def _checkpointed(block: nn.Module, run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    norms = [module for module in block.modules() if isinstance(module, _BatchNorm)]
    if not norms:
        return checkpoint(run, x, use_reentrant=False)
    return checkpoint(run, x, use_reentrant=False, context_fn=lambda: (nullcontext(), _frozen_statistics(norms)))


class Stage(HasBackend, nn.Module):
    """A downsampler and then blocks, on (B, H, W, C) maps. With `with_cp`, training stores only each block's input."""

    def __init__(self, downsample: nn.Module, blocks: Sequence[nn.Module], with_cp: bool) -> None:
        super().__init__()
        self.downsample, self.blocks, self.with_cp = downsample, nn.ModuleList(blocks), with_cp
        self.plans = fusion.PlanCache()

    def forward(self, x: Tensor) -> Tensor:
        x = fusion.run_downsampler(self.downsample, x, self.backend)
        run = partial(fusion.run_blocks, backend=self.backend, cache=None if is_compiling() else self.plans)
        # torch.func cannot differentiate through a checkpoint.
        if not (self.with_cp and self.training and torch.is_grad_enabled()) or is_transformed():
            return run(list(self.blocks), x)
        for index, block in enumerate(self.blocks):
            x = _checkpointed(block, partial(run, [block], first_index=index), x)
        return x
