"""Gives a student the teacher's neck and heads, with the map between the two models folded into their weights.

Layer by layer, the teacher's input is regressed on the student's, and that linear map is multiplied into the teacher's
weights. So each layer also corrects the errors of those before it. A narrower layer keeps its most important channels.
"""

from __future__ import annotations

from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Dict, Iterable, List, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from ...errors import InputError
from ..regression import ridge, rows
from .heads import Records, best_proposals, head_layers, output_layers, recording, roi_extractors, run_heads

Channels = Dict[str, List[int]]  # for each layer that is narrower in the student, the teacher's channels that it keeps

_TOKENS_PER_CHANNEL, _MIN_TOKENS = 8, 2048  # of the last map, on which the layers are fitted
_MAX_TOKENS = 32768  # that one layer is fitted on, for each of its calls
_PENALTY = 0.01  # of the ridge regression, as a share of the student's variance


class _Batch(NamedTuple):
    """The student's backbone maps of some images, the teacher's boxes, and tokens that the teacher's layers read."""

    maps: Sequence[Tensor]
    boxes: Records
    positions: Records
    teacher_tokens: Records


def _shared_name(name: str) -> str:
    """Returns one name for the layers that must keep the same channels, since their outputs are added or read alike."""
    if 'lateral_convs' in name or '.bottleneck.' in name:
        return 'laterals'
    return 'neck' if name.startswith('neck.') else name


def _output_axis(layer: nn.Module) -> int:
    return int(isinstance(layer, nn.ConvTranspose2d))


def choose_channels(student: nn.Module, teacher: nn.Module, importance: Mapping[str, Tensor]) -> Channels:
    """Returns the most important of the teacher's output channels, for each layer that is narrower in the student."""
    totals: dict[str, Any] = {}
    for name, each in importance.items():
        totals[_shared_name(name)] = totals.get(_shared_name(name), 0.0) + torch.as_tensor(each).cpu()
    channels, teacher_layers = {}, head_layers(teacher)
    for name, layer in head_layers(student).items():
        if name not in teacher_layers:
            raise InputError(f'The trained model has no {name}, so this model cannot be fitted to it')
        width, full = (x.weight.shape[_output_axis(x)] for x in (layer, teacher_layers[name]))
        if width != full and name not in output_layers(student):
            if width > full:
                raise InputError(f'{name} has {width} channels, and only {full} in the trained model. It cannot grow.')
            channels[name] = sorted((totals[_shared_name(name)] + torch.zeros(full)).topk(width).indices.tolist())
    return channels


class _EnoughRecordedError(Exception):
    """Ends a forward pass early."""


def _input_tokens(
    model: nn.Module, names: Iterable[str], maps: Sequence[Tensor], boxes: Records, max_calls: int | None = None
) -> Records:
    """Runs the heads, and returns the (tokens, channels) that each named layer reads, in up to `max_calls` calls.

    For a layer after an average pool, they are the tokens before the pool, of which there are many more.
    """
    inputs: Records = {}

    def record(name: str, layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs.setdefault(name, []).append(arguments[0])
        if len(inputs[name]) == max_calls:
            raise _EnoughRecordedError

    pools = [name for name, module in model.named_modules() if isinstance(module, nn.AdaptiveAvgPool2d)]
    with ExitStack() as hooks, suppress(_EnoughRecordedError):
        pooled = hooks.enter_context(recording(model, pools, lambda inputs, output: (inputs[0], output)))
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(partial(record, name)))
        run_heads(model, maps, boxes)
    before_pool = {output.data_ptr(): x for calls in pooled.values() for x, output in calls}
    tokens: Records = {}
    for name, calls in inputs.items():
        calls = [before_pool.get(x.data_ptr(), x) for x in calls]
        if area := _roi_area(model, name):
            calls = [x.unflatten(1, (-1, area)) for x in calls]
        tokens[name] = [rows(x.movedim(1, -1)).float() for x in calls]
    return tokens


def _roi_area(model: Any, name: str) -> int:
    """Returns the positions of a RoI, if the layer is the first linear one of a box head, and otherwise 0."""
    head, _, rest = name.partition('.shared_fcs.')
    return model.get_submodule(head).roi_feat_area if rest == '0' else 0


