"""The model, the hook and the metric of distillation. They need mmengine, and no toolbox."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Callable, List, Sequence, cast

import torch
import torch.nn.functional as F
from mmengine.dist import all_reduce
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.optim import DefaultOptimWrapperConstructor, OptimWrapper
from mmengine.registry import HOOKS, METRICS, MODELS, OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS
from mmengine.runner import Runner
from torch import Tensor, nn

from ..errors import CheckpointError, InputError
from ..mm.model import unwrap
from ..utils.device import has_bfloat16
from .crops import NO_LABEL
from .donor import Donor
from .inherit import Crops, crops_needed, fit_to_donor
from .muon import Muon, parameter_groups
from .normalizer import Normaliser
from .read_out import agreement, deviation_of
from .teacher import Teacher
from .top1 import IMAGENET_CLASSES


class Standardiser(nn.Module):
    """Gives each channel of (B, H, W, C) maps mean 0 and variance 1, by the first training batches of all ranks."""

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
        """In training, the first batches also update the statistics."""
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
        return (x - self.moments[0]) / self._deviation()

    def _deviation(self) -> Tensor:
        return deviation_of((self.moments[1] - self.moments[0].square()).clamp(min=0))

    def undo(self, x: Tensor) -> Tensor:
        """The maps that standardise to `x`."""
        return x * self._deviation() + self.moments[0]

    def fix(self, mean: Tensor, variance: Tensor) -> None:
        """Takes these statistics, and gathers no more."""
        self.moments[:] = torch.stack([mean, variance + mean.square()])
        self.batches.fill_(self.BATCHES)
        self._known_batches = None


@MODELS.register_module()
class GVTDistiller(BaseModel):
    """Trains `backbone` so that a linear map of each of its outputs gives the teacher's, channels standardised.

    The inputs are RGB pixels from 0 to 255. The teacher normalises them in its own way, and the backbone as the model
    that it is meant for will: by `mean` and `std`, after reversing the channels if `bgr`.

    Args:
        backbone: A GVTBackbone's settings.
        teacher: The crops' `size`, and either a timm model's `name` with optional `weights`, or for a donor only its
            `weights`. With neither, it is the backbone's default donor.
        shares_input: For images that are not RGB bytes: a donor then takes the backbone's own input.
    """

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
        self.normalise, self.size = Normaliser(mean, std, bgr), teacher['size']
        if teacher.get('name'):
            built: Teacher | Donor = Teacher(**teacher)
        else:
            same = dict(in_channels=self.backbone.in_channels, normalizer=self.normalise) if shares_input else {}
            built = Donor.suiting(self.backbone.architecture, teacher.get('weights'), **same)
        if self.backbone.inheritance and not isinstance(built, Donor):
            raise InputError(f'{built.source} cannot be a donor. Start from random weights, with --pretrained none.')
        self._teacher = (built,)  # no submodule: it is not trained, wrapped or saved
        widths = self.teacher.channels
        self.projections = nn.ModuleList(map(nn.Linear, self.backbone.out_channels, widths))
        self.standardisers = nn.ModuleList(map(Standardiser, widths))
        self.taught = len(widths)  # how many stages the loss covers
        self.may_use_half = True  # on a GPU, unasked; --no-amp clears it
        self.backbone.donor = built.credit
        self._register_state_dict_hook(_name_the_teacher)

    @property
    def teacher(self) -> Teacher | Donor:
        """The fixed model that gives the targets."""
        return self._teacher[0]

    def _standardisers(self) -> list[Standardiser]:
        return cast(List[Standardiser], list(self.standardisers))

    def inherit(self, crops: Crops) -> None:
        """Fits the backbone and the projections to the teacher, which must be a donor."""
        assert isinstance(self.teacher, Donor)
        counts, was_training = crops_needed(self.backbone.architecture, self.size), self.training
        read_outs = fit_to_donor(self.backbone, self.normalise, self.teacher, crops, counts)
        for read_out, project, standardise in zip(read_outs, self.projections, self._standardisers()):
            project.load_state_dict(read_out.predict._asdict())
            standardise.fix(read_out.mean, read_out.variance)
        self.train(was_training)

    def classify(self, pixels: Tensor, last: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """The logits of the teacher's classifier, from the student's last map and from the teacher's own.

        `last` is the last of `_pairs`, if it has been computed.
        """
        last = last or self._pairs(pixels, self.backbone(self.normalise(pixels)))[-1]
        ours, theirs = (self._standardisers()[-1].undo(x).permute(0, 3, 1, 2) for x in last)
        return self.teacher.classify(pixels, ours), self.teacher.classify(pixels, theirs)

    def _apply(self, function: Callable[[Tensor], Tensor], *args: bool, **kwargs: bool) -> GVTDistiller:
        self.teacher._apply(function, *args, **kwargs)
        return super()._apply(function, *args, **kwargs)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, metadata: dict[str, str], *rest: object
    ) -> None:
        """Teachers of equal widths, such as ConvNeXt-T and Swin-T, would otherwise pass for each other."""
        if metadata.get('teacher', self.teacher.identity) != self.teacher.identity:
            raise CheckpointError(
                f'The checkpoint was taught by {metadata["teacher"]}, not {self.teacher.identity}. '
                'To change the teacher, start a new run from it with --pretrained.'
            )
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def _pairs(self, pixels: Tensor, maps: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Per stage, the prediction and its target, both (B, H, W, C)."""
        # A GPU's teacher runs in half precision even if its student does not. On most CPUs that would be slower.
        in_half = self.may_use_half and has_bfloat16(pixels.device) and not torch.is_autocast_enabled()
        with torch.no_grad(), torch.autocast('cuda', torch.bfloat16) if in_half else nullcontext():
            targets = self.teacher(pixels)
        pairs = []
        for ours, theirs, project, standardise in zip(maps, targets, self.projections, self.standardisers):
            if theirs.shape[2:] != ours.shape[2:]:  # a teacher that pads or rounds in another way
                theirs = F.interpolate(theirs.float(), ours.shape[2:], mode='bilinear')
            pairs.append((project(ours.permute(0, 2, 3, 1)).float(), standardise(theirs.permute(0, 2, 3, 1))))
        return pairs

    def forward(
        self, inputs: Tensor, data_samples: None = None, mode: str = 'tensor', labels: Tensor | None = None
    ) -> Sequence[Tensor] | dict[str, Tensor] | list[dict[str, object]]:
        """The student's maps; with mode='loss' each taught stage's loss; with mode='predict' each image's scores."""
        maps = self.backbone(self.normalise(inputs))
        if mode == 'tensor':
            return maps
        pairs = self._pairs(inputs, maps)
        if mode == 'loss':
            return {f'loss_stage{stage}': F.mse_loss(*pair) for stage, pair in enumerate(pairs[: self.taught], 1)}
        losses = torch.stack([(ours - theirs).square().mean((1, 2, 3)) for ours, theirs in pairs], 1)
        cosines = torch.stack([agreement(*pair) for pair in pairs], 1)
        scores: list[dict[str, object]] = [dict(losses=a, cosines=b) for a, b in zip(losses.tolist(), cosines.tolist())]
        if labels is not None and self.teacher.classes == IMAGENET_CLASSES and (labels != NO_LABEL).any():
            guesses = torch.stack(self.classify(inputs, pairs[-1]), 1).argmax(2)
            for score, right, label in zip(scores, (guesses == labels[:, None]).tolist(), labels.tolist()):
                score.update({} if label == NO_LABEL else dict(right=right))
        return scores


