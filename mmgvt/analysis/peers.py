"""Lists the backbones that the benchmark compares. Each takes images and returns four feature maps."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any, Callable, NamedTuple, Tuple

import torch
from torch import nn

from ..blocks import BLOCKS
from ..network import GVT
from ..ops import backends
from ..ops.mode import Mode
from .cost import classifier_cost, count

Size = Tuple[int, int]
_NAMED_BACKENDS = ('torch', 'cpu', 'triton')


class Entry(NamedTuple):
    """Builds a backbone for an image size, and counts its MACs for one such image."""

    build: Callable[[Size], nn.Module]
    macs: Callable[[Size], int]


def _gvt(backend: str = 'auto', **settings: Any) -> Entry:
    return Entry(lambda size: GVT(backend=backend, **settings), lambda size: classifier_cost(size, **settings).macs)


def _timm(name: str, **settings: object) -> nn.Module:
    import timm

    return timm.create_model(name, features_only=True, drop_path_rate=0.2, **settings)


def _convnext_macs(size: Size) -> int:
    model = _timm('convnext_tiny').to('meta')
    return count(model, lambda: model(torch.empty(1, 3, *size, device='meta'))).macs


def all_entries() -> dict[str, Entry]:
    """Returns GVT-Tiny on each backend and with each other base block, mmgvt's Swin-T, and the installed peers."""
    entries = {'gvt': _gvt(), **{f'gvt-{backend}': _gvt(backend) for backend in _NAMED_BACKENDS}}
    entries['gvt-natten'] = _gvt('natten', position='rope')
    entries.update({f'{block}-gvt': _gvt(block=block) for block in BLOCKS if block != 'nat'})
    entries['swin-tiny'] = _gvt(arch='swin-tiny')
    swin_macs = entries['swin-tiny'].macs
    if find_spec('mmdet'):
        from mmdet.models.backbones import SwinTransformer

        entries['mmdet-swin'] = Entry(lambda size: SwinTransformer(drop_path_rate=0.2), swin_macs)
    if find_spec('timm'):
        entries['timm-swin'] = Entry(lambda size: _timm('swin_tiny_patch4_window7_224', img_size=size), swin_macs)
        entries['timm-convnext'] = Entry(
            lambda size: _timm('convnext_tiny').to(memory_format=torch.channels_last),  # type: ignore[call-overload]
            _convnext_macs,
        )
    return entries


def available_entries(device: torch.device) -> dict[str, Entry]:
    """Returns `all_entries` without the backends that cannot run on `device`."""
    entries, mode = all_entries(), Mode.of('auto', torch.empty(1, device=device))
    unsupported = {name for name in _NAMED_BACKENDS[1:] if backends.unavailable_reason(name, mode)}
    unsupported |= {'natten'} if backends.unsupported_reason('natten', mode) else set()
    return {name: entry for name, entry in entries.items() if name.replace('gvt-', '') not in unsupported}
