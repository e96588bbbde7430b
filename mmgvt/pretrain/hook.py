"""`init_cfg=dict(type='Inherit')`: a backbone gets its weights from the run's own training images, before step 1."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import cast

import torch
from mmengine.config import Config
from mmengine.dist import broadcast_object_list, get_rank, is_main_process
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner, set_random_seed

from ..errors import CheckpointError, DownloadError, InputError
from ..mm.backbone import GVTBackbone, Inheritance
from ..mm.config.precision import inheriting_dtype, is_float32_throughout, training_dtype
from ..mm.config_nodes import backbones_in, dicts_in, type_name
from ..mm.distributed import barrier, local_main_first
from ..mm.engine.hooks.self_test import backbones_without_weights, report_self_test
from ..mm.model import unwrap
from ..network import GVT
from ..network.probes import probes_of_model
from ..ops.triton.probes import Probe
from ..utils import files
from ..utils.device import has_bfloat16
from ..weights import read_checkpoint
from ..weights.load import load_state
from ..weights.locate import locate
from ..weights.publish import save_weights, state_on_the_cpu
from ..weights.read import StateDict, state_dict_of
from .crops import DatasetCrops
from .distiller import GVTDistiller
from .donor import default_donor
from .probes import donor_probes
from .student import Student
from .teacher import STRIDES
from .warm_start import BATCH, inherit_and_distil

FOLDER = 'inherited'
LARGEST_CROP, _SMALLEST_CROP = 224, 64
SHARE_OF_THE_RUN = 0.15  # of the pixels that the run will train on, which distillation adds
FEWEST_STEPS, MOST_STEPS = 50, 5000  # fewer would gain nothing on the fit
_IMAGES_MEASURED = 8
_NORMALISING_STEPS = ('LoadNormalizedImage', 'Normalize')
_WAYS_ON = (
    'This config starts from weights that it inherits from that model. Either copy the file here and give it with '
    '--cfg-options model.backbone.init_cfg.donor=FILE, or start from random weights with --pretrained none.'
)


@HOOKS.register_module()
class InheritHook(Hook):
    """`GVTRunner` adds it to every run. It does nothing in one that resumes, or whose backbone has been loaded."""

    priority = 'VERY_LOW'  # after every check that could refuse the run

    @staticmethod
    def probes(cfg: Config) -> list[Probe]:
        """The probes of the kernels' self-test that inheriting and a teacher will need, beside the run's own."""
        networks, settings = backbones_without_weights(cfg), backbones_in(cfg.get('model'))
        if len(networks) != 1 or len(settings) != 1 or is_float32_throughout(cfg):
            return []
        student = cast(GVT, networks[0]).architecture
        if type_name(cfg.model) == 'GVTDistiller':
            teacher, dtype = cfg.model.get('teacher', {}), training_dtype(cfg)
            teaching_dtype = torch.bfloat16 if dtype == torch.float32 else dtype
            return [] if teacher.get('name') else donor_probes(student, teacher.get('weights'), teaching_dtype)
        if (distilling_dtype := inheriting_dtype(cfg)) is None:
            return []
        with torch.device('meta'):
            whole = Student.of(cfg, settings[0]).build()  # with all four stages
        donor = settings[0]['init_cfg'].get('donor')
        return probes_of_model(whole, distilling_dtype, training=True) + donor_probes(student, donor, distilling_dtype)

    def before_run(self, runner: Runner) -> None:
        """Tells each backbone that its weights will come, and a distiller whether it must keep to float32."""
        for module in runner.model.modules():
            if isinstance(module, GVTBackbone):
                module.has_runner = True
            elif isinstance(module, GVTDistiller):
                module.may_use_half = not is_float32_throughout(runner.cfg)

    def before_train(self, runner: Runner) -> None:
        """Afterwards, the run draws the same random numbers whether the weights were made or found."""
        model = unwrap(runner.model)
        heirs = [module for module in model.modules() if isinstance(module, GVTBackbone) and module.inheritance]
        if all(heir.is_loaded for heir in heirs):
            return
        set_random_seed(runner.seed + get_rank())
        if isinstance(model, GVTDistiller):
            _start_distiller(runner, model)
        else:
            settings = [each for each in backbones_in(runner.cfg.model) if type_name(each.get('init_cfg')) == 'Inherit']
            if len(settings) != 1 or len(heirs) != 1:
                raise InputError('Only one backbone of a model can inherit. Make weights with `mmgvt inherit` instead.')
            _start_backbone(runner, heirs[0], Student.of(runner.cfg, settings[0]))
        runner.set_randomness(**{**runner.cfg.get('randomness', {}), 'seed': runner.seed})


def _from_rank_0(state: StateDict | None) -> StateDict:
    barrier()
    shared = [state]
    broadcast_object_list(shared)
    return cast(StateDict, shared[0])


def _start_distiller(runner: Runner, model: GVTDistiller) -> None:
    if is_main_process():
        model.inherit(DatasetCrops(runner.train_dataloader, model.size, reverse_channels=False))
    state = _from_rank_0(state_on_the_cpu(model) if is_main_process() else None)
    model.load_state_dict(state)


def _plan(runner: Runner, inheritance: Inheritance) -> tuple[int, int]:
    """The crops' side and the steps of distillation, which follow the run's own images and length."""
    loader = runner.train_dataloader
    shapes = [loader.dataset[index]['inputs'].shape[1:] for index in range(min(_IMAGES_MEASURED, len(loader.dataset)))]
    shortest = sorted(map(min, shapes))[len(shapes) // 2]
    size = inheritance.size or min(LARGEST_CROP, max(_SMALLEST_CROP, round(shortest / STRIDES[-1]) * STRIDES[-1]))
    pixels = runner.max_iters * runner.cfg.train_dataloader.get('batch_size', 1) * max(map(torch.Size.numel, shapes))
    steps = min(MOST_STEPS, round(SHARE_OF_THE_RUN * pixels / (BATCH * size**2)))
    steps = steps if steps >= FEWEST_STEPS else 0
    return size, steps if inheritance.steps is None else inheritance.steps


def _start_backbone(runner: Runner, backbone: GVTBackbone, student: Student) -> None:
    assert backbone.inheritance is not None
    donor = backbone.inheritance.donor or default_donor(backbone.architecture)
    dataset = runner.cfg.train_dataloader.dataset
    # The name changes with the model and the data, so that no run takes weights which were fitted on other images.
    recipe = repr([student, backbone.inheritance, dataset, len(runner.train_dataloader.dataset), runner.max_iters])
    path = Path(runner.work_dir, FOLDER, f'backbone-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}.pth')
    shared = [(files.is_ours(path), *_plan(runner, backbone.inheritance)) if is_main_process() else (False, 0, 0)]
    broadcast_object_list(shared)
    is_made, size, steps = shared[0]
    if not is_made:
        try:
            local_main_first(lambda: locate(donor))
        except DownloadError as error:
            raise CheckpointError(f'{error} {_WAYS_ON}') from error
        runner.logger.info(
            f'The backbone inherits from {donor}, whose licence may apply. --pretrained none skips this.'
        )
        is_normalised = backbone.in_channels != 3 or any(
            type_name(step) in _NORMALISING_STEPS for step in dicts_in(dataset)
        )
        model = GVTDistiller(
            backbone=dict(student.backbone, type='GVTBackbone', drop_path_rate=0.0),
            teacher=dict(weights=donor, size=size),
            mean=student.mean,
            std=student.std,
            bgr=student.bgr and not is_normalised,
            shares_input=is_normalised,
        ).to(device := next(backbone.parameters()).device)
        model.may_use_half = not is_float32_throughout(runner.cfg)
        if steps and model.may_use_half and has_bfloat16(device):
            probes = probes_of_model(model, torch.bfloat16, training=True)
            probes += probes_of_model(model.teacher, torch.bfloat16, training=False)
            report_self_test(runner, probes, torch.bfloat16)
        crops = DatasetCrops(runner.train_dataloader, size, reverse_channels=not is_normalised)  # toolboxes load BGR
        progress = path.with_name(f'progress-{path.name}')
        inherit_and_distil(model, crops, steps, progress, runner.logger.info)
        if is_main_process():
            save_weights(model.backbone, path)
            files.remove_output(progress)
    state = _from_rank_0(state_dict_of(read_checkpoint(path)) if is_main_process() else None)
    runner.logger.info(load_state(backbone, state, str(path)))
