"""mmengine's Runner, made to run on CPUs too and to fail loudly. Shipped configs name it in `runner_type`."""

from __future__ import annotations

import copy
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
from mmengine.evaluator import Evaluator
from mmengine.logging import MMLogger
from mmengine.optim import BaseOptimWrapper, OptimWrapper
from mmengine.registry import RUNNERS
from mmengine.runner import BaseLoop, Runner
from mmengine.runner.checkpoint import load_state_dict
from mmengine.utils import apply_to
from torch import nn
from torch.utils.data import DataLoader

from ...errors import CheckpointError, InputError
from ...utils.files import atomic
from ...weights.read import Checkpoint, dataset_meta_of, read_checkpoint
from .. import coco_metric
from ..backbone import RANDOM_START, GVTBackbone
from ..config.precision import set_precision, training_dtype
from ..config_nodes import backbones_in, dicts_in, type_name
from ..distributed import spans_nodes, start_distributed, wrap_for_cpu_ranks
from ..inference.amp import dtype_of_wrapper, in_evaluation_dtype, wrapper_for_this_device
from ..inference.guards import GuardModulesHook
from ..model import WRAPPER_PREFIX, model_state, require_whole, unwrap
from ..tasks import task_of
from ..widths import check_widths
from . import resuming
from .best import KeepBestHook
from .cudnn import CudnnBenchmarkHook
from .decay import exempt_from_decay, with_our_layer_decay
from .hooks.preflight import (
    CheckBatchHook,
    CheckDataHook,
    LeanPredictionHook,
    NoteStartHook,
    SaveConfigHook,
    ShareBuffersHook,
    StopOnNaNHook,
    TryValidationHook,
)
from .hooks.self_test import SelfTestHook, self_test_before_cuda
from .loops import ResumingEpochLoop, ResumingIterLoop
from .optimizer import merge_groups_in_each_step, with_fused_optimizer
from .plain import PlainCheckpointHook
from .reporting import ReportHook
from .run_folder import RunFolder, Saved
from .stopping import StopHook, start_worker
from .terminal import IntroduceHook, keep_details_off_the_terminal

MapLocation = Union[str, torch.device, Callable]
_LOG_FOLDER = '%Y%m%d_%H%M%S'  # as mmengine names it
OUT_OF_MEMORY = (
    'The GPU ran out of memory. --cfg-options model.backbone.with_cp=True saves some and keeps the results, and '
    '--batch-size scales the learning rate with the batch.'
)
_IN_FLOAT32 = ' This run is in float32, and would need far less with --amp.'
_PRECISION_KEYS = ('amp', 'amp_dtype', 'optim_wrapper', 'val_cfg', 'test_cfg')


