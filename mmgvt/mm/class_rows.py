"""Loads a trained model's tensors into a model of other classes. A class of the same name keeps its rows."""

from __future__ import annotations

import re
from typing import Mapping, Sequence

import torch
from torch import Tensor, nn

from ..data.io.names import match_classes
from ..errors import CheckpointError
from ..network import GVT
from ..weights.load import adapt_state_dict, require_match

# The toolboxes' layers whose output rows belong to classes, by the end of their names.
_ROW_EACH = r'fc_cls|conv_logits|conv_seg|cls_embed|cls_branches\.\d+|^head\.fc'  # then any rows of the background
_BOX_EACH = r'fc_reg'
_ROW_EACH_PER_ANCHOR = r'(retina|atss|gfl|conv)_cls|rtm_cls\.\d+'
_BOX_ROWS, _MAX_BACKGROUND_ROWS = 4, 2  # the Seesaw loss has two
_OPTIONAL_PARTS = ('roi_head.mask_head.', 'auxiliary_head.')  # that a model may do without
_NAMES_SHOWN = 10


def load_matching_classes(
    model: nn.Module,
    state_dict: Mapping[str, Tensor],
    source_classes: Sequence[str],
    classes: Sequence[str],
    source: str = 'The trained model',
) -> str:
    """Copies a trained model's tensors into `model`, and returns a line for the log that says which classes were kept.

    In each layer that scores, regresses or masks by class, a class takes the rows of its namesake, and any other keeps
    the rows that `model` has now. Any other misfit raises a CheckpointError, and `model` is then left as it was.

    Args:
        model: A toolbox's model.
        state_dict: All of the trained model's tensors, or all but the backbone's. A mask head or an auxiliary head
            that `model` lacks is left out.
        source_classes: The trained model's class names.
        classes: The class names of `model`.
        source: What the messages call the trained model.
    """
    wanted, found, notes = dict(model.state_dict()), dict(state_dict), []
    for part in _OPTIONAL_PARTS:
        if _under(part, found) and not _under(part, wanted):
            found = {key: tensor for key, tensor in found.items() if not key.startswith(part)}
            notes.append(f'Its {part[:-1]} is left out, since this model has none.')
    if not (backbone := _under('backbone.', found)):
        wanted = {key: tensor for key, tensor in wanted.items() if not key.startswith('backbone.')}
    elif isinstance(model.backbone, GVT):
        metadata = getattr(state_dict, '_metadata', {}).get('backbone', {})
        found = {key: tensor for key, tensor in found.items() if not key.startswith('backbone.')}
        adapted, summary = adapt_state_dict(model.backbone, backbone, metadata, source)
        found.update({f'backbone.{key}': tensor for key, tensor in adapted.items()})
        notes.append(f'{summary}.')

    matched = match_classes(classes, source_classes)
    origins = [matched.get(name) for name in classes]
    if list(classes) == list(source_classes):
        origins = list(range(len(classes)))  # ImageNet has two classes of one name
    else:
        layers = {key: _rows(model, key, origins, len(source_classes)) for key in wanted if key in found}
        if not any(layers.values()):
            require_match(wanted, found, source)
            raise CheckpointError(f"{source} has other classes, and mmgvt does not know this head's layers of classes")
        for key, rows in layers.items():
            if rows:
                found[key] = _with_rows(wanted[key], found[key], *rows, f'{source} does not fit: its {key}')
    require_match(wanted, found, source)
    model.load_state_dict(found, strict=False)
    kept = [name for name, origin in zip(classes, origins) if origin is not None]
    fresh = [name for name, origin in zip(classes, origins) if origin is None]
    lines = [f'{len(kept)} of {len(classes)} classes keep their trained rows{_listed(kept)}.']
    lines += [f'{len(fresh)} start fresh{_listed(fresh)}.'] if fresh else []
    lines += [f'The trained classes were{_listed(source_classes)}.'] if fresh and source_classes else []
    return ' '.join(lines + notes)


def _under(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key[len(prefix) :]: tensor for key, tensor in state.items() if key.startswith(prefix)}


def _listed(names: Sequence[str]) -> str:
    more = f' and {len(names) - _NAMES_SHOWN} more' if len(names) > _NAMES_SHOWN else ''
    return f': {", ".join(map(repr, names[:_NAMES_SHOWN]))}{more}' if names else ''


def _rows(model: nn.Module, key: str, origins: Sequence[int | None], before: int) -> tuple[dict[int, int], int] | None:
    """Returns the source's row for each row of a tensor that has one, and how many rows the source must have.

    Returns None if the tensor's rows do not belong to classes. The source has `before` classes.
    """
    layer = key.rpartition('.')[0]
    kinds = [each for each in (_ROW_EACH, _BOX_EACH, _ROW_EACH_PER_ANCHOR) if re.search(rf'\b({each})$', layer)]
    if not kinds or layer.startswith(('backbone.', 'rpn_head.')):
        return None
    head, rows, now = model.get_submodule(layer.rpartition('.')[0]), len(model.get_parameter(key)), len(origins)
    pairs = [(label, origin) for label, origin in enumerate(origins) if origin is not None]
    if kinds[0] == _BOX_EACH:
        if getattr(head, 'reg_class_agnostic', True):
            return None
        corners = range(_BOX_ROWS)
        return {_BOX_ROWS * new + at: _BOX_ROWS * old + at for new, old in pairs for at in corners}, _BOX_ROWS * before
    if kinds[0] == _ROW_EACH_PER_ANCHOR:
        anchors = range(rows // now)
        return {at * now + new: at * before + old for new, old in pairs for at in anchors}, len(anchors) * before
    if getattr(head, 'class_agnostic', False) or not 0 <= rows - now <= _MAX_BACKGROUND_ROWS:
        return None
    return {**dict(pairs), **{row: row - now + before for row in range(now, rows)}}, rows - now + before


def _with_rows(fresh: Tensor, trained: Tensor, rows: Mapping[int, int], length: int, name: str) -> Tensor:
    """Returns a copy of `fresh` with those rows of `trained`, which must have `length` rows."""
    if trained.shape != (needed := (length, *fresh.shape[1:])):
        raise CheckpointError(f'{name} has the shape {tuple(trained.shape)}, and this model needs {needed} there.')
    result = fresh.detach().to('cpu', copy=True)
    result[torch.tensor(list(rows), dtype=torch.long)] = trained[list(rows.values())].to(result)
    return result
