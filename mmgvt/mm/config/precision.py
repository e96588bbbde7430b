"""The precision that a run asks for, from its config and its flags. Nothing here touches a GPU or another rank.

A config's `amp` key is 'auto' (or True) for mixed precision on a GPU and float32 elsewhere, or False for float32
throughout. A config without the key gets only what its own `optim_wrapper` and loops say.
"""

from __future__ import annotations

import copy

import torch
from mmengine.config import Config
from mmengine.device import get_device

from ...errors import InputError
from ..config_nodes import backbones_in, dicts_in, type_name
from ..run_folder import RunFolder
from .overrides import Overrides

PLAIN_WRAPPER, GPU_WRAPPER, CPU_WRAPPER = 'OptimWrapper', 'AmpOptimWrapper', 'CPUAmpOptimWrapper'
GPU_WRAPPER_KEYS = ('dtype', 'loss_scale')
_LOOPS = {'val_cfg': 'ValLoop', 'test_cfg': 'TestLoop'}


def set_precision(
    cfg: Config,
    amp: bool | None = None,
    amp_dtype: str | None = None,
    *,
    earlier: Config | None = None,
    testing: bool = False,
) -> Config:
    """Returns a copy of `cfg` in which the optimiser's wrapper and the loops state their precision.

    The order of precedence is: the flags, the config's wrapper and loops, `earlier`, and the config's `amp` key.

    Args:
        cfg: The config, which is left as it is.
        amp: True for --amp, False for --no-amp, and None for neither.
        amp_dtype: 'float16' or 'bfloat16'. It implies `amp`.
        earlier: The config of the run that is being resumed.
        testing: Whether the flags are those of `test`, and not those of `train`.
    """
    if cfg.get('amp') not in ('auto', True, False, None):
        raise InputError(f"The config's amp must be 'auto' or False, got {cfg.amp!r}")
    if amp is False and amp_dtype:
        raise InputError('--no-amp computes in float32, so it takes no --amp-dtype')
    if amp_dtype == 'float16' and get_device() == 'cpu':
        raise InputError('float16 needs a GPU; a CPU takes --amp-dtype bfloat16')
    cfg = copy.deepcopy(cfg)
    if earlier is not None:
        _continue_from(cfg, earlier)
    if amp or amp_dtype:
        (_turn_on_for_testing if testing else _turn_on_for_training)(cfg, amp_dtype)
        cfg.update(dict(amp=True) if is_float32_throughout(cfg) else {})
    elif amp is False or is_float32_throughout(cfg):
        _turn_off(cfg, testing)
    elif get_device() != 'cpu':
        _apply_gpu_defaults(cfg, is_resumed=earlier is not None)
    elif cfg.get('amp') and wrapper_type(cfg) == GPU_WRAPPER:  # saved by a GPU run, and now on a CPU
        for loop in _plain_loops(cfg):
            if loop.get('fp16'):
                del loop['fp16']
    return cfg


def amp_flag(amp: bool | None, amp_dtype: str | None, cfg_options: Overrides) -> bool | None:
    """Returns `amp` as it was given, or False if --cfg-options asks for float32.

    After merging, `optim_wrapper.type=OptimWrapper` would look like a base config's, which `amp='auto'` replaces.
    """
    options = cfg_options or {}
    asks_for_float32 = options.get('amp') is False or options.get('optim_wrapper.type') == PLAIN_WRAPPER
    return False if amp is None and not amp_dtype and asks_for_float32 else amp


def is_float32_throughout(cfg: Config) -> bool:
    """Whether the config forbids half precision, even for inheriting and teachers, which default to it."""
    return cfg.get('amp') is not None and not cfg.amp


def wrapper_type(cfg: Config) -> str:
    return type_name(cfg.get('optim_wrapper')) or PLAIN_WRAPPER


def training_dtype(cfg: Config) -> torch.dtype:
    """Returns the dtype of training. `cfg` must come from `set_precision`."""
    if wrapper_type(cfg) == CPU_WRAPPER:
        return torch.bfloat16
    return _dtype(cfg.optim_wrapper.get('dtype')) if wrapper_type(cfg) == GPU_WRAPPER else torch.float32


