"""`init_cfg=dict(type='Inherit')`: a backbone gets its weights from the run's own training images, before step 1."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple, cast

import torch
from mmengine.config import Config
from mmengine.dist import get_rank, get_world_size, is_main_process
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner, set_random_seed

from ..errors import CheckpointError, DownloadError, InputError
from ..mm.backbone import GVTBackbone, Inheritance
from ..mm.config.precision import inheriting_dtype, is_float32_throughout, training_dtype
from ..mm.config_nodes import backbones_in, dicts_in, type_name
from ..mm.data_digest import dataset_digest
from ..mm.distributed import from_main_process, local_main_first
from ..mm.engine.hooks.self_test import backbones_without_weights, report_self_test
from ..mm.model import unwrap
from ..network import GVT
from ..network.probes import probes_of_model
from ..ops.triton.probes import Probe
from ..utils import files
from ..utils.device import has_bfloat16
from ..version import __version__
from ..weights import read_checkpoint
from ..weights.load import load_state
from ..weights.locate import locate
from ..weights.read import state_dict_of
from ..weights.save import cpu_state_dict, save_weights
from .convert.hook import TeacherHook
from .datasets import crop_size, dataset_crops, first_images, without_masks
from .distiller import GVTDistiller
from .donor import checksum, default_donor
from .estimate import distilling_seconds, fit_seconds
from .probes import donor_probes
from .recipe import warm_start_recipe
from .student import Student
from .warm_start import BATCH_SIZE, run_warm_start

FOLDER = 'inherited'
_SHARE_OF_RUN = 0.15  # the pixels that the warm start trains on, as a share of the run's
_MIN_STEPS, _MAX_STEPS = 50, 5000  # fewer steps would not improve on the fit
_IMAGES_DIGESTED = 4096
_NORMALIZING_STEPS = ('LoadNormalizedImage', 'Normalize')
_OFFLINE_ADVICE = (
    'This config starts from weights that it inherits from that model. Either copy the file here and give it with '
    '--cfg-options model.backbone.init_cfg.donor=FILE, or start from random weights with --pretrained none.'
)


@HOOKS.register_module()
class InheritHook(Hook):
    """Makes the weights of a backbone with `init_cfg=dict(type='Inherit')`, unless it has loaded a checkpoint."""

    priority = 'VERY_LOW'  # after every check that could refuse the run
    _job: _Job | None = None  # from `estimate`, since planning reads the images

    @staticmethod
    def probes(cfg: Config) -> list[Probe]:
        """Returns the probes of the kernels' self-test that inheriting and a teacher add to those of the run."""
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
            network = Student.from_config(cfg, settings[0]).build()  # with all four stages
        probes = probes_of_model(network, distilling_dtype, training=True)
        return probes + donor_probes(student, settings[0]['init_cfg'].get('donor'), distilling_dtype)

    def before_run(self, runner: Runner) -> None:
        """Tells each backbone that its weights will come."""
        for module in runner.model.modules():
            if isinstance(module, GVTBackbone):
                module.has_inherit_hook = True

    def estimate(self, runner: Runner) -> dict[str, float]:
        """Returns the seconds of each phase that `before_train` has yet to do, for EtaHook."""
        if not (backbone := _waiting_backbone(runner)):
            return {}
        device = next(backbone.parameters()).device
        phases = dict(inheriting=fit_seconds(backbone.architecture.embed_dims, device))
        if isinstance(unwrap(runner.model), GVTDistiller):
            return phases
        if any(isinstance(hook, TeacherHook) for hook in runner.hooks):  # which makes the weights first
            return {}
        job = self._job = _job_of(runner, backbone)
        is_done, is_fitted = from_main_process(lambda: [files.is_output(path) for path in (job.path, job.progress)])
        if job.plan.steps:
            phases['distilling'] = distilling_seconds(job.student, job.plan.size, job.plan.steps, device)
        return {name: phases[name] for name in phases if not (is_done or (is_fitted and name == 'inheriting'))}

    def before_train(self, runner: Runner) -> None:
        """Makes or reuses the weights, and reseeds so that the run draws the same random numbers either way."""
        model, job, self._job = unwrap(runner.model), self._job, None
        if not (backbone := _waiting_backbone(runner)):
            return
        if isinstance(model, GVTDistiller):
            _inherit_into_distiller(runner, model)
        else:
            _inherit_into_backbone(runner, backbone, job or _job_of(runner, backbone))
        runner.set_randomness(**{**runner.cfg.get('randomness', {}), 'seed': runner.seed})


def _waiting_backbone(runner: Runner) -> GVTBackbone | None:
    """Returns the backbone that has yet to inherit, if there is one."""
    students = [module for module in runner.model.modules() if isinstance(module, GVTBackbone) and module.inheritance]
    if all(student.is_loaded for student in students):
        return None
    if not isinstance(unwrap(runner.model), GVTDistiller) and (len(students), len(_inheriting(runner.cfg))) != (1, 1):
        raise InputError('Only one backbone of a model can inherit. Make weights with `mmgvt inherit` instead.')
    return students[0]


