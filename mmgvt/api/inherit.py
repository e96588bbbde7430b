"""`mmgvt inherit` as a function. With a preset for a student, it needs only torch."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, NamedTuple

import torch
from torch import Tensor

from ..data.splits.duplicates import without_likely_duplicates
from ..data.unlabelled import list_images
from ..errors import InputError
from ..pretrain.crops import folder_crops, load_center_crops
from ..pretrain.donor import Donor
from ..pretrain.inherit import crops_needed, fit_to_donor
from ..pretrain.normalizer import Normalizer
from ..pretrain.student import Student
from ..pretrain.teacher import check_size
from ..pretrain.top1 import Top1, labelled_images, require_classifier, score_top1
from ..utils import files
from ..utils.device import unusable_gpu_reason
from ..weights.formats import require_safetensors
from ..weights.save import WEIGHTS, save_weights

_MIN_IMAGES = 8
_HELD_OUT_ONE_IN, _MAX_HELD_OUT = 10, 16
_MAX_EFFORT = 16


class Inherited(NamedTuple):
    """The weights' file, their donor, each stage's agreement on images that were not fitted on, and top-1 if asked."""

    path: Path
    donor: str
    agreement: list[float]
    top1: Top1 | None


def inherit(
    images: str | Path,
    *,
    out: str | Path,
    student: str | Path = 'tiny',
    donor: str | Path | None = None,
    settings: Mapping[str, object] | None = None,
    size: int = 224,
    effort: float = 1.0,
    top1: str | Path | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
) -> Inherited:
    """Fits a GVT to a pretrained Swin or NAT on the training images of the folder `images`.

    `settings` is `--set`, and each other argument is the flag of its name.
    """
    check_size(size)
    if not 0 < effort <= _MAX_EFFORT:
        raise InputError(f'--effort must be above 0 and at most {_MAX_EFFORT}, got {effort}')
    if device is None and (reason := unusable_gpu_reason()):
        raise InputError(reason)
    device, target = device or ('cuda' if torch.cuda.is_available() else 'cpu'), Path(out).expanduser()
    files.require_writable([target], WEIGHTS)
    if target.suffix == '.safetensors':
        require_safetensors()
    spec = Student.from_name(str(student), settings)
    if spec.backbone.get('in_channels', 3) != 3:
        raise InputError('`mmgvt inherit` reads colour images. For others, use `mmgvt train --pretrained inherit`.')
    architecture, labels = spec.architecture(), labelled_images(top1) if top1 else None
    fitted_on, held_out = _split_images(images)
    teacher = Donor.for_student(architecture, str(donor) if donor else None).to(device)
    if labels:
        require_classifier(teacher.classes, teacher.source)

    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        network, normalize = spec.build().to(device), Normalizer(spec.mean, spec.std, spec.bgr).to(device)
        counts = crops_needed(architecture, size, effort)
        readouts = fit_to_donor(network, normalize, teacher, folder_crops(fitted_on, size), counts)
        save_weights(network, target)

        def agreements(pixels: Tensor) -> Tensor:
            maps = zip(readouts, network(normalize(pixels)), teacher(pixels))
            return torch.cat([readout.agreement(*pair) for readout, *pair in maps])

        def classify(pixels: Tensor) -> tuple[Tensor, Tensor]:
            predicted = readouts[-1].predict_teacher_map(network(normalize(pixels))[-1])
            return teacher.classify(pixels, predicted), teacher.classify(pixels, teacher(pixels)[-1])

        agreement = torch.stack([agreements(load_center_crops([path], size)) for path in held_out]).mean(0).tolist()
    return Inherited(target, teacher.credit, agreement, score_top1(classify, labels, size) if labels else None)


def _split_images(folder: str | Path) -> tuple[list[Path], list[Path]]:
    """Returns the training images to fit on, and a few others to score on. Validation images are in neither list."""
    splits = list_images(folder)
    images = splits['train']
    if len(images) < _MIN_IMAGES:
        raise InputError(
            f'Inheriting needs {_MIN_IMAGES} training images, and {folder} has {len(images)} '
            'once validation and test images are left out. Any photographs serve, though ones like yours are best.'
        )
    images = without_likely_duplicates(images, splits['val'])
    held_out = images[:: max(_HELD_OUT_ONE_IN, len(images) // _MAX_HELD_OUT)][:_MAX_HELD_OUT]
    return [image for image in images if image not in held_out], held_out