@RUNNERS.register_module()
class GVTRunner(Runner):
    """Takes the arguments of mmengine's Runner, and its methods keep their meaning.

    It never runs code from a checkpoint, never evaluates a model that was only partly loaded, and never writes over
    another run.
    """

    optim_wrapper: BaseOptimWrapper | dict
    param_schedulers: list | dict | None
    _val_loop: BaseLoop | dict | None
    _test_loop: BaseLoop | dict | None
    _load_from: str | None
    _randomness_cfg: dict

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._start = NoteStartHook()
        self._new_log_dir: Path | None = None
        self.is_training = self._lr_scaled = False
        self.at_the_end = ExitStack()  # of training, however it ends
        self.facts: dict[str, str] = {}  # for the terminal and the report
        self.recipe: resuming.Recipe | None = None
        self.loaded_from: str | None = None
        self.loaded_classes: Sequence[str] = ()  # of a checkpoint that is resumed or evaluated
        self._resume_point: Saved | None = None  # read before the loaders are built, and kept until it is loaded
        self._loaded_keys: list[str] = []
        self._partly_loaded: CheckpointError | None = None
        self._with_precision: Callable[..., Config] | None = None  # `set_precision`, for this run's config and flags
        with self.no_trace_unless_started():
            super().__init__(*args, **kwargs)

    @classmethod
    def from_cfg(
        cls, cfg: Config | dict, amp: bool | None = None, amp_dtype: str | None = None, testing: bool = False
    ) -> GVTRunner:
        """Builds a runner in the precision that the config's `amp` key, or the flags of `mmgvt train`, ask for.

        On a GPU, the kernels' self-test runs first. With `testing`, it leaves out the kernels of training.
        """
        given = copy.deepcopy(cfg if isinstance(cfg, Config) else Config(cfg))
        with_precision = partial(set_precision, given, amp, amp_dtype)
        cfg = with_precision(earlier=resuming.precision_in_the_work_folder(given))
        self_test_before_cuda(cfg, testing)
        runner = super().from_cfg(cfg)
        runner._with_precision = with_precision
        return runner

    @contextmanager
    def no_trace_unless_started(self, undo: ExitStack | None = None) -> Iterator[None]:
        """If the block fails before the first step, removes this run's logs and closes `undo`."""
        try:
            yield
        except BaseException:
            if not self._start.started and self._new_log_dir:
                shutil.rmtree(self._new_log_dir, ignore_errors=True)
            if not self._start.started and undo:
                undo.close()
            raise

    # Building

    def setup_env(self, env_cfg: dict) -> None:
        """Joins the other ranks, with gloo if there is no GPU."""
        start_distributed(self._launcher, env_cfg)
        while Path(self.work_dir, time.strftime(_LOG_FOLDER)).exists():  # a run of this same second has logs there
            time.sleep(0.1)
        self._tunes_cudnn = bool(env_cfg.get('cudnn_benchmark'))  # CudnnBenchmarkHook sees to it
        super().setup_env({**env_cfg, 'cudnn_benchmark': False})
        self._spans_nodes = spans_nodes()
        log_dir = Path(self.work_dir, self.timestamp)
        self._new_log_dir = None if log_dir.exists() else log_dir

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        """The config and other details go to the log file alone."""
        logger = super().build_logger(*args, **kwargs)
        keep_details_off_the_terminal(self, logger)
        return logger

    def build_model(self, model: nn.Module | dict) -> nn.Module:
        """Refuses a neck or a head that expects other channels."""
        built = super().build_model(model)
        if isinstance(model, dict):
            check_widths(model, built)
        return built

    def _log_env(self, env_cfg: dict) -> None:
        """The warning of a random start is the log's first line, where no hook could put it."""
        cfg = self.cfg
        from_scratch = any(not backbone.get('init_cfg') for backbone in backbones_in(cfg.get('model')))
        loads = cfg.get('load_from') or (cfg.get('resume') and RunFolder.of(cfg, self.work_dir).checkpoints())
        if from_scratch and not loads and task_of(cfg).expects_pretrained:
            self.logger.warning(f'{RANDOM_START} --pretrained inherit makes some in minutes.')
        super()._log_env(env_cfg)

    def dump_config(self) -> None:
        """SaveConfigHook does this, once the folder is known to be this run's. Testing must not replace the config."""

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        """As mmengine's, on CPUs too."""
        if self.distributed and get_device() == 'cpu':
            return wrap_for_cpu_ranks(model, self.cfg.get('find_unused_parameters', False))
        return super().wrap_model(model_wrapper_cfg, model)

    def register_default_hooks(self, hooks: dict | None = None) -> None:
        """Adds our hooks, and swaps mmengine's checkpoint hook for the safe one."""
        chosen = {'checkpoint': dict(type='CheckpointHook', interval=1), **(hooks or {})}
        if type_name(chosen['checkpoint']) == 'CheckpointHook':
            chosen['checkpoint'] = {**chosen['checkpoint'], 'type': 'SafeCheckpointHook'}
        super().register_default_hooks(chosen)
        best, self.kernels = KeepBestHook(), SelfTestHook()
        checks = CheckDataHook(), CheckBatchHook(), StopOnNaNHook(), TryValidationHook(), self.kernels, best
        helpers = LeanPredictionHook(), dict(type='InheritHook'), ShareBuffersHook()
        last = SaveConfigHook(), PlainCheckpointHook(), IntroduceHook(), ReportHook(best), StopHook(), self._start
        for hook in (GuardModulesHook(), *checks, *helpers, *last):  # those of one priority run in this order
            self.register_hook(hook)
        if self._tunes_cudnn:
            self.register_hook(CudnnBenchmarkHook())

    @staticmethod
    def build_dataloader(
        dataloader: DataLoader | dict, seed: int | None = None, diff_rank_seed: bool = False
    ) -> DataLoader:
        """As mmengine's, but `num_workers=0` needs no change to `persistent_workers`, and workers outlast a signal."""
        if isinstance(dataloader, dict) and not dataloader.get('num_workers'):
            dataloader = {**dataloader, 'persistent_workers': False}
        if isinstance(dataloader, dict) and get_device() == 'cpu':  # torch would warn that there is no GPU to pin for
            dataloader = {**dataloader, 'pin_memory': False}
        built = Runner.build_dataloader(dataloader, seed, diff_rank_seed)
        if built is not dataloader:
            built.worker_init_fn = partial(start_worker, built.worker_init_fn)
        return built

    def _check_before_building(self, loop: BaseLoop | dict, dataloader: DataLoader | dict) -> None:
        if isinstance(loop, dict) and isinstance(dataloader, dict) and self.rank == 0:
            task_of(self.cfg).check_dataset_config(dataloader['dataset'])

    def build_train_loop(self, loop: BaseLoop | dict) -> BaseLoop:
        """Checks the dataset's settings first. mmengine's own loops become ones that resume by index."""
        self._check_before_building(loop, self._train_dataloader)
        from_settings = isinstance(loop, dict) and isinstance(self._train_dataloader, dict)
        options = {key: loop[key] for key in loop.keys() - {'type', 'by_epoch', '_scope_'}} if from_settings else {}
        if from_settings and (type_name(loop) == 'EpochBasedTrainLoop' or loop.get('by_epoch')):
            return ResumingEpochLoop(self, self._train_dataloader, **options)
        if from_settings and (type_name(loop) == 'IterBasedTrainLoop' or loop.get('by_epoch') is False):
            start = self._resume_point.checkpoint['meta']['iter'] if self._resume_point else 0
            return ResumingIterLoop(self, copy.deepcopy(self._train_dataloader), start, **options)
        return super().build_train_loop(loop)

    def build_val_loop(self, loop: BaseLoop | dict) -> BaseLoop:
        """Checks the dataset's settings first."""
        self._check_before_building(loop, self._val_dataloader)
        return in_evaluation_dtype(super().build_val_loop(loop), self.cfg, unwrap(self.model))

    def build_test_loop(self, loop: BaseLoop | dict) -> BaseLoop:
        """Checks the dataset's settings first."""
        self._check_before_building(loop, self._test_dataloader)
        return in_evaluation_dtype(super().build_test_loop(loop), self.cfg, unwrap(self.model))

    def build_evaluator(self, evaluator: Evaluator | dict | list) -> Evaluator:
        """Nodes gather their results over the network. mmengine's default needs a shared disk."""
        if not isinstance(evaluator, Evaluator):
            evaluator = copy.deepcopy(evaluator)
            for node in dicts_in(evaluator):
                node.update(dict(type=coco_metric.NAME) if type_name(node) == 'CocoMetric' else {})
        built = super().build_evaluator(evaluator)
        for metric in built.metrics if self._spans_nodes else ():
            if getattr(metric, 'collect_dir', None) is None:
                metric.collect_device = 'gpu'
        return built

    def build_optim_wrapper(self, optim_wrapper: BaseOptimWrapper | dict) -> BaseOptimWrapper:
        """As mmengine's, but a step takes a few launches, and the backbone has its say in the decay."""
        if not isinstance(optim_wrapper, dict):
            return super().build_optim_wrapper(optim_wrapper)
        settings = with_our_layer_decay(wrapper_for_this_device(optim_wrapper, unwrap(self.model)), self.model)
        built = super().build_optim_wrapper(with_fused_optimizer(settings, self.model))
        if isinstance(built, OptimWrapper) and 'optimizer' in optim_wrapper:
            saved = self._resume_point.checkpoint.get('optimizer', {}) if self._resume_point else {}
            # A run that an earlier release began keeps its groups.
            may_add_groups = len(saved.get('param_groups', ())) != len(built.optimizer.param_groups)
            exempt_from_decay(built.optimizer, self.model, may_add_groups)
            merge_groups_in_each_step(built.optimizer)
        return built

    def scale_lr(self, optim_wrapper: BaseOptimWrapper, auto_scale_lr: dict | None = None) -> None:
        """Only once, though `resume` and then `train` both ask."""
        if not self._lr_scaled:
            super().scale_lr(optim_wrapper, auto_scale_lr)
            self._lr_scaled, self.recipe = True, resuming.recipe_of(self)

    def _init_model_weights(self) -> None:
        """Weights that were loaded before `train` are kept. mmengine would initialise them again."""
        state = unwrap(self.model).state_dict()
        loaded = {key: state[key].clone() for key in self._loaded_keys}
        super()._init_model_weights()
        for key, tensor in unwrap(self.model).state_dict().items():
            if key in loaded:
                tensor.copy_(loaded[key])

    # Training

    @property
    def has_loaded(self) -> bool:
        """Whether the model's weights come from a checkpoint."""
        return self._has_loaded

    @property
    def has_started(self) -> bool:
        """Whether the run has passed every check."""
        return self._start.started

    def reseed(self) -> None:
        """Starts the run's random numbers afresh, from its own seed."""
        self.set_randomness(**{**self._randomness_cfg, 'seed': self.seed})

    def train(self) -> nn.Module:
        """Holds the work folder's lock throughout."""
        self.is_training = True
        folder = RunFolder.of(self.cfg, self.work_dir)
        with folder.lock() if self.rank == 0 else nullcontext():
            folder.require_free(self._resume, self._load_from)
            if self._resume and not self._has_loaded:
                self._find_resume_point(folder)
            try:
                with self.at_the_end:
                    return super().train()
            except torch.cuda.OutOfMemoryError as error:
                in_float32 = _IN_FLOAT32 * (dtype_of_wrapper(self.optim_wrapper) == torch.float32)
                raise InputError(f'{OUT_OF_MEMORY}{in_float32} torch said: {error}') from error

    def _find_resume_point(self, folder: RunFolder) -> None:
        if not self._load_from:
            found = folder.last_whole()
        elif self.rank == 0 or '://' in self._load_from or Path(self._load_from).exists():
            found = Saved(self._load_from, read_checkpoint(self._load_from))
        else:
            found = None
        found = resuming.agreed_between_ranks(found)
        if found is None:
            self.logger.info(f'There is nothing to resume in {folder.path}: starting from the beginning')
            self._resume = False
        else:
            self._prepare_to_resume(found)

    def _prepare_to_resume(self, saved: Saved) -> None:
        """Before the loaders are built, since their order depends on the seed and the iteration."""
        if not {'meta', 'message_hub'} <= set(saved.checkpoint):
            raise CheckpointError(resuming.NO_TRAINING_STATE.format(saved.path))
        self._resume, self._load_from, self._resume_point = True, saved.path, saved
        self._randomness_cfg = {**self._randomness_cfg, 'seed': saved.checkpoint['meta']['seed']}
        self.set_randomness(**self._randomness_cfg)
        self._skip_pretrained_weights()
        self._keep_precision(resuming.precision_of(saved))

    def _keep_precision(self, earlier: Config) -> None:
        """Takes the precision of the checkpoint that every rank resumes, unless a flag or the config changes it."""
        if self._with_precision is None or not isinstance(self.optim_wrapper, dict):
            return
        cfg = self._with_precision(earlier=earlier)
        for key in (key for key in _PRECISION_KEYS if cfg.get(key) != self.cfg.get(key)):
            self.cfg.pop(key, None)
            self.cfg.update({key: copy.deepcopy(cfg[key])} if key in cfg else {})
            if key == 'optim_wrapper':
                self.optim_wrapper = cfg.optim_wrapper
            elif key == 'val_cfg' and isinstance(self._val_loop, dict):
                self._val_loop = cfg.val_cfg
            elif key == 'test_cfg' and isinstance(self._test_loop, dict):
                self._test_loop = cfg.test_cfg
        before, now, anew = (
            str(training_dtype(each)).replace('torch.', '') for each in (earlier, cfg, self._with_precision())
        )
        if now != before:
            self.logger.warning(f"The run changes from {before} to {now}, and keeps its optimiser's state")
        elif now != anew:
            self.logger.info(f'The run keeps its precision, {now}. --amp, --amp-dtype or --no-amp would change it.')

    def _skip_pretrained_weights(self) -> None:
        for module in self.model.modules():
            if isinstance(module, GVTBackbone):
                module._is_init = True  # its pretrained file may be long gone

    # Checkpoints

    def load_or_resume(self) -> None:
        """Training may start with new heads. Evaluation needs every tensor."""
        if not self._has_loaded and self._load_from:
            if self.is_training and self._resume:
                self.resume(self._load_from)
            else:
                self.load_checkpoint(self._load_from, strict=not self.is_training)
        if not self.is_training and not self._has_loaded:
            raise InputError('There is no checkpoint to evaluate: set load_from')
        if not self.is_training and self._partly_loaded:
            raise self._partly_loaded

    def resume(
        self,
        filename: str,
        resume_optimizer: bool = True,
        resume_param_scheduler: bool = True,
        map_location: MapLocation = 'default',
    ) -> None:
        """Restores the weights, the step and the seed, and if asked the optimiser and the schedule, at once.

        `map_location` makes no difference, since each tensor is copied to where its owner is.
        """
        if self._resume_point is None or self._resume_point.path != filename:
            self._prepare_to_resume(Saved(filename, read_checkpoint(filename)))
        saved, loop = self._resume_point, self.train_loop
        assert saved is not None
        self.optim_wrapper = self.build_optim_wrapper(self.optim_wrapper)
        self._resume_point = None
        self.scale_lr(self.optim_wrapper, self.auto_scale_lr)
        if self.param_schedulers is not None:
            self.param_schedulers = self.build_param_scheduler(self.param_schedulers)
        require_whole(unwrap(self.model), model_state(saved.checkpoint), saved.path)  # the plainer message comes first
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
        self._load_weights(Saved(filename, checkpoint), strict, revise_keys)
        if map_location == 'cpu' or callable(map_location):
            return checkpoint
        return apply_to(checkpoint, torch.is_tensor, lambda tensor: tensor.to(map_location))

    def _load_weights(self, saved: Saved, strict: bool, revise_keys: Sequence[tuple[str, str]]) -> None:
        self.call_hook('after_load_checkpoint', checkpoint=saved.checkpoint)
        state, model = model_state(saved.checkpoint, revise_keys), unwrap(self.model)
        misfit = None
        try:
            require_whole(model, state, saved.path)
        except CheckpointError as error:
            if strict:
                raise
            misfit = error
        load_state_dict(model, state, logger=self.logger)
        wanted = model.state_dict()
        self._loaded_keys = [key for key in wanted if key in state and state[key].shape == wanted[key].shape]
        self._has_loaded, self._partly_loaded, self.loaded_from = True, misfit, saved.path
        self.loaded_classes = dataset_meta_of(saved.checkpoint).get('classes') or () if strict else ()
        self._skip_pretrained_weights()
        self.logger.info(f'Loaded {saved.path} ({len(state)} tensors)')

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: object, **kwargs: object) -> None:
        """As mmengine's, but a kill or a full disk never leaves half a file."""
        if '://' in str(out_dir):  # object stores write whole objects or nothing
            return super().save_checkpoint(out_dir, filename, *args, **kwargs)
        try:
            with atomic(Path(out_dir, filename)) as partial:
                super().save_checkpoint(out_dir, partial.name, *args, **kwargs)
        except OSError as error:
            raise InputError(
                f'Cannot save {filename} in {out_dir}: {error}. Earlier checkpoints are intact.'
            ) from error
