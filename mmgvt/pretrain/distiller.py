"""The model, the hook and the metric of distillation. They need mmengine, and no toolbox."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Callable, Sequence

import torch
import torch.nn.functional as F
from mmengine.dist import all_reduce
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.registry import HOOKS, METRICS, MODELS
from mmengine.runner import Runner
from torch import Tensor, nn

from ..errors import CheckpointError, InputError
from ..mm.model import unwrap
from ..utils.device import has_bfloat16
from .crops import CropSource
from .datasets import NO_LABEL
from .donor import Donor
from .inherit import crops_needed, fit_to_donor
from .normalizer import Normalizer
from .regression import agreement, floored_std
from .teacher import Teacher
from .top1 import IMAGENET_CLASSES


class Standardizer(nn.Module):
    """Gives each channel of (B, H, W, C) maps mean 0 and variance 1, as measured on the first training batches."""

    BATCHES = 100
    moments: Tensor
    batches: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer('moments', torch.zeros(2, channels))
        self.register_buffer('batches', torch.tensor(0))
        self._known_batches: int | None = None  # a copy on the host, since reading the buffer would stop the GPU

    def _load_from_state_dict(self, *args: object) -> None:
        super()._load_from_state_dict(*args)  # type: ignore[arg-type]
        self._known_batches = None

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        if self._known_batches is None:
            self._known_batches = int(self.batches)
        if self.training and self._known_batches < self.BATCHES:
            variance, mean = torch.var_mean(x, (0, 1, 2), correction=0)
            moments = torch.stack([mean, variance + mean.square()])
            all_reduce(moments, 'mean')
            self.batches += 1
            self._known_batches += 1
            self.moments += (moments - self.moments) / self.batches
        return (x - self.moments[0]) / self._std()

    def _std(self) -> Tensor:
        return floored_std((self.moments[1] - self.moments[0].square()).clamp(min=0))

    def unstandardize(self, x: Tensor) -> Tensor:
        return x * self._std() + self.moments[0]

    def set_statistics(self, mean: Tensor, variance: Tensor) -> None:
        """Sets the statistics, so that no training batch changes them."""
        self.moments[:] = torch.stack([mean, variance + mean.square()])
        self.batches.fill_(self.BATCHES)
        self._known_batches = None


@MODELS.register_module()
class GVTDistiller(BaseModel):
    """Trains `backbone` so that a linear map of each of its outputs gives the teacher's, channels standardised.

    The inputs are RGB pixels from 0 to 255. The teacher normalises them as it was trained to. The backbone's input is
    normalised as in the model that will use it: by `mean` and `std`, after reversing the channels if `bgr`.

    Args:
        backbone: A GVTBackbone's settings.
        teacher: The crops' `size`, and either a timm model's `name` with optional `weights`, or for a donor only its
            `weights`. With neither, the teacher is the backbone's default donor.
        shares_input: For images that are not RGB bytes: the donor then takes the same input as the backbone.
    """

    teacher: Teacher | Donor

    def __init__(
        self,
        backbone: dict,
        teacher: dict,
        mean: Sequence[float],
        std: Sequence[float],
        bgr: bool = False,
        shares_input: bool = False,
    ) -> None:
        super().__init__()
        self.backbone = MODELS.build(backbone)
        if len(self.backbone.out_indices) != 4 or (self.backbone.in_channels != 3 and not shares_input):
            raise InputError('Distillation needs a backbone with in_channels=3 and all four out_indices')
        self.normalize, self.size = Normalizer(mean, std, bgr), teacher['size']
        if teacher.get('name'):
            model: Teacher | Donor = Teacher(**teacher)
        else:
            shared = dict(in_channels=self.backbone.in_channels, normalizer=self.normalize) if shares_input else {}
            model = Donor.for_student(self.backbone.architecture, teacher.get('weights'), **shared)
        if self.backbone.inheritance and not isinstance(model, Donor):
            raise InputError(f'{model.source} cannot be a donor. Start from random weights, with --pretrained none.')
        object.__setattr__(self, 'teacher', model)  # not as a submodule: it is not trained, wrapped or saved
        widths = model.channels
        self.projections = nn.ModuleList(map(nn.Linear, self.backbone.out_channels, widths))
        self.standardisers: Any = nn.ModuleList(map(Standardizer, widths))  # checkpoints have this spelling
        self.stages_in_loss = len(widths)
        self.allow_bfloat16 = True  # on a GPU, unasked; --no-amp clears it
        self.backbone.donor = model.credit
        self._register_state_dict_hook(_record_teacher)

    def inherit(self, crops: CropSource) -> None:
        """Fits the backbone and the projections to the teacher, which must be a donor."""
        assert isinstance(self.teacher, Donor)
        counts, was_training = crops_needed(self.backbone.architecture, self.size), self.training
        readouts = fit_to_donor(self.backbone, self.normalize, self.teacher, crops, counts)
        for readout, project, standardize in zip(readouts, self.projections, self.standardisers):
            project.load_state_dict(readout.predict._asdict())
            standardize.set_statistics(readout.mean, readout.variance)
        self.train(was_training)

    def classify(self, pixels: Tensor, last: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """Returns the logits of the teacher's classifier, for the student's last map and for the teacher's.

        `last` is the last stage's prediction and target, if they have been computed already.
        """
        last = last or self._predictions_and_targets(pixels, self.backbone(self.normalize(pixels)))[-1]
        student_map, teacher_map = (self.standardisers[-1].unstandardize(x).permute(0, 3, 1, 2) for x in last)
        return self.teacher.classify(pixels, student_map), self.teacher.classify(pixels, teacher_map)

    def _apply(self, function: Callable[[Tensor], Tensor], *args: bool, **kwargs: bool) -> GVTDistiller:
        self.teacher._apply(function, *args, **kwargs)
        return super()._apply(function, *args, **kwargs)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, metadata: dict[str, str], *rest: object
    ) -> None:
        """Refuses a checkpoint of another teacher. Its shapes may fit, as those of ConvNeXt-T and Swin-T do."""
        if metadata.get('teacher', self.teacher.identity) != self.teacher.identity:
            raise CheckpointError(
                f'The checkpoint was taught by {metadata["teacher"]}, not {self.teacher.identity}. '
                'To change the teacher, start a new run from it with --pretrained.'
            )
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def _predictions_and_targets(self, pixels: Tensor, maps: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Returns each stage's prediction and target, both (B, H, W, C)."""
        # A GPU's teacher runs in half precision even if its student does not. On most CPUs that would be slower.
        in_half = self.allow_bfloat16 and has_bfloat16(pixels.device) and not torch.is_autocast_enabled()
        with torch.no_grad(), torch.autocast('cuda', torch.bfloat16) if in_half else nullcontext():
            targets = self.teacher(pixels)
        pairs = []
        for student_map, teacher_map, project, standardize in zip(maps, targets, self.projections, self.standardisers):
            if teacher_map.shape[2:] != student_map.shape[2:]:  # a teacher that pads or rounds in another way
                teacher_map = F.interpolate(teacher_map.float(), student_map.shape[2:], mode='bilinear')
            prediction = project(student_map.permute(0, 2, 3, 1)).float()
            pairs.append((prediction, standardize(teacher_map.permute(0, 2, 3, 1))))
        return pairs

    def forward(
        self, inputs: Tensor, data_samples: None = None, mode: str = 'tensor', labels: Tensor | None = None
    ) -> Sequence[Tensor] | dict[str, Tensor] | list[dict[str, object]]:
        """Returns the student's maps, or with mode='loss' each stage's loss, or with 'predict' each image's scores."""
        maps = self.backbone(self.normalize(inputs))
        if mode == 'tensor':
            return maps
        pairs = self._predictions_and_targets(inputs, maps)
        if mode == 'loss':
            taught = pairs[: self.stages_in_loss]
            return {f'loss_stage{stage}': F.mse_loss(*pair) for stage, pair in enumerate(taught, 1)}
        losses = torch.stack([F.mse_loss(*pair, reduction='none').mean((1, 2, 3)) for pair in pairs], 1)
        cosines = torch.stack([agreement(*pair) for pair in pairs], 1)
        scores: list[dict[str, object]] = [dict(losses=a, cosines=b) for a, b in zip(losses.tolist(), cosines.tolist())]
        if labels is not None and self.teacher.classes == IMAGENET_CLASSES and (labels != NO_LABEL).any():
            predicted = torch.stack(self.classify(inputs, pairs[-1]), 1).argmax(2)
            for score, correct, label in zip(scores, (predicted == labels[:, None]).tolist(), labels.tolist()):
                score.update({} if label == NO_LABEL else dict(correct=correct))
        return scores


