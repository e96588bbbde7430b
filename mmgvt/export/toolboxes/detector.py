"""Exports a whole detector, from an image's raw pixels to its objects, and compares it with mmdet's."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from mmengine.config import Config
from onnx import ModelProto, numpy_helper
from onnxruntime import InferenceSession

from ...errors import InputError
from ...mm.config_nodes import loads_labels, normalization_of, pipeline_of, preprocessor_of, type_name
from ...mm.datasets import split_loading
from ...mm.inference.pipeline import Inference
from ..blocks import blocks_as_placeholders
from ..graph import Graph, Value
from ..trace import declare, record
from ..verify import save, session_of
from .two_stage import TwoStage, require_two_stage

_RECORDED_STEPS = (10, 12)  # the recorded height and width, in multiples of the padding's divisor or of the stride
_STRIDE = 32
_MIN_MATCHED = 0.9  # rounding can turn a tie in NMS the other way
_BOX_TOLERANCE, _SCORE_TOLERANCE, _MASK_TOLERANCE = 0.1, 1e-3, 0.02  # pixels, a score, and a share of the box
_OUTPUTS: dict[str, tuple[type, Sequence[str | int]]] = dict(
    boxes=(np.float32, ('objects', 4)),
    scores=(np.float32, ('objects',)),
    labels=(np.int64, ('objects',)),
    masks=(np.bool_, ('objects', 'height', 'width')),
)


class DetectionComparison(NamedTuple):
    """Says how the exported detector compares with torch's, on one image and at one score threshold."""

    shape: tuple[int, ...]
    threshold: float
    matched: int  # in class, box, score and mask
    detections: int  # of whichever made more
    torch_ms: float
    onnx_ms: float

    def __str__(self) -> str:
        agreement = f'{self.matched} of {self.detections} detections over {self.threshold:g} match'
        return f'{self.shape!s:16} {agreement:40} torch {self.torch_ms:.0f} ms   onnxruntime {self.onnx_ms:.0f} ms'


def _resize_step(cfg: Config) -> Mapping[str, Any]:
    steps = [step for step in split_loading(pipeline_of(cfg.test_dataloader))[1][:-1] if not loads_labels(step)]
    if list(map(type_name, steps)) != ['Resize'] or not isinstance(steps[0].get('scale'), (list, tuple)):
        raise InputError(f'The test pipeline must have one Resize with a scale, not {list(map(type_name, steps))}')
    return steps[0]


def _resized_size(graph: Graph, width: Value, height: Value, resize: Mapping[str, Any]) -> Sequence[Value]:
    """Returns the width and height after the Resize step, rounded as mmcv rounds them."""
    if not resize.get('keep_ratio'):
        return [graph.value(side) for side in resize['scale']]
    shorter, longer, half, *sides = (
        graph.value(each).to(np.float64) for each in (*sorted(resize['scale']), 0.5, width, height)
    )
    factor = graph.Min(longer / graph.Max(*sides), shorter / graph.Min(*sides))
    return [(side * factor + half).to(np.int64) for side in sides]


