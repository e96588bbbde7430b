"""The losses that make a student's neck and heads give what the teacher's give."""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Collection, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..regression import floored_std

_TEMPERATURE = 2.0


def _class_loss(student: Tensor, teacher: Tensor) -> Tensor:
    log_student, log_teacher = ((logits / _TEMPERATURE).log_softmax(1) for logits in (student, teacher))
    return _TEMPERATURE**2 * F.kl_div(log_student, log_teacher, reduction='none', log_target=True).sum(1).mean()


def _binary_loss(student: Tensor, teacher: Tensor) -> Tensor:
    entropy = F.binary_cross_entropy_with_logits(teacher, teacher.sigmoid())
    return F.binary_cross_entropy_with_logits(student, teacher.sigmoid()) - entropy


def _feature_loss(student: Tensor, teacher: Tensor) -> Tensor:
    variance = teacher.transpose(0, 1).flatten(1).var(1, unbiased=False)
    return ((student - teacher).movedim(1, -1) / floored_std(variance)).square().mean()


# By the toolboxes' names for a head's last layers.
_OUTPUT_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = dict(
    conv_seg=_class_loss,
    fc=_class_loss,
    fc_cls=_class_loss,
    fc_reg=F.smooth_l1_loss,
    conv_logits=_binary_loss,
    rpn_cls=_binary_loss,
    rpn_reg=F.smooth_l1_loss,
)


@contextmanager
def _recording(model: nn.Module, feature_layers: Collection[str]) -> Iterator[dict[str, list[Tensor]]]:
    """Records the outputs of the feature layers and the heads' last layers, and each RoI extractor's boxes."""
    recorded: dict[str, list[Tensor]] = defaultdict(list)

    def recorder(name: str, takes_boxes: bool) -> Callable[..., None]:
        return lambda module, inputs, output: recorded[name].append(inputs[1] if takes_boxes else output)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            is_output = name.rpartition('.')[2] in _OUTPUT_LOSSES and not name.startswith('backbone.')
            if is_output or name in feature_layers or hasattr(module, 'roi_layers'):
                hooks.callback(module.register_forward_hook(recorder(name, hasattr(module, 'roi_layers'))).remove)
        yield recorded


def _run_teacher(teacher: Any, images: Tensor, student_records: dict[str, list[Tensor]]) -> None:
    """Runs the teacher's heads. A detector's see the boxes that the student sampled."""
    features = teacher.extract_feat(images)
    for name in 'decode_head', 'rpn_head', 'head':
        if getattr(teacher, name, None) is not None:
            getattr(teacher, name)(features)
    for name in (name for name in student_records if 'roi_extractor' in name):
        extractor, head = teacher.get_submodule(name), teacher.get_submodule(name.replace('roi_extractor', 'head'))
        for boxes in student_records[name]:
            head(extractor(features[: extractor.num_inputs], boxes))


def loss_with_teacher(
    student: Any, teacher: nn.Module, feature_layers: Collection[str], images: Tensor, samples: list
) -> dict[str, Any]:
    """Returns the student's losses on the labels, and its distances from the teacher's features and outputs."""
    for module in student.modules():  # the heads' statistics are the teacher's, and small batches would spoil them
        if hasattr(module, 'running_mean'):
            module.eval()
    with _recording(student, feature_layers) as student_records:
        losses = type(student).loss(student, images, samples)
    with _recording(teacher, feature_layers) as teacher_records, torch.no_grad():
        _run_teacher(teacher, images, student_records)
    features: list[Any] = []
    outputs: list[Any] = []
    for name in (name for name in teacher_records if 'roi_extractor' not in name):
        loss = _OUTPUT_LOSSES.get(name.rpartition('.')[2], _feature_loss)
        pairs = [(x.float(), y.float()) for x, y in zip(student_records[name], teacher_records[name]) if y.numel()]
        if pairs:
            (features if loss is _feature_loss else outputs).append(sum(loss(*pair) for pair in pairs) / len(pairs))
    zero = images.new_zeros(())
    losses['loss_teacher_features'] = sum(features, zero) / max(1, len(features))
    losses['loss_teacher_outputs'] = sum(outputs, zero)
    return losses
