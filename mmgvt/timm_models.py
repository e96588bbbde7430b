"""GVT as timm models: `timm.create_model('gvt_tiny')`, after `import mmgvt`."""

from __future__ import annotations

from itertools import islice
from typing import Any, Iterator, Sequence

import torch
from timm.layers import ClassifierHead
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from timm.models._features import FeatureGetterNet, feature_take_indices
from timm.models._features_fx import register_notrace_module
from torch import Tensor, nn

from .network import GVT

_LAST_GROUP = 99999  # timm's mark for parameters that join the last group of layer-wise decay


class _ToNCHW(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2)


@register_notrace_module  # its paths depend on the input, so torch.fx takes it as one node
class _TappedGVT(GVT):
    """A GVT that passes each stage's map through a module in `taps`, where timm's hooks find it as NCHW."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.taps = nn.ModuleList(_ToNCHW() for _ in self.stages)

    def stage_outputs(self, images: Tensor) -> Iterator[Tensor]:
        for tap, x in zip(self.taps, super().stage_outputs(images)):
            tap(x)
            yield x


class _Features(FeatureGetterNet):
    """The model that `features_only=True` returns."""

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.model.set_grad_checkpointing(enable)


class GVTClassifier(nn.Module):
    """A GVT with timm's classifier head. Its keys lie under `backbone.`, so its checkpoints serve as `--pretrained`."""

    def __init__(
        self,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = 'avg',
        drop_rate: float = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **backbone: Any,
    ) -> None:
        super().__init__()
        backbone.pop('img_size', None)  # any size works
        self.backbone = _TappedGVT(in_channels=in_chans, **{'out_indices': (3,), **backbone})
        self.in_chans, self.num_classes = in_chans, num_classes
        self.num_features = self.head_hidden_size = self.backbone.out_channels[-1]
        self.feature_info = [
            dict(
                num_chs=self.backbone.architecture.channels(i),
                reduction=min(4 << i, self.backbone.output_stride),
                module=f'backbone.taps.{i}',
            )
            for i in range(len(self.backbone.stages))
        ]
        self.head = ClassifierHead(self.num_features, num_classes, global_pool, drop_rate)
        self.to(device, dtype)

    def no_weight_decay(self) -> set[str]:
        return {f'backbone.{name}' for name in self.backbone.no_weight_decay()}

    def group_matcher(self, coarse: bool = False) -> dict[str, object]:
        if coarse:
            return dict(stem=r'^backbone\.stem', blocks=r'^backbone\.stages\.(\d+)')
        blocks = [(r'^backbone\.stages\.(\d+)\.downsample', (0,)), (r'^backbone\.stages\.(\d+)\.blocks\.(\d+)', None)]
        return dict(stem=r'^backbone\.stem', blocks=[*blocks, (r'^backbone\.norm', (_LAST_GROUP,))])

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        for stage in self.backbone.stages:
            stage.with_cp = enable  # type: ignore[assignment]

    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Makes a new head; 0 classes leave only the pooling."""
        self.num_classes = num_classes
        self.head.reset(num_classes, global_pool)
        self.head.to(next(self.backbone.parameters())).train(self.training)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | Sequence[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = 'NCHW',
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Returns the stages' maps. As in timm's hierarchical models, `norm` applies to the last stage alone."""
        if output_fmt != 'NCHW':
            raise ValueError(f"output_fmt must be 'NCHW', got {output_fmt!r}")
        taken, last = feature_take_indices(len(self.feature_info), indices)
        outputs = list(islice(self.backbone.stage_outputs(x), last + 1 if stop_early else None))
        maps = [self._output(output, index, norm) for index, output in enumerate(outputs) if index in taken]
        return maps if intermediates_only else (self._output(outputs[-1], len(outputs) - 1, True), maps)

    def _output(self, x: Tensor, stage: int, norm: bool) -> Tensor:
        layer = getattr(self.backbone, f'norm{stage}', None) if norm else None
        return (x.permute(0, 3, 1, 2) if layer is None else layer(x)).contiguous()

    def prune_intermediate_layers(
        self, indices: int | Sequence[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Removes what the maps at `indices` do not need."""
        taken, last = feature_take_indices(len(self.feature_info), indices)
        del self.backbone.stages[last + 1 :]
        if prune_norm or last < 3:
            self.backbone.norm3 = None  # type: ignore[assignment]
            setattr(self.backbone, f'norm{last}', _ToNCHW())
            self.backbone.out_indices = (last,)
        if prune_head:
            self.reset_classifier(0, '')
        return taken

    def forward_features(self, x: Tensor) -> Tensor:
        return self.backbone(x)[-1]

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(x, pre_logits=pre_logits)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


_INPUT = dict(input_size=(3, 224, 224), pool_size=(7, 7), crop_pct=0.875, interpolation='bicubic', num_classes=1000)
_LAYERS = dict(first_conv='backbone.stem.conv1', classifier='head.fc')
default_cfgs = generate_default_cfgs(
    {f'gvt_{size}.untrained': {**_INPUT, **_LAYERS} for size in ('mini', 'tiny', 'small', 'base')}
)


def _create(size: str, pretrained: bool, kwargs: dict[str, object]) -> nn.Module:
    features = dict(out_indices=kwargs.pop('out_indices', (0, 1, 2, 3)), feature_cls=_Features)
    return build_model_with_cfg(
        GVTClassifier, f'gvt_{size}', pretrained, feature_cfg=features, **{'arch': size, **kwargs}
    )


@register_model
def gvt_mini(pretrained: bool = False, **kwargs: object) -> nn.Module:
    """Builds `arch='mini'` with a linear head. Other arguments go to `GVT`."""
    return _create('mini', pretrained, kwargs)


@register_model
def gvt_tiny(pretrained: bool = False, **kwargs: object) -> nn.Module:
    """Builds `arch='tiny'` with a linear head. Other arguments go to `GVT`."""
    return _create('tiny', pretrained, kwargs)


@register_model
def gvt_small(pretrained: bool = False, **kwargs: object) -> nn.Module:
    """Builds `arch='small'` with a linear head. Other arguments go to `GVT`."""
    return _create('small', pretrained, kwargs)


@register_model
def gvt_base(pretrained: bool = False, **kwargs: object) -> nn.Module:
    """Builds `arch='base'` with a linear head. Other arguments go to `GVT`."""
    return _create('base', pretrained, kwargs)
