"""Freezing the networks in a model, so that they plan their kernels' calls once for each size of image."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from typing import Hashable, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from ..fusion import REPLAYABLE_PATHS
from ..fusion.cpu_halves import CpuHalves
from ..fusion.describe import Snapshot
from ..fusion.describe.edits import edit_of, global_hook
from ..layers.stems import OutputNorm
from ..ops import choices
from ..ops.cpu.replay import Recording, weights_stamp
from ..ops.mode import Mode
from ..utils.patching import replace_methods
from .gvt import GVT
from .stage import Stage

_MAX_RECORDINGS = 4
_MAX_VALUES = 1 << 20  # in the images. Beyond it the kernels take nearly all the time, and the buffers much memory.


class _Replay(NamedTuple):
    recording: Recording
    choices: Sequence[choices.Choice]


def _is_ours(module: nn.Module) -> bool:
    """Returns whether the module's code is known to have no effect but its result."""
    return type(module).__module__.startswith(('mmgvt.', 'torch.nn.')) and not edit_of(module, type(module), '')


def _is_recordable(network: GVT) -> bool:
    """Returns whether each part of the network notes the path that it takes, and a replay would skip no effect."""
    inner = (module for part in network.children() for module in part.modules())
    norms = (module for name, module in network.named_children() if name.startswith('norm'))
    has_own_parts = all(type(stage) is Stage for stage in network.stages) and all(type(x) is OutputNorm for x in norms)
    return has_own_parts and all(_is_ours(module) and not module.training for module in inner) and not global_hook()


class _FrozenForward:
    """A network's `forward`, which replays a recording if that holds all that the call did. Threads may share it."""

    def __init__(self, network: GVT) -> None:
        self._network, self._lock = network, threading.Lock()
        self._snapshot: Snapshot | None = None
        self._weights: list[Tensor] = []
        self._stamp: object = None
        self._is_recordable = False
        self._replays: dict[Hashable, _Replay | None] = {}  # the latest used comes last

    def __reduce__(self) -> tuple[type, tuple[GVT]]:
        return _FrozenForward, (self._network,)

    def _plain(self, images: Tensor) -> tuple[Tensor, ...]:
        return type(self._network).forward(self._network, images)

    def __call__(self, images: Tensor) -> tuple[Tensor, ...]:
        mode = Mode.of(self._network.backend, images)
        is_wanted = not CpuHalves().mode_unsupported_reason(mode) and mode.dtype == torch.float32
        if not (is_wanted and images.numel() <= _MAX_VALUES and self._lock.acquire(blocking=False)):
            return self._plain(images)
        try:
            return self._run(images, mode)
        finally:
            self._lock.release()

    def _notice_edits(self) -> None:
        parts = list(self._network.children())
        if self._snapshot is None or not self._snapshot.matches(parts):
            self._snapshot, self._stamp = Snapshot(parts), None
            self._weights = [*self._network.parameters(), *self._network.buffers()]
            self._is_recordable = _is_recordable(self._network) and self._snapshot.is_cacheable()
        if (stamp := weights_stamp(self._weights)) != self._stamp:
            self._stamp, self._replays = stamp, {}

    def _run(self, images: Tensor, mode: Mode) -> tuple[Tensor, ...]:
        self._notice_edits()
        network = self._network
        if not self._is_recordable or network.output_stride != 32:
            return self._plain(images)
        key = images.shape, mode, torch.is_inference_mode_enabled(), tuple(network.out_indices)
        if key not in self._replays:
            with choices.recording() as made:
                recording = Recording(self._plain, images)
            replay = _Replay(recording, made) if all(choice.path in REPLAYABLE_PATHS for choice in made) else None
            maps = recording.results()
        elif replay := self._replays.pop(key):
            for choice in replay.choices:
                choices.note(*choice)
            maps = replay.recording(images)
        else:
            maps = self._plain(images)
        self._replays = dict([*self._replays.items(), (key, replay)][-_MAX_RECORDINGS:])
        return maps


def freeze_networks(model: nn.Module) -> ExitStack:
    """Freezes every unedited GVT on a CPU in the model, until the returned context is closed."""
    undo = ExitStack()
    for module in model.modules():
        if isinstance(module, GVT) and _is_ours(module) and next(module.parameters()).is_cpu:
            undo.enter_context(replace_methods(module, dict(forward=_FrozenForward(module))))
    return undo
