"""`GVTRunner`, which shipped configs name in `runner_type`. It holds only what mmengine gives no hook for."""

from __future__ import annotations

import shutil
import time
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence, Union

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import master_only
from mmengine.logging import MMLogger
from mmengine.optim import BaseOptimWrapper
from mmengine.registry import RUNNERS
from mmengine.runner import Runner
from mmengine.runner.checkpoint import load_state_dict
from mmengine.utils import apply_to
from torch import nn
from torch.utils.data import DataLoader

from ...errors import CheckpointError, InputError
from ...utils.files import atomic
from ...weights.read import Checkpoint, dataset_meta_of, read_checkpoint
from .. import compat
from ..backbone import RANDOM_START, GVTBackbone
from ..class_rows import load_matching_classes
from ..config.defaults import with_defaults
from ..config.resolve import resolve_for_script
from ..config_nodes import backbones_in
from ..distributed import from_main_process, start_distributed, wrap_for_cpu_ranks
from ..inference.amp import dtype_of_wrapper
from ..model import WRAPPER_PREFIX, model_state, require_complete, unwrap
from ..run_folder import LoadedCheckpoint, RunFolder
from ..tasks import task_of
from ..terminal import hide_noise, log_file_only
from . import loops, resuming  # noqa: F401  (the loops register themselves)
from .dataset_checks import check_class_count, check_dataset_config
from .hooks.checkpoint import update_manifest
from .hooks.graceful_stop import start_worker
from .hooks.self_test import self_test_before_cuda
from .optimizer import build_optim_wrapper
from .state import state_of

MapLocation = Union[str, torch.device, Callable]
_LOG_FOLDER = '%Y%m%d_%H%M%S'  # as mmengine names it
OUT_OF_MEMORY = (
    'The GPU ran out of memory. --cfg-options model.backbone.with_cp=True saves some and keeps the results, and '
    '--batch-size scales the learning rate with the batch.'
)
_IN_FLOAT32 = ' This run is in float32, and would need far less with --amp.'


