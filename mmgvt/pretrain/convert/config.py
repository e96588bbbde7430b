"""Builds the config of a conversion from the config of the trained model."""

from __future__ import annotations

import copy
from pathlib import Path

from mmengine.config import Config

from ...errors import InputError
from ...mm.config.schedule import with_linear_schedule
from ...mm.config.trained import is_swin_or_nat
from ...mm.config_nodes import dicts_in, type_name
from ...mm.tasks import toolbox_task_of
from ...mm.widths import width_settings
from ..student import Student

# The fit leaves layers of very different scales, so each one's rate follows its own. Muon takes the matrices for which
# it costs little.
_OPTIM_WRAPPER = dict(
    type='OptimWrapper',
    constructor='MuonConstructor',
    optimizer=dict(type='Muon', lr=2e-3, adamw_share=0.25, reference_rms=0.05),
    paramwise_cfg=dict(max_side=128),
    clip_grad=dict(max_norm=5.0),
)
_NANO_HEAD_WIDTH = 64  # as in the lite configs
_OF_THE_OLD_RUN = (
    'work_dir',
    'launcher',
    'auto_scale_lr',
    'custom_hooks',
    'find_unused_parameters',
    'amp_dtype',
    'chosen',
    'from_model',
)

# By the end of a type's name, its settings that are widths, each with its default.
_HEAD_WIDTHS: dict[str, dict] = dict(
    FPN=dict(out_channels=None),
    RPNHead=dict(in_channels=None, feat_channels=256),
    RoIExtractor=dict(out_channels=None),
    BBoxHead=dict(in_channels=256, conv_out_channels=256, fc_out_channels=1024),
    MaskHead=dict(in_channels=256, conv_out_channels=256),
    UPerHead=dict(channels=None),
    FCNHead=dict(channels=None),
)
_FC_RATIO = 4  # of a box head's linear layers to its convolutions


def require_convertible(model: dict) -> None:
    """Raises unless these are the settings of a model that can be converted."""
    backbone, neck, auxiliary = (model.get(name) or {} for name in ('backbone', 'neck', 'auxiliary_head'))
    if (kind := type_name(backbone)) not in ('GVTBackbone', 'SwinTransformer'):
        raise InputError(f'Only a model on a Swin or NAT backbone can be converted, and this one has {kind}')
    parts = type_name(neck), *(type_name(model.get(name)) for name in ('roi_head', 'decode_head', 'head'))
    known = [(fpn, head, '', '') for fpn in ('FPN', 'PAFPN') for head in ('StandardRoIHead', 'CascadeRoIHead')]
    known += [('', '', 'UPerHead', ''), ('GlobalAveragePooling', '', '', 'LinearClsHead')]
    if parts not in known:
        raise InputError('Only an R-CNN with an FPN, a model with a UPerHead, or a linear classifier can be converted')
    if auxiliary and (type_name(auxiliary) != 'FCNHead' or auxiliary.get('input_transform')):
        raise InputError('Only an auxiliary head that is one FCNHead on one map can be converted')
    if not is_swin_or_nat(backbone):
        raise InputError('Only a model on a Swin or NAT backbone can be converted, and this one has a GVT already')


def narrow_heads(model: dict, width: int) -> None:
    """Limits the channels of the neck and the heads in a model's settings, in place."""
    for node in dicts_in({name: part for name, part in model.items() if name != 'backbone'}):
        for widths in (each for ending, each in _HEAD_WIDTHS.items() if type_name(node).endswith(ending)):
            for key, default in widths.items():
                node[key] = min(node.get(key, default), width * _FC_RATIO if key.startswith('fc_') else width)


def conversion_config(
    trained: Config, checkpoint: str | Path, student: Student, iters: int, head_width: int | None = None
) -> Config:
    """Returns a config that makes `student` the backbone of a trained model, and trains it for `iters` iterations."""
    task, old = toolbox_task_of(trained), trained.model.get('backbone') or {}
    require_convertible(trained.model)
    settings = {key: value for key, value in trained.to_dict().items() if key not in _OF_THE_OLD_RUN}
    name = f'{Path(trained.filename or "model").stem}_converted.py'
    cfg = Config(copy.deepcopy(settings), cfg_text=name, filename=name)

    is_last_only = task.scope == 'mmpretrain' and type_name(old) == 'SwinTransformer'  # that class's default
    out_indices = old.get('out_indices', (3,) if is_last_only else (0, 1, 2, 3))
    out_indices = tuple(index % 4 for index in ([out_indices] if isinstance(out_indices, int) else out_indices))
    source = str(checkpoint if '://' in str(checkpoint) else Path(checkpoint).absolute())
    cfg.model.backbone = {
        'type': 'GVTBackbone',
        'drop_path_rate': 0.0,
        **({'in_channels': old['in_channels']} if 'in_channels' in old else {}),
        **student.backbone,
        'out_indices': out_indices,
        'init_cfg': dict(type='Inherit', donor=source, steps=0),
    }
    cfg.model.pop('init_cfg', None)
    widths = [student.architecture().channels(index) for index in out_indices]
    cfg.merge_from_dict({f'model.{key}': needed for key, _, needed in width_settings(cfg.model, widths)})
    if head_width is None and str(student.backbone.get('arch')).lower() == 'nano':
        head_width = _NANO_HEAD_WIDTH
    if head_width:
        narrow_heads(cfg.model, head_width)

    cfg.optim_wrapper = copy.deepcopy(_OPTIM_WRAPPER)
    cfg.default_hooks = dict(teacher=dict(type='TeacherHook', model=settings['model'], checkpoint=source))
    cfg.load_from, cfg.resume = None, False
    return with_linear_schedule(cfg, iters)
