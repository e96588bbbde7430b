"""A short distillation inside another run: a plain loop that works on all ranks, and can be resumed."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Callable

import torch
from mmengine.dist import broadcast_object_list, get_world_size, is_main_process
from torch import Tensor, nn

from ..errors import InputError
from ..mm.distributed import barrier
from ..utils import files
from ..utils.device import has_bfloat16
from ..weights import read_checkpoint
from ..weights.publish import state_on_the_cpu
from .distiller import GVTDistiller
from .inherit import Crops
from .muon import Muon, parameter_groups

BATCH = 8  # crops for each rank
PEAK_RATE = 7e-4
_STEPS_FOR_THE_PEAK = 200  # a shorter run would not recover from it, and takes a lower one
_WARM_UP_SHARE, _DECAY_SHARE = 0.05, 0.6
_LARGEST_GRADIENT = 5.0
_LOG_LINES = 10
SECONDS_BETWEEN_SAVES = 120


def _rate(step: int, steps: int) -> float:
    peak = PEAK_RATE * min(1, steps / _STEPS_FOR_THE_PEAK) ** 0.5
    return peak * min(1, (step + 1) / (_WARM_UP_SHARE * steps), (steps - step) / (_DECAY_SHARE * steps))


def _sent_to(device: torch.device, pixels: Tensor) -> Tensor:
    """Copies the pixels to the device. A copy from memory that is not pinned would first wait for the last step."""
    return pixels.pin_memory().to(device, non_blocking=True) if device.type == 'cuda' else pixels.to(device)


def inherit_and_distil(
    model: GVTDistiller, crops: Crops, steps: int, progress: Path, log: Callable[[str], None]
) -> None:
    """Every rank must call it. Only rank 0 reads and writes the file `progress`, so nodes need no shared disk."""
    optimizer, device = Muon(parameter_groups(model), PEAK_RATE), next(model.parameters()).device

    def save(step: int) -> None:
        with files.output(progress) as partial:
            torch.save(dict(step=step, model=state_on_the_cpu(model), optimizer=optimizer.state_dict()), partial)

    if is_main_process() and not files.is_ours(progress):
        model.inherit(crops)
        save(0)
    barrier()
    shared = [read_checkpoint(progress) if is_main_process() else {}]
    broadcast_object_list(shared)
    saved = shared.pop()
    model.load_state_dict(saved.pop('model'))
    optimizer.load_state_dict(saved.pop('optimizer'))
    log(f'Distilling from step {saved["step"]} to {steps}, on {BATCH * get_world_size()} crops of {model.size} pixels')

    wrapped: nn.Module = model.train()
    if get_world_size() > 1:
        wrapped = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    last_save = time.monotonic()
    # The steps before the first gradient that is not finite. Reading it waits for the GPU, so that is done rarely.
    sound_steps = torch.tensor(saved['step'], device=device)
    for step in range(saved['step'], steps):
        for group in optimizer.param_groups:
            group['lr'] = _rate(step, steps)
        with torch.autocast(device.type, torch.bfloat16, enabled=model.may_use_half and has_bfloat16(device)):
            loss = torch.stack(list(wrapped(_sent_to(device, crops(BATCH)), mode='loss').values())).sum()
        loss.backward()
        gradient = nn.utils.clip_grad_norm_(model.parameters(), _LARGEST_GRADIENT)
        sound_steps += gradient.isfinite() & (sound_steps == step)
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % max(1, steps // _LOG_LINES) == 0 or step + 1 == steps:
            if sound_steps <= step:  # on every rank alike, since they share their gradients
                raise InputError(
                    f'Distillation diverged at step {int(sound_steps) + 1}. Do the training images hold NaN?'
                )
            log(f'Distilling, step {step + 1} of {steps}: loss {loss.item():.3f}')
        if is_main_process() and time.monotonic() - last_save > SECONDS_BETWEEN_SAVES and sound_steps > step:
            save(step + 1)
            last_save = time.monotonic()