def evaluation_dtype(cfg: Config) -> torch.dtype:
    """Returns the dtype of a loop with `fp16=True`. On a GPU, it defaults to the dtype of training."""
    return torch.bfloat16 if get_device() == 'cpu' else _gpu_dtype(cfg)


def loop_dtype(cfg: Config, loop: str) -> torch.dtype:
    """Returns the dtype of the loop 'val_cfg' or 'test_cfg'. `cfg` must come from `set_precision`."""
    return evaluation_dtype(cfg) if (cfg.get(loop) or {}).get('fp16') else torch.float32


def inheriting_dtype(cfg: Config) -> torch.dtype | None:
    """Returns the dtype of the warm start's distillation, or None if the run will have none.

    A GPU that has no bfloat16 distils in float32, and a very short run skips the distillation.
    """
    init_cfgs = [backbone.get('init_cfg') for backbone in backbones_in(cfg.get('model'))]
    distils = any(type_name(start) == 'Inherit' and dict(start or {}).get('steps') != 0 for start in init_cfgs)
    loads = cfg.get('load_from') or (cfg.get('resume') and RunFolder(cfg).checkpoints())
    if not distils or loads or type_name(cfg.model) == 'GVTDistiller':
        return None
    return torch.bfloat16 if get_device() == 'cuda' and not is_float32_throughout(cfg) else torch.float32


def prediction_dtype(cfg: Config, amp: bool | None, device: torch.device) -> torch.dtype:
    """Returns the dtype of a `Predictor` on `device`. With `amp=None`, the config's `amp` key decides."""
    if amp is None:
        amp = device.type == 'cuda' and _obeys_amp_key(cfg) and _tests_in_half(cfg)
    if not amp:
        return torch.float32
    return _gpu_dtype(cfg) if device.type == 'cuda' else torch.bfloat16


def _dtype(name: object) -> torch.dtype:
    return getattr(torch, str(name or 'float16').replace('torch.', ''))


def _gpu_dtype(cfg: Config) -> torch.dtype:
    return _dtype(cfg.get('amp_dtype') or (cfg.get('optim_wrapper') or {}).get('dtype'))


def _has_known_wrapper(cfg: Config) -> bool:
    return wrapper_type(cfg) in (PLAIN_WRAPPER, GPU_WRAPPER, CPU_WRAPPER)


def _obeys_amp_key(cfg: Config) -> bool:
    """Whether the `amp` key applies. A custom wrapper, or one for each of several optimisers, sets its own type."""
    has_several = cfg.get('optim_wrapper') and 'optimizer' not in cfg.optim_wrapper
    return bool(cfg.get('amp')) and _has_known_wrapper(cfg) and not has_several


def _plain_loops(cfg: Config, *keys: str) -> list[dict]:
    """Returns the settings of those loops that are mmengine's own. Others may not take `fp16`."""
    loops = ((cfg.get(key), _LOOPS[key]) for key in keys or _LOOPS)
    return [loop for loop, name in loops if loop is not None and type_name(loop) in ('', name)]


def _tests_in_half(cfg: Config) -> bool:
    """Whether testing takes half precision. Unless the config says otherwise, it follows validation."""
    return (cfg.get('test_cfg') or {}).get('fp16', (cfg.get('val_cfg') or {}).get('fp16', True))


def _use_gpu_wrapper(cfg: Config) -> None:
    cfg.optim_wrapper.type = GPU_WRAPPER
    cfg.optim_wrapper.dtype = cfg.optim_wrapper.get('dtype') or cfg.get('amp_dtype') or 'float16'
    for loop in _plain_loops(cfg, 'val_cfg'):
        loop.setdefault('fp16', True)


def _use_unscaled_wrapper(wrapper: dict, kind: str) -> None:
    wrapper['type'] = kind
    for key in GPU_WRAPPER_KEYS:
        wrapper.pop(key, None)


