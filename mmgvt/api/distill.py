"""`distill`: fills in the shipped distillation config, and trains it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import is_main_process

from ..mm.config import Overrides, load_config
from ..mm.config.precision import is_float32_throughout
from ..mm.config.start import RANDOM
from ..mm.config_nodes import dicts_in, type_name
from ..mm.model import build_model
from ..pretrain.recipe import DISTILL_CONFIG
from ..pretrain.student import Student
from ..pretrain.teacher import check_size, timm_settings
from ..pretrain.top1 import Top1, labelled_images, require_classifier, score_top1
from .train import train

_LR_KEY, _RANDOM_START_LR = 'optim_wrapper.optimizer.lr', 2e-3  # higher, with no inherited weights to harm
_DONOR_NAME = re.compile(r'swin_(tiny|small|base|large)_patch4_')  # timm's Swins that can be donors


class Distilled(NamedTuple):
    work_dir: Path
    checkpoint: Path | None  # the last one
    top1: Top1 | None  # if asked for


def distill(
    images: str | Path,
    *,
    teacher: str | None = None,
    teacher_weights: str | Path | None = None,
    student: str | Path = 'tiny',
    settings: Overrides = None,
    size: int | None = None,
    top1: str | Path | None = None,
    cfg_options: Overrides = None,
    **training: Any,
) -> Distilled:
    """Trains a GVT to copy a pretrained model's feature maps on the folder `images`.

    `settings` is `--set`, `training` goes to `train`, and each other argument is the flag of its name.
    """
    cfg, spec = load_config(DISTILL_CONFIG, cfg_options), Student.from_name(str(student), settings)
    given = dict(name=teacher, weights=teacher_weights and str(teacher_weights), size=size)
    cfg.model.teacher.update({key: value for key, value in given.items() if value})
    cfg.model.update(spec._asdict())
    cfg.merge_from_dict(dict(cfg_options or {}))  # again, so that they have the last word
    # Mistakes fail here, and not after every image has been read.
    check_size(cfg.model.teacher.size)
    spec.architecture()
    labels = labelled_images(top1) if top1 else None
    if cfg.model.teacher.name:
        _use_donor_if_swin(cfg)
    if labels:
        built = build_model(cfg).teacher
        require_classifier(built.classes, built.source)
    if (cfg.model.teacher.name and not training.get('pretrained')) or training.get('pretrained') == RANDOM:
        cfg.merge_from_dict({_LR_KEY: (cfg_options or {}).get(_LR_KEY, _RANDOM_START_LR)})
    for step in dicts_in(cfg):
        if type_name(step) == 'LoadSquareCrop':
            step['size'] = cfg.model.teacher.size
    options = {**({'model.teacher.size': size} if size else {}), **(cfg_options or {})}
    run = train(cfg, cfg_options=options, data=images, **training)
    if not (labels and run.checkpoint and is_main_process()):
        return Distilled(*run, None)
    model = build_model(cfg, run.checkpoint).to(get_device())
    model.allow_bfloat16 = not is_float32_throughout(load_config(run.work_dir))
    return Distilled(*run, score_top1(model.classify, labels, model.size))


def _use_donor_if_swin(cfg: Config) -> None:
    """Replaces a timm Swin teacher by a donor with the same weights, so that the student can inherit from it."""
    teacher = cfg.model.teacher
    settings = timm_settings(teacher.name)
    if _DONOR_NAME.match(teacher.name) and (teacher.weights or settings.hf_hub_id):
        teacher.update(name=None, weights=teacher.weights or f'hf-hub:{settings.hf_hub_id}')