def _name_the_teacher(model: GVTDistiller, state: object, prefix: str, metadata: dict[str, str]) -> None:
    metadata['teacher'] = model.teacher.identity


@HOOKS.register_module()
class StageByStageHook(Hook):
    """Teaches the first stage alone, and one more after each `share` of the run. Work folders of format 1 name it."""

    def __init__(self, share: float) -> None:
        self.share = share

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: object = None) -> None:
        """Tells the distiller how many stages to teach."""
        unwrap(runner.model).taught = 1 + int(runner.iter / runner.max_iters / self.share)


@METRICS.register_module()
class FeatureAgreement(BaseMetric):
    """The mean cosine between a predicted token and the teacher's: 1 is a perfect copy, and a constant scores 0."""

    default_prefix = 'held_out'

    def process(self, data_batch: object, data_samples: Sequence[dict]) -> None:
        """Keeps each image's scores, which the distiller has computed."""
        self.results.extend(data_samples)

    def compute_metrics(self, results: list[dict]) -> dict[str, float]:
        """The agreement, in all and by stage, the loss, and top-1 if there were labels."""
        losses, cosines = (torch.tensor([result[key] for result in results]).mean(0) for key in ('losses', 'cosines'))
        stages = {f'stage{stage}': cosine for stage, cosine in enumerate(cosines.tolist(), 1)}
        # The loss goes by `mse`, since mmengine would log anything called a loss as the mean of past validations.
        metrics = dict(agreement=cosines.mean().item(), **stages, mse=losses.sum().item())
        if right := [result['right'] for result in results if 'right' in result]:
            metrics['top1'], metrics['teacher_top1'] = (100 * torch.tensor(right).float().mean(0)).tolist()
        return metrics


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class MuonConstructor(DefaultOptimWrapperConstructor):
    """With `optimizer=dict(type='Muon', ...)`, tells that optimiser which weights are stacks of groups' matrices."""

    def __call__(self, model: nn.Module) -> OptimWrapper:
        """Any other optimiser is built as usual."""
        settings = dict(self.optimizer_cfg)
        if settings.pop('type') != 'Muon':
            return super().__call__(model)
        optimizer = Muon(parameter_groups(unwrap(model)), **settings)
        return OPTIM_WRAPPERS.build({'type': 'OptimWrapper', **self.optim_wrapper_cfg, 'optimizer': optimizer})