def _write_preprocessing(graph: Graph, cfg: Config, divisor: int) -> None:
    """Adds the nodes that turn `image` into the inputs of `TwoStage`, as the test pipeline and preprocessor would."""
    image, (mean, std, order) = Value(graph, 'image'), normalization_of(cfg)
    original = image.size(1), image.size(0)
    width, height = _resized_size(graph, *original, _resize_step(cfg))
    x = (image.take([2, 1, 0], 2) if order == 'BGR' else image).to(np.float32).permute(2, 0, 1).unsqueeze(0)
    x = graph.Resize(x, None, None, graph.vector(1, x.size(1), height, width), mode='linear')
    x = (x - np.array(mean, float).reshape(-1, 1, 1)) / np.array(std, float).reshape(-1, 1, 1)
    pad_bottom, pad_right = ((side + (divisor - 1)) // divisor * divisor - side for side in (height, width))
    padding = float(preprocessor_of(cfg).get('pad_value', 0))
    graph.name(graph.Pad(x, graph.vector(0, 0, 0, 0, 0, 0, pad_bottom, pad_right), padding), 'images')
    graph.name(graph.vector(width, height, width, height).to(np.float32), 'frame')
    graph.name(graph.vector(*original, *original).to(np.float32), 'original')


def _record_detector(cfg: Config, inference: Inference) -> tuple[ModelProto, dict]:
    """Returns the graph, whose score threshold is still an input, and the type and shape of its `image` input."""
    graph, divisor = Graph(), preprocessor_of(cfg).get('pad_size_divisor', 1)
    _write_preprocessing(graph, cfg, divisor)
    model, step = TwoStage(inference.model).eval(), divisor if divisor % _STRIDE == 0 else 1
    size = [count * step if step > 1 else count * _STRIDE + 2 for count in _RECORDED_STEPS]
    inputs = dict(images=torch.zeros(1, inference.channels, *size), frame=torch.ones(4), original=torch.ones(4))
    with blocks_as_placeholders(model):
        axes = {2: ('rows', step), 3: ('columns', step)}
        recorded = record(model, dict(inputs, threshold=torch.zeros(1)), axes, model.outputs, graph)
    image = dict(image=(np.float32 if inference.normalizer else np.uint8, ('height', 'width', inference.channels)))
    declare(recorded, 'input', dict(image, threshold=(np.float32, (1,))))
    declare(recorded, 'output', {name: _OUTPUTS[name] for name in model.outputs})
    return recorded, image


def _count_matches(found: Sequence[np.ndarray], expected: Any) -> int:
    boxes, scores, labels, *masks = found
    matches = np.abs(boxes[:, None] - expected.bboxes).max(2, initial=0) <= _BOX_TOLERANCE
    matches &= (np.abs(scores[:, None] - expected.scores) <= _SCORE_TOLERANCE) & (labels[:, None] == expected.labels)
    for i, j in np.argwhere(matches) if masks else ():
        area = np.prod(boxes[i, 2:] - boxes[i, :2] + 1)
        matches[i, j] = (masks[0][i] != expected.masks[j]).sum() <= _MASK_TOLERANCE * area
    return int(min(matches.any(0).sum(), matches.any(1).sum()))


def _compare(
    inference: Inference, session: InferenceSession, image: np.ndarray, threshold: float
) -> DetectionComparison:
    inference.model.roi_head.test_cfg.score_thr = threshold
    start = time.perf_counter()
    expected = inference([image.astype(np.float32)])[0].pred_instances.numpy()  # bytes would be rounded on resizing
    middle = time.perf_counter()
    found = session.run(None, dict(image=image, threshold=np.array([threshold], np.float32)))
    times = 1e3 * (middle - start), 1e3 * (time.perf_counter() - middle)
    return DetectionComparison(
        image.shape, threshold, _count_matches(found, expected), max(len(expected), len(found[0])), *times
    )


def export_detector(
    cfg: Config, inference: Inference, path: Path, size: tuple[int, int], metadata: Mapping[str, str]
) -> list[DetectionComparison]:
    """Writes the detector if its detections on noise are torch's, and returns the comparisons.

    Noise shows few objects, so two trials have a score threshold of 0. The last has a threshold of 1, and so none.
    """
    require_two_stage(inference.model)
    threshold = float(inference.model.roi_head.test_cfg.score_thr)
    recorded, image = _record_detector(cfg, inference)
    session, rng, comparisons = session_of(recorded), np.random.default_rng(0), []
    for sides, score_thr in (size, threshold), ((97, 131), 0.0), ((320, 200), 0.0), ((33, 65), 1.0):
        pixels = rng.integers(0, 256, (*sides, inference.channels), np.uint8)
        if inference.normalizer:
            pixels = (pixels / 64 - 2).astype(np.float32) * inference.normalizer.std + inference.normalizer.mean
        comparisons.append(found := _compare(inference, session, pixels, score_thr))
        if found.matched < int(_MIN_MATCHED * found.detections):
            raise InputError(f'The ONNX model differs from torch, and nothing was written: {found}')
    declare(recorded, 'input', image)
    recorded.graph.initializer.append(numpy_helper.from_array(np.array([threshold], np.float32), 'threshold'))
    save(recorded, path, metadata)
    return comparisons
