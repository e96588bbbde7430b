"""Raising the limits on detections, in a detector and in COCO's metric, for images with many objects."""

from __future__ import annotations

import math

from ...coco_metric import COCO_MAX_DETS
from ...config_nodes import dicts_in

_HEADROOM = 1.5  # detections for each object
_PROPOSALS, _CANDIDATES = 2, 4  # for each detection: RPN proposals, and boxes before NMS (`nms_pre`)


def max_dets_for_image(objects: int) -> int:
    """Returns how many detections are kept and scored for an image with that many objects."""
    return max(COCO_MAX_DETS, math.ceil(2 * _HEADROOM * objects))


def raise_max_dets(model: dict, objects: int) -> dict[str, int]:
    """Lets a detector find that many objects in an image. Returns the settings that it raised."""
    raised, detections = {}, math.ceil(_HEADROOM * objects)
    for stage in 'train_cfg', 'test_cfg':
        settings = model.get(stage) or {}
        proposals = [settings[key] for key in ('rpn', 'rpn_proposal') if isinstance(settings, dict) and key in settings]
        for node in (node for node in dicts_in(settings) if 'max_per_img' in node):
            is_proposals = any(node is each for each in proposals)
            if node['max_per_img'] < objects * (_PROPOSALS if is_proposals else 1):
                node['max_per_img'] = detections * (_PROPOSALS if is_proposals else 1)
                raised['proposals' if is_proposals else 'detections'] = node['max_per_img']
                if node.get('nms_pre', -1) > 0:
                    node['nms_pre'] = max(node['nms_pre'], _CANDIDATES * detections)
    if model.get('num_queries', objects) < objects:  # the DETRs
        raised['queries'] = model['num_queries'] = detections
    return raised
