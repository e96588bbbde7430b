"""The warm start: a backbone inherits and is briefly distilled, before another run's first step."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Callable

import torch
from mmengine.dist import get_world_size, is_main_process
from mmengine.optim import build_optim_wrapper
from torch import Tensor, nn

from ..errors import InputError
from ..mm.distributed import from_main_process
from ..utils import files
from ..utils.device import has_bfloat16
from ..weights import read_checkpoint
from ..weights.save import cpu_state_dict
from .crops import CropSource
from .distiller import GVTDistiller
from .recipe import warm_start_rate, warm_start_recipe

BATCH_SIZE = 8  # crops for each rank
SECONDS_BETWEEN_SAVES = 120
_LOG_LINES = 10


def _to_device(pixels: Tensor, device: torch.device) -> Tensor:
    """Copies the pixels to the device. A copy from memory that is not pinned would first wait for the last step."""
    return pixels.pin_memory().to(device, non_blocking=True) if device.type == 'cuda' else pixels.to(device)


def run_warm_start(
    model: GVTDistiller, crops: CropSource, steps: int, progress: Path, log: Callable[[str], None]
) -> None:
    """Inherits and then distils for `steps`, or continues from the file `progress` if there is one.

    Every rank must call it. Only rank 0 reads and writes `progress`, so nodes need no shared disk.
    """
    recipe, device = warm_start_recipe(), next(model.parameters()).device
    optimizer = build_optim_wrapper(model, recipe).optimizer  # the wrapper's clipping would wait for the GPU each step

    def save(step: int) -> None:
        with files.output(progress) as partial:
            torch.save(dict(step=step, model=cpu_state_dict(model), optimizer=optimizer.state_dict()), partial)

    if is_main_process() and not files.is_output(progress):
        model.inherit(crops)
        save(0)
    saved = from_main_process(lambda: read_checkpoint(progress))
    model.load_state_dict(saved.pop('model'))
    optimizer.load_state_dict(saved.pop('optimizer'))
    total_batch = BATCH_SIZE * get_world_size()
    log(f'Distilling from step {saved["step"]} to {steps}, on {total_batch} crops of {model.size} pixels')

    wrapped: nn.Module = model.train()
    if get_world_size() > 1:
        wrapped = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    last_save = time.monotonic()
    # Counts the steps before the first gradient that is not finite. It is seldom read, since that waits for the GPU.
    finite_steps = torch.tensor(saved['step'], device=device)
    for step in range(saved['step'], steps):
        for group in optimizer.param_groups:
            group['lr'] = warm_start_rate(recipe.optimizer.lr, step, steps)
        with torch.autocast(device.type, torch.bfloat16, enabled=model.allow_bfloat16 and has_bfloat16(device)):
            loss = torch.stack(list(wrapped(_to_device(crops(BATCH_SIZE), device), mode='loss').values())).sum()
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), **recipe.clip_grad)
        finite_steps += grad_norm.isfinite() & (finite_steps == step)
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % max(1, steps // _LOG_LINES) == 0 or step + 1 == steps:
            if finite_steps <= step:  # on every rank alike, since they share their gradients
                raise InputError(
                    f'Distillation diverged at step {int(finite_steps) + 1}. Do the training images hold NaN?'
                )
            log(f'Distilling, step {step + 1} of {steps}: loss {loss.item():.3f}')
        if is_main_process() and time.monotonic() - last_save > SECONDS_BETWEEN_SAVES and finite_steps > step:
            save(step + 1)
            last_save = time.monotonic()