@RUNNERS.register_module()
class GVTRunner(Runner):
    """mmengine's Runner, with the same arguments and methods.

    It never runs code from a checkpoint, never evaluates a model that was only partly loaded, and never writes over
    another run. `from_cfg` also gives it the hooks and substitutions of `config.defaults.with_defaults`.
    """

    optim_wrapper: BaseOptimWrapper | dict
    param_schedulers: list | dict | None

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.state = state_of(self)
        self._new_log_dir: Path | None = None
        self._has_trained = False
        self._loaded_keys: list[str] = []
        self._weights_to_keep: dict[str, torch.Tensor] = {}
        self._partly_loaded: CheckpointError | None = None
        with self.rollback_on_setup_error(), ExitStack() as self._while_building:
            super().__init__(*args, **kwargs)

    @classmethod
    def from_cfg(cls, cfg: Config | dict, testing: bool = False, is_resolved: bool = False) -> GVTRunner:
        """Builds a runner. A toolbox's own script thus gets the same precision and defaults as `mmgvt train`.

        Args:
            cfg: The config, which is left as it is.
            testing: Whether the kernels' self-test, which runs first on a GPU, may leave out those of training.
            is_resolved: Whether a command has already settled the config's start and precision, with its flags.
        """
        given = cfg if isinstance(cfg, Config) else Config(cfg)
        resolve = with_defaults if is_resolved else resolve_for_script
        self_test_before_cuda(resolve(given), testing)  # by what this disk holds, since joining the ranks takes the GPU
        start_distributed(given.get('launcher', 'none'), given.get('env_cfg', {}))
        cfg = resolve(given)
        # mmengine lets None turn off only its own hooks, and its plain runner must be able to take the saved config.
        cfg.default_hooks = {name: hook or dict(type='DisabledHook') for name, hook in cfg.default_hooks.items()}
        return super().from_cfg(cfg)

    @contextmanager
    def rollback_on_setup_error(self, undo: ExitStack | None = None) -> Iterator[None]:
        """Removes this run's logs and closes `undo`, if the block fails before the run's first step."""
        try:
            yield
        except BaseException:
            if not self.state.has_started and self._new_log_dir:
                shutil.rmtree(self._new_log_dir, ignore_errors=True)
            if not self.state.has_started and undo:
                undo.close()
            raise

    # Building

    def setup_env(self, env_cfg: dict) -> None:
        """Sets the process up, and gives the run a log folder and global objects that no earlier run has."""
        start_distributed(self.launcher, env_cfg)
        while Path(self.work_dir, time.strftime(_LOG_FOLDER)).exists():  # a run of this same second has logs there
            time.sleep(0.1)
        hook = (self.cfg.get('default_hooks') or {}).get('cudnn_benchmark') or {}
        super().setup_env(
            {**env_cfg, 'cudnn_benchmark': False} if hook.get('type') == 'CudnnBenchmarkHook' else env_cfg
        )
        log_dir = Path(self.work_dir, self.timestamp)
        self._new_log_dir = None if log_dir.exists() else log_dir
        compat.forget_instances(self.owns_name)

    def owns_name(self, name: str) -> bool:
        """Whether this run's logger, message hub, scope or visualizer has that name in mmengine's global tables."""
        return name.endswith(self.timestamp) or name == (self.cfg.get('visualizer') or {}).get('name')

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        """Builds the logger, whose first line warns of a random start. The config goes to the log file alone."""
        logger, cfg = super().build_logger(*args, **kwargs), self.cfg
        hide_noise(logger)
        self._while_building.enter_context(log_file_only(logger))
        from_scratch = any(not backbone.get('init_cfg') for backbone in backbones_in(cfg.get('model')))
        loads = cfg.get('load_from') or (cfg.get('resume') and RunFolder(cfg, self.work_dir).checkpoints())
        if from_scratch and not loads and task_of(cfg).expects_pretrained:
            logger.warning(f'{RANDOM_START} --pretrained inherit makes weights in minutes.')
        return logger

    def dump_config(self) -> None:
        """Does nothing. RunRecordHook saves the config, once the run has checked and locked its folder."""

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if self.distributed and get_device() == 'cpu':
            return wrap_for_cpu_ranks(model, self.cfg.get('find_unused_parameters', False))
        return super().wrap_model(model_wrapper_cfg, model)

    @staticmethod
    def build_dataloader(
        dataloader: DataLoader | dict, seed: int | None = None, diff_rank_seed: bool = False
    ) -> DataLoader:
        """Checks a dataset's settings and builds its loader, whose workers outlast a signal that stops the run."""
        if not isinstance(dataloader, dict):
            return dataloader
        master_only(check_dataset_config)(dataloader['dataset'])
        if not dataloader.get('num_workers'):
            dataloader = {**dataloader, 'persistent_workers': False}
        if get_device() == 'cpu':  # torch would warn that there is no GPU to pin for
            dataloader = {**dataloader, 'pin_memory': False}
        built = Runner.build_dataloader(dataloader, seed, diff_rank_seed)
        built.worker_init_fn = partial(start_worker, built.worker_init_fn)
        return built

    def build_optim_wrapper(self, optim_wrapper: BaseOptimWrapper | dict) -> BaseOptimWrapper:
        """Builds the optimiser's wrapper, with those of the config's `substitutions` that concern it."""
        if not isinstance(optim_wrapper, dict):
            return super().build_optim_wrapper(optim_wrapper)
        saved = self.state.resume_point.checkpoint.get('optimizer', {}) if self.state.resume_point else {}
        substitutions, saved_groups = self.cfg.get('substitutions', {}), len(saved.get('param_groups', ()))
        return build_optim_wrapper(super().build_optim_wrapper, optim_wrapper, self.model, substitutions, saved_groups)

    def scale_lr(self, optim_wrapper: BaseOptimWrapper, auto_scale_lr: dict | None = None) -> None:
        """Scales the learning rate to the total batch, only once, though both `resume` and `train` call this."""
        if self.state.recipe is None:
            scaling = dict(auto_scale_lr or {})
            if scaling.get('count_accumulation') and 'base_batch_size' in scaling:
                scaling['base_batch_size'] /= resuming.recipe_of(self).accumulated
            super().scale_lr(optim_wrapper, scaling)
            self.state.recipe = resuming.recipe_of(self)

    # Running

    def call_hook(self, fn_name: str, **kwargs: object) -> None:
        super().call_hook(fn_name, **kwargs)
        if fn_name in ('before_train', 'before_test'):
            self.state.has_started = True

    def train(self) -> nn.Module:
        """Trains the model and returns it. No other run can use the work folder meanwhile."""
        folder, (resume, source) = RunFolder(self.cfg, self.work_dir), compat.start_of(self)
        if resume and source and from_main_process(partial(folder.continues, source)):
            source = None
        with folder.lock() if self.rank == 0 else nullcontext():
            folder.require_free(resume, source)
            if resume and not self.state.loaded_from and (found := resuming.find_resume_point(folder, source)):
                self._prepare_to_resume(found)
            elif resume and not self.state.loaded_from:
                self.logger.info(f'There is nothing to resume in {folder.path}: starting from the beginning')
                compat.set_start(self, False, None)
            elif source:
                self._skip_pretrained_weights()
            weights = unwrap(self.model).state_dict()  # `init_weights` would overwrite any loaded before `train`
            self._weights_to_keep = {key: weights[key].clone() for key in self._loaded_keys}
            try:
                with self.state.cleanup:
                    self.state.begin_training()
                    return super().train()
            except torch.cuda.OutOfMemoryError as error:
                in_float32 = _IN_FLOAT32 * (dtype_of_wrapper(self.optim_wrapper) == torch.float32)
                raise InputError(f'{OUT_OF_MEMORY}{in_float32} torch said: {error}') from error

    # Checkpoints

    def _prepare_to_resume(self, saved: LoadedCheckpoint) -> None:
        """Takes the saved run's seed and step before the dataloaders are built, since their order depends on both."""
        if not {'meta', 'message_hub'} <= set(saved.checkpoint):
            raise CheckpointError(resuming.NO_TRAINING_STATE.format(saved.path))
        self.state.resume_point = saved
        compat.set_start(self, True, saved.path)
        compat.reseed(self, saved.checkpoint['meta']['seed'])
        self._skip_pretrained_weights(everywhere=True)

    def _skip_pretrained_weights(self, everywhere: bool = False) -> None:
        """Keeps `init_weights` from reading files whose weights a checkpoint replaces. They may be long gone."""
        for module in self.model.modules():
            if isinstance(module, GVTBackbone) or (everywhere and 'Pretrained' in str(getattr(module, 'init_cfg', ''))):
                module.is_init = True  # type: ignore[assignment]

    def load_or_resume(self) -> None:
        """Loads `load_from`, or resumes. Training may start with new heads, but evaluation needs every tensor."""
        (resume, source), state = compat.start_of(self), self.state
        for key, tensor in unwrap(self.model).state_dict().items() if self._weights_to_keep else ():
            tensor.copy_(self._weights_to_keep.pop(key, tensor))
        if source and not state.loaded_from and not self._has_trained:
            if state.is_training and resume:
                self.resume(source)
            elif state.is_training and source == (self.cfg.get('from_model') or {}).get('checkpoint'):
                self._load_by_class_names(source, self.cfg.from_model.classes)
            else:
                self.load_checkpoint(source, strict=not state.is_training)
        if state.is_training:
            self._has_trained = True
        elif not self._has_trained and (self._partly_loaded or not state.loaded_from):
            raise self._partly_loaded or InputError('There is no checkpoint to evaluate: set load_from')

    def resume(
        self,
        filename: str,
        resume_optimizer: bool = True,
        resume_param_scheduler: bool = True,
        map_location: MapLocation = 'default',
    ) -> None:
        """Restores the weights, the step and the seed, and if asked the optimiser and the schedule.

        `map_location` makes no difference, since each tensor is copied to its parameter's device.
        """
        if self.state.resume_point is None or self.state.resume_point.path != filename:
            self._prepare_to_resume(LoadedCheckpoint(filename, read_checkpoint(filename)))
        saved, loop = self.state.resume_point, self.train_loop
        assert saved is not None
        self.optim_wrapper = self.build_optim_wrapper(self.optim_wrapper)
        self.state.resume_point = None
        self.scale_lr(self.optim_wrapper, self.auto_scale_lr)
        if self.param_schedulers is not None:
            self.param_schedulers = self.build_param_scheduler(self.param_schedulers)
        require_complete(unwrap(self.model), model_state(saved.checkpoint), saved.path)  # its error is the clearest
        resuming.require_resumable(self, saved, resume_optimizer, resume_param_scheduler)
        self._load_weights(saved, strict=True, revise_keys=WRAPPER_PREFIX)
        resuming.restore(self, saved, resume_optimizer, resume_param_scheduler)
        self.logger.info(f'Resumed at epoch {loop.epoch}, iteration {loop.iter}')

    def load_checkpoint(
        self,
        filename: str,
        map_location: MapLocation = 'cpu',
        strict: bool = False,
        revise_keys: Sequence[tuple[str, str]] = WRAPPER_PREFIX,
    ) -> Checkpoint:
        """Loads the weights, and returns the checkpoint. Without `strict` the heads may differ, but not a GVT.

        The returned tensors are on the device `map_location`, or on the CPU if that is a function.
        """
        checkpoint = read_checkpoint(filename)
        self._load_weights(LoadedCheckpoint(filename, checkpoint), strict, revise_keys)
        if map_location == 'cpu' or callable(map_location):
            return checkpoint
        return apply_to(checkpoint, torch.is_tensor, lambda tensor: tensor.to(map_location))

    def _load_by_class_names(self, source: str, source_classes: Sequence[str]) -> None:
        """Loads a whole trained model, as --from does. Only the rows of new classes may start fresh."""
        classes = self.train_dataloader.dataset.metainfo.get('classes') or ()
        check_class_count(self.cfg.model, classes)
        weights = model_state(read_checkpoint(source))
        line = load_matching_classes(unwrap(self.model), weights, source_classes, classes, source)
        self.state.loaded_from = source
        self.logger.info(f'The run starts from {source}. {line}')

    def _load_weights(self, saved: LoadedCheckpoint, strict: bool, revise_keys: Sequence[tuple[str, str]]) -> None:
        self.call_hook('after_load_checkpoint', checkpoint=saved.checkpoint)
        weights, model = model_state(saved.checkpoint, revise_keys), unwrap(self.model)
        mismatch = None
        try:
            require_complete(model, weights, saved.path)
        except CheckpointError as error:
            if strict:
                raise
            mismatch = error
        load_state_dict(model, weights, logger=self.logger)
        wanted = model.state_dict()
        self._loaded_keys = [key for key in wanted if key in weights and weights[key].shape == wanted[key].shape]
        self._partly_loaded, self._has_trained, self.state.loaded_from = mismatch, False, saved.path
        self.state.loaded_classes = dataset_meta_of(saved.checkpoint).get('classes') or () if strict else ()
        self._skip_pretrained_weights()
        self.logger.info(f'Loaded {saved.path} ({len(weights)} tensors)')

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: object, **kwargs: object) -> None:
        """Saves a checkpoint and lists it in the manifest. A kill or a full disk never leaves half a file."""
        if '://' in str(out_dir):  # object stores write whole objects or nothing
            return super().save_checkpoint(out_dir, filename, *args, **kwargs)
        try:
            with atomic(Path(out_dir, filename)) as scratch:
                super().save_checkpoint(out_dir, scratch.name, *args, **kwargs)
            update_manifest(self)
        except OSError as error:
            message = f'Cannot save {filename} in {out_dir}: {error}. Earlier checkpoints are intact.'
            raise InputError(message) from error
