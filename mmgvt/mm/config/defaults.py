"""The last step of resolving: writing out every hook and substitution that a run gets."""

from __future__ import annotations

import copy
from difflib import get_close_matches

from mmengine.config import Config

from ...errors import InputError
from ...weights.manifest import FORMAT
from .. import coco_metric
from ..config_nodes import TOOLBOXES, backbones_in, dicts_in, is_standard, loaders_of, type_name

# Entries of `default_hooks`, in the order in which they run. None turns one off.
HOOKS = dict(
    model_guards='ModelGuardsHook',
    step_seed='StepSeedHook',
    cudnn_benchmark='CudnnBenchmarkHook',
    fast_training='FastTrainingHook',
    nan_guard='NaNGuardHook',
    fast_inference='FastInferenceHook',
    tile_cache='TileCacheHook',
    preflight='PreflightHook',
    self_test='SelfTestHook',
    eta='EtaHook',
    inherit='InheritHook',
    validation_details='ValidationDetailsHook',
    run_record='RunRecordHook',
    best_checkpoint='BestCheckpointHook',
    run_summary='RunSummaryHook',
    report='ReportHook',
    graceful_stop='GracefulStopHook',
)
_MMENGINE_HOOKS = dict(
    runtime_info='RuntimeInfoHook',
    timer='IterTimerHook',
    sampler_seed='DistSamplerSeedHook',
    logger='LoggerHook',
    param_scheduler='ParamSchedulerHook',
)
# Entries of `substitutions`, each with the settings whose type it replaces. False turns one off.
SUBSTITUTIONS = dict(
    checkpoint_hook=('default_hooks.checkpoint.type',),
    train_loop=('train_cfg.type',),
    coco_metric=('val_evaluator.type', 'test_evaluator.type'),
    layer_decay=('optim_wrapper.constructor',),
    weight_decay_exemption=(),  # these three change the optimiser as it is built
    fused_optimizer=(),
    merged_param_groups=(),
)
TRAIN_LOOPS = dict(EpochBasedTrainLoop='ResumingEpochLoop', IterBasedTrainLoop='ResumingIterLoop')
_LAYER_DECAY_CONSTRUCTORS = ('LearningRateDecayOptimizerConstructor', 'LayerDecayOptimizerConstructor')


def with_defaults(cfg: Config) -> Config:
    """Returns a copy of `cfg` that names every hook, loop, metric and optimiser setting of the run."""
    cfg = copy.deepcopy(cfg)
    if unknown := set(cfg.get('substitutions') or ()) - set(SUBSTITUTIONS):
        raise InputError(f'There is no substitution {min(unknown)!r}. They are: {", ".join(SUBSTITUTIONS)}')
    cfg.substitutions = {**dict.fromkeys(SUBSTITUTIONS, True), **(cfg.get('substitutions') or {})}
    cfg.setdefault('runner_type', 'GVTRunner')
    cfg.setdefault('work_dir_format', FORMAT)
    imports = (cfg.get('custom_imports') or {}).get('imports') or []
    imports = [imports] if isinstance(imports, str) else list(imports)
    cfg.custom_imports = {
        **(cfg.get('custom_imports') or {}),
        'imports': imports + ['mmgvt'] * ('mmgvt' not in imports),
    }
    _write_hooks(cfg)
    for loader in (cfg[name] for name in loaders_of(cfg)):
        if loader.get('persistent_workers') and not loader.get('num_workers'):  # which mmengine's runner refuses
            loader['persistent_workers'] = False
    loop = cfg.get('train_cfg') or {}
    if cfg.substitutions.train_loop and 'type' not in loop and 'by_epoch' in loop:
        loop['type'] = 'EpochBasedTrainLoop' if loop.pop('by_epoch') else 'IterBasedTrainLoop'
    for standard, substitute in TRAIN_LOOPS.items():
        _substitute(loop, standard, substitute, cfg.substitutions.train_loop)
    _substitute(cfg.default_hooks.checkpoint, 'CheckpointHook', 'SafeCheckpointHook', cfg.substitutions.checkpoint_hook)
    for metric in dicts_in([cfg.get('val_evaluator'), cfg.get('test_evaluator')]):
        scoped = {'_scope_': cfg.get('default_scope'), **metric}
        if is_standard(scoped, 'CocoMetric', ['mmdet']) or type_name(metric) == coco_metric.NAME:
            _substitute(metric, 'CocoMetric', coco_metric.NAME, cfg.substitutions.coco_metric or 'max_dets' in metric)
    if cfg.substitutions.layer_decay:
        _substitute_layer_decay(cfg)
    if (cfg.get('auto_scale_lr') or {}).get('enable'):
        cfg.auto_scale_lr.setdefault('count_accumulation', True)
    return cfg


def _substitute(node: dict | None, standard: str, substitute: str, is_on: bool) -> None:
    """Replaces a standard type, or puts it back into a saved config whose substitution has been turned off."""
    if node and (is_standard(node, standard) if is_on else type_name(node) == substitute):
        node['type'] = substitute if is_on else standard


def _write_hooks(cfg: Config) -> None:
    defaults: dict[str, dict] = {name: dict(type=kind) for name, kind in {**_MMENGINE_HOOKS, **HOOKS}.items()}
    defaults['checkpoint'] = dict(type='CheckpointHook', interval=1)
    hooks = {**defaults, **(cfg.get('default_hooks') or {})}
    for name, hook in hooks.items():
        if hook is None and name not in defaults and (meant := get_close_matches(name, defaults, 1, 0.8)):
            raise InputError(f'default_hooks has no hook {name!r} to turn off. Did you mean {meant[0]!r}?')
        settings = {key: value for key, value in (hook or {}).items() if (key, value) != ('type', 'DisabledHook')}
        if hook == {} or (settings and 'type' not in settings):  # as after --cfg-options default_hooks.NAME.SETTING=...
            hooks[name] = {**defaults.get(name, {}), **settings}
    cfg.default_hooks = hooks


def _substitute_layer_decay(cfg: Config) -> None:
    """Replaces mmdet's and mmseg's constructors, which refuse any backbone that they do not know."""
    wrapper = cfg.get('optim_wrapper') or {}
    constructor = dict(type=wrapper.get('constructor') or '')
    is_toolbox_constructor = any(is_standard(constructor, name, TOOLBOXES) for name in _LAYER_DECAY_CONSTRUCTORS)
    if is_toolbox_constructor and backbones_in((cfg.get('model') or {}).get('backbone')):
        wrapper['constructor'] = 'GVTLayerDecayConstructor'
        wrapper['paramwise_cfg'].setdefault('flat_decay_mult', 0.0)  # as those do, exempt 1-D parameters
