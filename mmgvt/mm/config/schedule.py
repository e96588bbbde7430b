"""Stretching a config's whole schedule to another length."""

from __future__ import annotations

import copy

from mmengine.config import Config

from ...errors import InputError
from ..config_nodes import type_name

_SPANS = ('begin', 'end', 'T_max', 'step_size', 'total_steps')
_LISTS = ('milestones', 'periods')
_LONGEST_WARM_UP, _SHORTEST_WARM_UP = 10, 20  # divisors of the run's length
_FEWEST_LOG_LINES, _LONGEST_LOG_INTERVAL, _VALIDATIONS = 10, 50, 4
_VAL_EPOCHS, _VAL_ITERS, _LOG_ITERS = 1, 1000, 10  # mmengine's default intervals
_START_FACTOR = 1 / 3  # LinearLR's default
_LOOPS = {True: 'EpochBasedTrainLoop', False: 'IterBasedTrainLoop'}


def with_linear_schedule(cfg: Config, iters: int) -> Config:
    """Returns a copy of `cfg` that warms up and decays linearly in `iters` iterations, and validates four times."""
    cfg, warm_up, interval = copy.deepcopy(cfg), round(iters / _SHORTEST_WARM_UP), max(1, iters // _VALIDATIONS)
    rising = [dict(type='LinearLR', by_epoch=False, start_factor=0.01, end=warm_up)] if warm_up > 1 else []
    falling = dict(type='PolyLR', by_epoch=False, power=1.0, begin=warm_up if rising else 0, end=iters)
    cfg.param_scheduler = [*rising, falling] if iters > 1 else None
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=iters, val_interval=interval)
    cfg.log_processor = dict(cfg.get('log_processor') or {}, by_epoch=False)
    log_interval = _LONGEST_LOG_INTERVAL  # validation and tests share it, so it stays long if there is no step to log
    if iters:
        log_interval = min(log_interval, max(1, iters // (2 * _FEWEST_LOG_LINES)))
    cfg.default_hooks.update(
        logger=dict(type='LoggerHook', interval=log_interval, log_metric_by_epoch=False),
        checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=interval, max_keep_ckpts=2),
    )
    return cfg


def stretch(cfg: Config, steps_per_epoch: int, epochs: int | None = None, iters: int | None = None) -> Config:
    """Returns a copy of `cfg` of another length, in which warm-up, decay, validation and saving keep their shares.

    A warm-up is not shortened below a twentieth of the run. In a run of epochs, a warm-up that counts iterations is
    limited to a tenth of the run, even if neither `epochs` nor `iters` is given.
    """
    cfg = copy.deepcopy(cfg)
    old_by_epoch = 'max_epochs' in cfg.train_cfg
    old = cfg.train_cfg.max_epochs if old_by_epoch else cfg.train_cfg.max_iters
    by_epoch = old_by_epoch and iters is None
    new = (epochs or old) if by_epoch else iters or (epochs * steps_per_epoch if epochs else old)
    total = new * steps_per_epoch if by_epoch else new
    if not old:  # a conversion that took no step has no schedule
        return with_linear_schedule(cfg, total)
    share = total / (old * steps_per_epoch if old_by_epoch else old)

    given = cfg.get('param_scheduler') or []
    schedulers = [given] if isinstance(given, dict) else list(given)
    warm_up = next(filter(_is_warm_up, schedulers), {})
    is_in_epochs = warm_up.get('by_epoch', True)
    warm_steps = warm_up.get('end', 0) * (steps_per_epoch if is_in_epochs else 1)
    for scheduler in schedulers:
        if not scheduler.get('by_epoch', True):
            _stretch(scheduler, share)
        elif not old_by_epoch and share != 1:
            raise InputError(f'Cannot rescale a {type_name(scheduler)} that counts epochs in a run of iterations')
        elif by_epoch and (_stays_whole(scheduler, share) or type_name(scheduler).startswith('ReduceOnPlateau')):
            _stretch(scheduler, share)
        elif old_by_epoch:  # count iterations, since rounding to epochs would distort it
            _stretch(scheduler, share * steps_per_epoch)
            scheduler['by_epoch'] = False
            scheduler.pop('convert_to_iter_based', None)
    if warm_steps and not warm_up.get('by_epoch', True):
        end = max(warm_up['end'], min(round(warm_steps), total // _SHORTEST_WARM_UP))
        is_fixed = old_by_epoch and not is_in_epochs
        _end_warm_up(schedulers, warm_up, min(end, total // _LONGEST_WARM_UP) if is_fixed else end)
    _set_loop(cfg, by_epoch, new, new / old)
    _set_hooks(cfg, old_by_epoch, by_epoch, new / old, share, total)
    return cfg


def without_empty_schedulers(cfg: Config, steps_per_epoch: int) -> Config:
    """Returns a copy of `cfg` without the schedulers that get no step in a very short run. mmengine refuses them."""
    cfg, given = copy.deepcopy(cfg), cfg.get('param_scheduler') or []
    length = cfg.train_cfg.get('max_epochs') or cfg.train_cfg.max_iters
    total = length * steps_per_epoch if 'max_epochs' in cfg.train_cfg else length
    schedulers = [given] if isinstance(given, dict) else list(given)
    kept = [each for each in schedulers if _has_steps(each, length, total, steps_per_epoch)]
    if len(kept) < len(schedulers):
        cfg.param_scheduler = kept or None
    return cfg


def _is_warm_up(scheduler: dict) -> bool:
    rises = scheduler.get('start_factor', _START_FACTOR) < scheduler.get('end_factor', 1)
    return type_name(scheduler) == 'LinearLR' and not scheduler.get('begin') and rises


def _stays_whole(scheduler: dict, factor: float) -> bool:
    epochs = [scheduler.get(key) or 0 for key in _SPANS] + [each for key in _LISTS for each in scheduler.get(key, ())]
    return factor == 1 or all(round(each * factor, 6).is_integer() for each in epochs)


def _stretch(scheduler: dict, factor: float) -> None:
    if factor == 1:
        return
    for key in (key for key in _SPANS if scheduler.get(key) is not None):
        scheduler[key] = max(round(scheduler[key] * factor), key not in ('begin', 'end'))
    for key in (key for key in _LISTS if key in scheduler):
        scheduler[key] = [max(1, round(step * factor)) for step in scheduler[key]]
    if type_name(scheduler).startswith('Exponential'):  # which decays at each of its steps
        scheduler['gamma'] **= 1 / factor


def _end_warm_up(schedulers: list[dict], warm_up: dict, end: int) -> None:
    """Moves the end of the warm-up. A scheduler that began there still does, and keeps its end and milestones."""
    moved = end - warm_up['end']
    for each in schedulers:
        if each is not warm_up and not each.get('by_epoch', True) and each.get('begin', -1) == warm_up['end']:
            each['begin'] = end
            each.update({'T_max': max(1, each['T_max'] - moved)} if each.get('T_max') else {})
            each.update({'milestones': [max(1, x - moved) for x in each['milestones']]} if 'milestones' in each else {})
    warm_up['end'] = end


def _has_steps(scheduler: dict, length: int, total: int, steps_per_epoch: int) -> bool:
    unit = steps_per_epoch if scheduler.get('convert_to_iter_based') else 1
    end = scheduler.get('end', length if scheduler.get('by_epoch', True) else total)
    span = int(end * unit) - int(scheduler.get('begin', 0) * unit)
    return span >= (2 if type_name(scheduler) == 'LinearLR' else 1)  # a one-step warm-up would never rise


def _scaled(steps: int, factor: float) -> int:
    return max(1, round(steps * factor)) if steps > 0 else steps


def _set_loop(cfg: Config, by_epoch: bool, length: int, factor: float) -> None:
    loop, was_by_epoch = dict(cfg.train_cfg), 'max_epochs' in cfg.train_cfg
    if by_epoch != was_by_epoch or not {'type', 'by_epoch'} & set(loop):
        loop = {key: value for key, value in loop.items() if key not in ('by_epoch', 'max_epochs')}
        loop['type'] = _LOOPS[by_epoch]
    loop['max_epochs' if by_epoch else 'max_iters'] = length
    loop['val_interval'] = _scaled(loop.get('val_interval', _VAL_EPOCHS if was_by_epoch else _VAL_ITERS), factor)
    if 'val_begin' in loop:
        loop['val_begin'] = _scaled(loop['val_begin'], factor)
    if loop.get('dynamic_intervals'):
        loop['dynamic_intervals'] = [tuple(_scaled(x, factor) for x in pair) for pair in loop['dynamic_intervals']]
    cfg.train_cfg = loop
    if not by_epoch:
        cfg.log_processor = dict(cfg.get('log_processor') or {}, by_epoch=False)


def _set_hooks(cfg: Config, old_by_epoch: bool, by_epoch: bool, factor: float, share: float, total: int) -> None:
    hooks = cfg.setdefault('default_hooks', {})
    if saving := hooks.setdefault('checkpoint', dict(type='CheckpointHook', interval=1)) and hooks['checkpoint']:
        counts_iterations = old_by_epoch and not saving.get('by_epoch', True)
        saving['by_epoch'] = by_epoch and not counts_iterations
        for key in {'interval', 'save_begin'} & saving.keys():
            saving[key] = _scaled(saving[key], share if counts_iterations else factor)
    if hooks.setdefault('logger', dict(type='LoggerHook')):
        interval = min(hooks['logger'].get('interval', _LOG_ITERS), max(1, total // _FEWEST_LOG_LINES))
        hooks['logger'].update(interval=interval, log_metric_by_epoch=by_epoch)
