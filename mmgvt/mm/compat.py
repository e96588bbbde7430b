"""Every use of a private name of mmengine or a toolbox, and every patch of them, each with its reason.

tests/mm/test_compat.py checks them against both supported stacks.
"""

from __future__ import annotations

import ctypes
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any, Callable

import torch
from mmengine.config import Config
from mmengine.hooks import CheckpointHook, EMAHook
from mmengine.runner import BaseLoop, Runner
from mmengine.utils import ManagerMixin

from ..utils.packages import after_import
from .catalogue import SHIPPED, find_config

_PREFIX = 'mmgvt::'


# Patches. Importing mmgvt applies the first four, which documented uses need.


def allow_shipped_bases() -> None:
    """Lets a config name `mmgvt::...` in its `_base_`. mmengine knows only a fixed list of packages."""
    original = Config._get_cfg_path

    def get_cfg_path(cfg_path: str, filename: str) -> tuple[str, str | None]:
        if not cfg_path.startswith(_PREFIX):
            return original(cfg_path, filename)
        base = SHIPPED / cfg_path[len(_PREFIX) :]
        return str(base if base.is_file() else find_config(cfg_path[len(_PREFIX) :])), None

    Config._get_cfg_path = staticmethod(get_cfg_path)


def list_in_mmpretrain() -> None:
    """Adds our classifiers to `mmpretrain.list_models`, once something imports mmpretrain, which takes seconds."""

    def register(models: ModuleType) -> None:
        models.ModelHub.register_model_index(SHIPPED / 'imagenet' / 'metafile.yml', config_prefix=SHIPPED.parent)

    after_import('mmpretrain.apis.model', register)


def keep_resized_sides() -> None:
    """Makes mmcv resize a very thin image to one pixel across. It would round that side to 0, and OpenCV would fail."""

    def patch(geometric: Any) -> None:
        scale_size = geometric._scale_size
        geometric._scale_size = lambda size, scale: tuple(max(1, side) for side in scale_size(size, scale))

    after_import('mmcv.image.geometric', patch)


def disable_omp_dynamic() -> None:
    """Undoes a setting of conda's OpenCV, which mmengine imports, under which training on a CPU can hang in oneDNN."""
    set_dynamic = getattr(ctypes.CDLL(torch._C.__file__), 'omp_set_dynamic', None)
    if set_dynamic is not None:
        set_dynamic(0)


@lru_cache(maxsize=None)
def never_import_bare_type_names() -> None:
    """Keeps mmengine's registries from importing an unknown name that has no dot. Loading a published model applies it.

    Any string can reach a registry, as a ConvModule's `padding_mode` does. Such a name would give a module, which
    cannot be built, so no config loses by this.
    """
    module = import_module('mmengine.registry.registry')
    original = module.get_object_from_string
    module.get_object_from_string = lambda name: original(name) if '.' in name else None  # type: ignore[attr-defined]


# Private state


def forget_instances(is_stale: Callable[[str], bool], base: Any = ManagerMixin) -> list[Any]:
    """Removes and returns the global loggers, visualizers, message hubs and scopes whose names are stale.

    mmengine never forgets them, so a later run would write into an earlier run's folder.
    """
    removed = []
    for manager in base.__subclasses__():
        instances = manager._instance_dict
        removed += [instances.pop(name) for name in list(instances) if is_stale(name)]
        removed += forget_instances(is_stale, manager)
    return removed


def start_of(runner: Runner) -> tuple[bool, str | None]:
    """Returns the runner's `resume` and `load_from` arguments."""
    return runner._resume, runner._load_from


def set_start(runner: Runner, resume: bool, load_from: str | None) -> None:
    """Changes the runner's `resume` and `load_from`. EMAHook restores its average only if the first is set."""
    runner._resume, runner._load_from = resume, load_from


def reseed(runner: Runner, seed: int) -> None:
    """Seeds the process, and the dataloaders that the runner has yet to build."""
    runner._randomness_cfg = {**runner._randomness_cfg, 'seed': seed}
    runner.set_randomness(**runner._randomness_cfg)


def train_batch_size(runner: Runner) -> int:
    """Returns the batch size of one rank. A built loader with a batch sampler no longer knows it."""
    loader = runner._train_dataloader
    return (loader.get('batch_size') if isinstance(loader, dict) else loader.batch_size) or 1


def accumulated_iterations(optim_wrapper: object) -> int:
    """Returns how many iterations make one step of the optimiser."""
    return getattr(optim_wrapper, '_accumulative_counts', 1)


def set_progress(loop: BaseLoop, epoch: int, iteration: int) -> None:
    """Moves a training loop, whose `epoch` and `iter` are read-only."""
    loop._epoch, loop._iter = epoch, iteration


def current_val_interval(loop: BaseLoop) -> int:
    """Returns a training loop's interval between validations, which `dynamic_intervals` changes during a run."""
    loop._decide_current_val_interval()
    return loop.val_interval


def restore_runtime_info(runner: Runner, info: dict[str, Any]) -> None:
    """Puts saved values back into the message hub, which refuses any change to a key's `resumed` flag."""
    for key, value in info.items():
        runner.message_hub.update_info(key, value, resumed=runner.message_hub._resumed_keys.get(key, True))


def save_periodic_checkpoint(hook: CheckpointHook, runner: Runner) -> None:
    """Saves a checkpoint between two steps. The hook's public methods save only when its interval is due."""
    step = runner.epoch if hook.by_epoch else runner.iter
    hook._save_checkpoint_with_step(runner, step, meta=dict(epoch=runner.epoch, iter=runner.iter))


def undo_ema_swap(runner: Runner) -> None:
    """Puts the trained weights back in the middle of a validation, for which EMAHook swapped in their average."""
    for hook in runner.hooks:
        if isinstance(hook, EMAHook) and getattr(hook, 'evaluate_on_ema', True):
            hook._swap_ema_parameters()


def is_from_mmengines_loader(incompatible_keys: object) -> bool:
    """Whether mmengine's `load_state_dict`, and not torch's, called a load hook. The argument's class tells."""
    return not type(incompatible_keys).__module__.startswith('torch.')


def ground_truth_of(coco_metric: Any) -> Any:
    """Returns the COCO object that mmdet's CocoMetric scores against, or None if it has no annotation file."""
    return coco_metric._coco_api


def paste_as_mmdet_does(mask_head: Any, *arguments: object) -> torch.Tensor:
    """Pastes one image's masks by the method of the head's class, which a frozen head hides with its own."""
    return type(mask_head)._predict_by_feat_single(mask_head, *arguments)


def default_store() -> Any:
    """Returns the key-value store of torch's default process group, whose waits have a timeout of their own."""
    return torch.distributed.distributed_c10d._get_default_store()