def _read_batches(student: Any, teacher: Any, batches: Iterable[dict[str, Any]]) -> list[_Batch]:
    kept, tokens = [], 0
    for batch in batches:
        maps, teacher_maps = student.backbone(batch['inputs']), teacher.backbone(batch['inputs'])
        count, wanted = maps[-1][:, 0].numel(), max(_MIN_TOKENS, _TOKENS_PER_CHANNEL * maps[-1].shape[1])
        boxes = best_proposals(teacher, teacher_maps, batch['data_samples'])
        boxes = {name: boxes[name] for name in roi_extractors(student)}  # the student may do without a mask head
        inputs, share = _input_tokens(teacher, head_layers(student), teacher_maps, boxes), _MAX_TOKENS * count // wanted
        positions = {name: [torch.randperm(len(x))[: max(1, share)] for x in calls] for name, calls in inputs.items()}
        chosen = {name: [x[each] for x, each in zip(calls, positions[name])] for name, calls in inputs.items()}
        kept.append(_Batch(maps, boxes, positions, chosen))
        if (tokens := tokens + count) >= wanted:
            break
    return kept


def _fold(student: Any, name: str, state: dict[str, Tensor], batches: Sequence[_Batch]) -> None:
    """Changes the teacher's tensors of one layer, in `state`, to read the student's input."""
    pairs = [
        (x[positions], y)
        for batch in batches
        for x, positions, y in zip(
            _input_tokens(student, [name], batch.maps, batch.boxes, len(batch.positions[name]))[name],
            batch.positions[name],
            batch.teacher_tokens[name],
        )
    ]
    x, y = map(torch.cat, zip(*pairs))
    layer, weight = student.get_submodule(name), state[f'{name}.weight']
    offsets = [key for key in (f'{name}.bias', f'{name.rpartition(".")[0]}.bn.running_mean') if key in state]
    # A constant cannot pass into a layer that pads with zeros, or that has no bias to take it.
    has_intercept = bool(offsets) and not any(getattr(layer, 'padding', ())) and not _output_axis(layer)
    prior = torch.eye(x.shape[1]).to(x) if x.shape == y.shape else None
    to_teacher = ridge(x, y, intercept=has_intercept, penalty=_PENALTY, prior=prior)
    reading = weight.movedim(_output_axis(layer), 0)
    reading = reading.reshape(len(reading), y.shape[1], -1)
    folded = torch.einsum('otp,ts->osp', reading, to_teacher.weight).reshape(len(reading), -1, *weight.shape[2:])
    state[f'{name}.weight'] = folded.movedim(0, _output_axis(layer))
    if has_intercept:
        shift = reading.sum(2) @ to_teacher.bias
        state[offsets[0]] = state[offsets[0]] + (shift if offsets[0].endswith('bias') else -shift)


@torch.no_grad()
def fit_heads(student: Any, teacher: Any, channels: Channels, batches: Iterable[dict[str, Any]]) -> dict[str, Tensor]:
    """Returns the tensors of all but the backbone with which `student` computes what `teacher` would.

    `batches` are normalised images with their samples. The heads' last layers have a row for each of the teacher's
    classes. All other layers are set in `student` on the way.
    """
    state = {key: tensor for key, tensor in teacher.state_dict().items() if not key.startswith('backbone.')}
    for name, kept in channels.items():
        owner = name.rpartition('.')[0] if name.endswith('.conv') else name  # with its norm
        for key in (key for key in state if key.startswith(f'{owner}.') and state[key].dim()):
            axis = _output_axis(student.get_submodule(name)) if key == f'{name}.weight' else 0
            state[key] = state[key].index_select(axis, torch.tensor(kept, device=state[key].device))
    targets, read = student.state_dict(), _read_batches(student, teacher, batches)
    for name in read[0].positions:
        _fold(student, name, state, read)
        for key, tensor in state.items():
            if key in targets and targets[key].shape == tensor.shape:
                targets[key].copy_(tensor)
    return state