def _apply_gpu_defaults(cfg: Config, is_resumed: bool) -> None:
    is_default = get_device() == 'cuda' and _obeys_amp_key(cfg)
    keeps_float32 = is_resumed and wrapper_type(cfg) == PLAIN_WRAPPER
    if wrapper_type(cfg) == CPU_WRAPPER or (is_default and cfg.get('optim_wrapper') and not keeps_float32):
        _use_gpu_wrapper(cfg)
    for loop in _plain_loops(cfg, 'test_cfg') if is_default else ():
        loop['fp16'] = _tests_in_half(cfg)


def _turn_on_for_training(cfg: Config, dtype: str | None) -> None:
    if not _has_known_wrapper(cfg):
        raise InputError(f'--amp cannot replace the optim_wrapper {wrapper_type(cfg)}')
    if get_device() == 'cpu':
        _use_unscaled_wrapper(cfg.optim_wrapper, CPU_WRAPPER)
        return
    if dtype:
        cfg.amp_dtype = cfg.optim_wrapper.dtype = dtype
    _use_gpu_wrapper(cfg)


def _turn_on_for_testing(cfg: Config, dtype: str | None) -> None:
    if not _plain_loops(cfg, 'test_cfg'):
        raise InputError("--amp needs the config's test_cfg to be a TestLoop")
    cfg.test_cfg['fp16'] = True
    if dtype:
        cfg.amp_dtype = dtype
    if get_device() == 'cpu' and wrapper_type(cfg) == GPU_WRAPPER:  # or `fp16` would be dropped as a GPU's
        _use_unscaled_wrapper(cfg.optim_wrapper, CPU_WRAPPER)


def _turn_off(cfg: Config, testing: bool) -> None:
    cfg.amp = False
    cfg.pop('amp_dtype', None)
    for node in dicts_in(cfg.get('optim_wrapper')):
        if type_name(node) in (GPU_WRAPPER, CPU_WRAPPER):
            _use_unscaled_wrapper(node, PLAIN_WRAPPER)
    if testing and 'Amp' in wrapper_type(cfg):
        cfg.optim_wrapper.type = PLAIN_WRAPPER  # testing never builds it
    if 'Amp' in wrapper_type(cfg):
        raise InputError(f'--no-amp cannot replace the optim_wrapper {wrapper_type(cfg)}')
    for key in _LOOPS:
        if (cfg.get(key) or {}).get('fp16'):
            del cfg[key]['fp16']


def _continue_from(cfg: Config, earlier: Config) -> None:
    """Gives `cfg` the settings that the earlier run took from its flags and from its `amp` key."""
    if is_float32_throughout(cfg) and earlier.get('amp') is not True:  # True: that run's --amp overrode amp=False
        return
    cfg.pop('amp', None)
    cfg.update({'amp': earlier.amp} if 'amp' in earlier else {})
    if wrapper_type(earlier) not in (GPU_WRAPPER, CPU_WRAPPER) or not _has_known_wrapper(cfg):
        return
    if wrapper_type(earlier) == CPU_WRAPPER:
        _use_unscaled_wrapper(cfg.optim_wrapper, CPU_WRAPPER)
        return
    given = {key: cfg.optim_wrapper[key] for key in GPU_WRAPPER_KEYS if key in cfg.optim_wrapper}
    before = {key: earlier.optim_wrapper[key] for key in GPU_WRAPPER_KEYS if key in earlier.optim_wrapper}
    cfg.optim_wrapper.update({**before, **given}, type=GPU_WRAPPER)
    if earlier.get('amp_dtype') and not cfg.get('amp_dtype'):  # --amp-dtype overruled the config's own
        cfg.amp_dtype = cfg.optim_wrapper.dtype = earlier.amp_dtype
    elif cfg.get('amp_dtype') and 'dtype' not in given:
        cfg.optim_wrapper.dtype = cfg.amp_dtype
    if 'fp16' in (earlier.get('val_cfg') or {}):
        for loop in _plain_loops(cfg, 'val_cfg'):
            loop.setdefault('fp16', earlier.val_cfg.fp16)
