"""The study's backbones. GVT, NAT and Swin have the same depths, and widths that give equal parameters."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from torch import nn

from mmgvt.layers.gate import GATE_OFFSET, Gate


def _arch(width: int, heads: int, **more: Any) -> dict[str, Any]:
    return dict(embed_dims=width, depths=(1, 2, 4, 1), num_heads=[heads << stage for stage in range(4)], **more)


_UNGROUPED = dict(groups=1, rescale=False, drop_path_rate=0.0, init='small')
GVT = dict(arch=_arch(48, 1), drop_path_rate=0.0, init='small')
NAT = dict(arch=_arch(32, 2), **_UNGROUPED)
SWIN = dict(arch=_arch(34, 2, stem='patch'), block='swin', **_UNGROUPED)
ABLATIONS = {
    'attention-ungrouped': dict(GVT, group_attention=False),
    'ffn-ungrouped': dict(GVT, group_ffn=False),
    'no-gate': dict(GVT, rescale=False),
    'no-global-group': dict(GVT, global_groups=0),
    'ordinary-gate': GVT,
}
BACKBONES = {
    'gvt': GVT,
    'nat': NAT,
    'swin': SWIN,
    'gvt-unit-gain': dict(GVT, init='unit-gain'),
    'nat-unit-gain': dict(NAT, init='unit-gain'),
    'swin-unit-gain': dict(SWIN, init='unit-gain'),
    **ABLATIONS,
}
HOOK_OF = {'ordinary-gate': 'OrdinaryGateHook'}


@HOOKS.register_module()
class OrdinaryGateHook(Hook):
    """Starts each gate as any other linear layer starts, which leaves it half shut."""

    def before_train(self, runner: Any) -> None:
        for module in runner.model.modules():
            if isinstance(module, Gate):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.constant_(module.bias, -GATE_OFFSET)
