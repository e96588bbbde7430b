"""Runs a toolbox model's neck and heads on given backbone maps, and records what their layers compute."""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Dict, Iterable, Iterator, List, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Records = Dict[str, List[Tensor]]  # by a layer's name, one tensor for each call

# The toolboxes' names for a head's last layers, by what they give.
CLASS_LOGITS, BINARY_LOGITS, BOX_DELTAS = (
    ('conv_seg', 'fc', 'fc_cls'),
    ('conv_logits', 'rpn_cls'),
    ('fc_reg', 'rpn_reg'),
)
_DENSE_HEADS = ('decode_head', 'auxiliary_head', 'rpn_head', 'head')
_PROPOSALS_FOR_BOXES, _PROPOSALS_FOR_MASKS = 48, 12  # in each image


def short_name(name: str) -> str:
    return name.rpartition('.')[2]


def head_layers(model: nn.Module) -> dict[str, Any]:
    """Returns the convolutions and linear layers outside the backbone, by name."""
    kinds = nn.Conv2d, nn.ConvTranspose2d, nn.Linear
    return {name: x for name, x in model.named_modules() if isinstance(x, kinds) and not name.startswith('backbone.')}


def output_layers(model: nn.Module) -> list[str]:
    """Returns the names of the heads' last layers."""
    return [name for name in head_layers(model) if short_name(name) in (*CLASS_LOGITS, *BINARY_LOGITS, *BOX_DELTAS)]


def roi_extractors(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if hasattr(module, 'roi_layers')]


@contextmanager
def recording(
    model: nn.Module, names: Iterable[str], pick: Callable[[tuple, Tensor], Any] = lambda inputs, output: output
) -> Iterator[Records]:
    """Records `pick(inputs, output)` at each call of the named layers, in the order of their first calls."""
    records: Records = defaultdict(list)

    def recorder(name: str) -> Callable[..., None]:
        return lambda module, inputs, output: records[name].append(pick(inputs, output))

    with ExitStack() as hooks:
        for name in names:
            hooks.callback(model.get_submodule(name).register_forward_hook(recorder(name)).remove)
        yield records


def run_heads(model: Any, maps: Sequence[Tensor], boxes: Records) -> None:
    """Runs the neck and every head. `boxes` holds each RoI extractor's (image index, x1, y1, x2, y2) rows."""
    features = model.neck(tuple(maps)) if model.with_neck else tuple(maps)
    for name in _DENSE_HEADS:
        if getattr(model, name, None) is not None:
            getattr(model, name)(features)
    for name, calls in boxes.items():
        extractor, head = model.get_submodule(name), model.get_submodule(name.replace('roi_extractor', 'head'))
        for rois in calls:
            head(extractor(features[: extractor.num_inputs], rois))


def best_proposals(model: Any, maps: Sequence[Tensor], samples: list) -> Records:
    """Returns a detector's best proposals as `run_heads` takes them, and nothing for any other model."""
    if not (extractors := roi_extractors(model)):
        return {}
    found = model.rpn_head.predict(model.neck(tuple(maps)), samples, rescale=False)
    rois = [F.pad(each.bboxes, (1, 0), value=index) for index, each in enumerate(found)]
    counts = {name: _PROPOSALS_FOR_MASKS if 'mask' in name else _PROPOSALS_FOR_BOXES for name in extractors}
    return {name: [torch.cat([each[:count] for each in rois])] for name, count in counts.items()}
