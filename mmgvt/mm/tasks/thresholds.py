"""A detector's score thresholds: the floor in its `test_cfg`, and the threshold that its checkpoint stores."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator, Mapping

from torch import nn

from ...viz.drawing import SCORE_THRESHOLD
from ..config_nodes import dicts_in

_FLOOR_KEYS = ('score_thr', 'conf_thr', 'filter_thr', 'min_score')  # most heads', YOLOv3's, SOLO's and Soft-NMS's


def _floors(model: nn.Module) -> list[tuple[dict, str, float]]:
    """Returns each setting by which the model drops low scores itself, as its dict, its key and its value."""
    nodes = dicts_in([vars(module).get('test_cfg') for module in model.modules()])
    return [(node, key, node[key]) for node in nodes for key in _FLOOR_KEYS if isinstance(node.get(key), (int, float))]


def score_floor(model: nn.Module) -> float:
    """Returns the score under which the model reports nothing."""
    return max((value for _, _, value in _floors(model)), default=0.0)


def default_threshold(model: nn.Module, meta: Mapping[str, Any]) -> float:
    """Returns the threshold in a checkpoint's `dataset_meta`, or 0.3. A higher floor in the config has precedence."""
    return max(meta.get('score_thr', SCORE_THRESHOLD), score_floor(model))


@contextmanager
def reporting_down_to(model: nn.Module, threshold: float) -> Iterator[None]:
    """Lowers the model's floor to `threshold` within the block, if the floor is higher."""
    higher = [(node, key, value) for node, key, value in _floors(model) if value > threshold]
    try:
        for node, key, _ in higher:
            node[key] = threshold
        yield
    finally:
        for node, key, value in higher:
            node[key] = value