def _record_teacher(model: GVTDistiller, state: object, prefix: str, metadata: dict[str, str]) -> None:
    metadata['teacher'] = model.teacher.identity


@HOOKS.register_module()
class StageByStageHook(Hook):
    """Teaches the first stage alone, and one more after each `share` of the run. Work folders of format 1 name it."""

    def __init__(self, share: float) -> None:
        self.share = share

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: object = None) -> None:
        unwrap(runner.model).stages_in_loss = 1 + int(runner.iter / runner.max_iters / self.share)


@METRICS.register_module()
class FeatureAgreement(BaseMetric):
    """Scores the mean cosine between predicted tokens and the teacher's: 1 for a perfect copy, 0 for a constant."""

    default_prefix = 'held_out'

    def process(self, data_batch: object, data_samples: Sequence[dict]) -> None:
        self.results.extend(data_samples)

    def compute_metrics(self, results: list[dict]) -> dict[str, float]:
        """Returns the agreement overall and by stage, the loss, and top-1 if there were labels."""
        losses, cosines = (torch.tensor([result[key] for result in results]).mean(0) for key in ('losses', 'cosines'))
        stages = {f'stage{stage}': cosine for stage, cosine in enumerate(cosines.tolist(), 1)}
        # The loss is named `mse`, since mmengine would log anything called a loss as the mean of past validations.
        metrics = dict(agreement=cosines.mean().item(), **stages, mse=losses.sum().item())
        if correct := [result['correct'] for result in results if 'correct' in result]:
            metrics['top1'], metrics['teacher_top1'] = (100 * torch.tensor(correct).float().mean(0)).tolist()
        return metrics