def _inheriting(cfg: Config) -> list[dict]:
    return [each for each in backbones_in(cfg.model) if type_name(each.get('init_cfg')) == 'Inherit']


def _inherit_into_distiller(runner: Runner, model: GVTDistiller) -> None:
    if is_main_process():
        set_random_seed(runner.seed)
        model.inherit(dataset_crops(runner.train_dataloader, model.size, reverse_channels=False))
    model.load_state_dict(from_main_process(lambda: cpu_state_dict(model)))


def _inherit_into_backbone(runner: Runner, backbone: GVTBackbone, job: _Job) -> None:
    if not from_main_process(lambda: files.is_output(job.path)):
        _make_weights(runner, job)
    state = from_main_process(lambda: state_dict_of(read_checkpoint(job.path)))
    runner.logger.info(load_state(backbone, state, str(job.path)))


class _Plan(NamedTuple):
    """A warm start's crop size and steps, and a digest of everything that its weights depend on."""

    size: int
    steps: int
    key: str


class _Job(NamedTuple):
    """What makes a backbone's weights, and the files of the result and of the progress towards it."""

    student: Student
    donor: str
    plan: _Plan
    path: Path
    progress: Path


def _job_of(runner: Runner, backbone: GVTBackbone) -> _Job:
    inheritance = cast(Inheritance, backbone.inheritance)
    student = Student.from_config(runner.cfg, _inheriting(runner.cfg)[0])
    donor = inheritance.donor or default_donor(backbone.architecture)
    plan = from_main_process(lambda: _plan_warm_start(runner, student, donor, inheritance))
    path = Path(runner.work_dir, FOLDER, f'backbone-{plan.key}.pth')
    return _Job(student, donor, plan, path, path.with_name(f'progress-{path.name}'))


def _plan_warm_start(runner: Runner, student: Student, donor: str, inheritance: Inheritance) -> _Plan:
    """Returns the plan that suits the run's images and length. It reseeds the random numbers."""
    cfg, dataset = runner.cfg, runner.train_dataloader.dataset
    set_random_seed(0)  # a pipeline may resize at random, and a run without a seed must find the same plan again
    images = first_images(dataset)
    size = inheritance.size or crop_size(images)
    pixels = runner.max_iters * cfg.train_dataloader.get('batch_size', 1) * max(image[0].numel() for image in images)
    steps = min(_MAX_STEPS, round(_SHARE_OF_RUN * pixels / (BATCH_SIZE * size**2)))
    steps = (steps if steps >= _MIN_STEPS else 0) if inheritance.steps is None else inheritance.steps

    is_local = os.path.exists(os.path.expanduser(donor))
    inputs = dict(  # files count by their content, so that a moved folder has the same key
        student=student,
        donor=hashlib.sha256(locate(donor).read_bytes()).hexdigest() if is_local else donor,
        data=dataset_digest(without_masks(dataset), max_samples=_IMAGES_DIGESTED),
        pixels=None if hasattr(dataset, 'get_data_info') else checksum(images),  # for a dataset that names no files
        pipelines=[node['pipeline'] for node in dicts_in(cfg.train_dataloader.dataset) if 'pipeline' in node],
        size=size,
        distillation=steps and [steps, get_world_size(), is_float32_throughout(cfg), warm_start_recipe()],
        seed=cfg.get('randomness', {}).get('seed'),  # not `runner.seed`, which a run without a seed draws anew
        version=__version__,
    )
    digest = hashlib.sha256(json.dumps(inputs, sort_keys=True, default=repr).encode())
    return _Plan(size, steps, digest.hexdigest()[:16])


def _make_weights(runner: Runner, job: _Job) -> None:
    student, donor, plan, path, progress = job
    try:
        local_main_first(lambda: locate(donor))
    except DownloadError as error:
        raise CheckpointError(f'{error} {_OFFLINE_ADVICE}') from error
    runner.logger.info(f'The backbone inherits from {donor}, whose licence may apply. --pretrained none skips this.')
    set_random_seed(runner.seed + get_rank())
    is_normalized = student.backbone.get('in_channels', 3) != 3 or any(
        type_name(step) in _NORMALIZING_STEPS for step in dicts_in(runner.cfg.train_dataloader.dataset)
    )
    model = GVTDistiller(
        backbone=dict(student.backbone, type='GVTBackbone', drop_path_rate=0.0),
        teacher=dict(weights=donor, size=plan.size),
        mean=student.mean,
        std=student.std,
        bgr=student.bgr and not is_normalized,
        shares_input=is_normalized,
    ).to(device := next(runner.model.parameters()).device)
    model.allow_bfloat16 = not is_float32_throughout(runner.cfg)
    if plan.steps and model.allow_bfloat16 and has_bfloat16(device):
        probes = probes_of_model(model, torch.bfloat16, training=True)
        probes += probes_of_model(model.teacher, torch.bfloat16, training=False)
        report_self_test(runner, probes, torch.bfloat16)
    crops = dataset_crops(runner.train_dataloader, plan.size, reverse_channels=not is_normalized)  # toolboxes load BGR
    run_warm_start(model, crops, plan.steps, progress, runner.logger.info)
    if is_main_process():
        save_weights(model.backbone, path)
        files.remove_output(progress)
