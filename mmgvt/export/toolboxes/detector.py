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

from ...data.io.model_input import MAX_VALUE, USUAL_NODATA, ModelInput
from ...errors import InputError
from ...mm.config_nodes import normalization_of, preprocessor_of, type_name
from ...mm.inference.pipeline import Inference
from ..blocks import blocks_as_placeholders
from ..graph import Graph, Value
from ..trace import declare, record
from ..verify import save, session_of
from .settings import image_steps, refuse, require, require_plain_preprocessor
from .two_stage import TwoStage, require_two_stage

_RECORDED_STEPS = (10, 12)  # the recorded height and width, in multiples of the padding's divisor or of the stride
_STRIDE = 32
_TEST_SIZES = ((33, 65), (320, 200))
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


def input_dtype(model_input: ModelInput) -> str:
    """Returns the type of the graph's `image`, which is that of the pixels that `model_input` converts to."""
    return 'uint8' if model_input.dtype == 'uint8' else 'float32'


def _resize_step(cfg: Config) -> Mapping[str, Any]:
    """Returns the test pipeline's one step, which must be a bilinear Resize to a scale."""
    steps = image_steps(cfg)
    require("the test pipeline's steps", list(map(type_name, steps)), [['Resize']])
    if not isinstance(steps[0].get('scale'), (list, tuple)):
        raise refuse('Resize.scale', steps[0].get('scale'), 'An export needs a scale of two sides.')
    require('Resize.interpolation', steps[0].get('interpolation', 'bilinear'), ['bilinear'])
    require('Resize.backend', steps[0].get('backend', 'cv2'), ['cv2'])
    return steps[0]


def _resized_size(graph: Graph, width: Value, height: Value, resize: Mapping[str, Any]) -> Sequence[Value]:
    """Returns the width and height after the Resize step, rounded as mmcv rounds them."""
    if not resize.get('keep_ratio'):
        return [graph.value(side) for side in resize['scale']]
    shorter, longer, half, *sides = (
        graph.value(each).to(np.float64) for each in (*sorted(resize['scale']), 0.5, width, height)
    )
    factor = graph.Min(longer / graph.Max(*sides), shorter / graph.Min(*sides))
    return [graph.Max((side * factor + half).to(np.int64), 1) for side in sides]


def _is_present(graph: Graph, x: Value, nodata: float | None) -> Value:
    """Returns False for each value that `ModelInput.convert` takes for missing."""
    is_present = graph.Abs(x) < MAX_VALUE
    if nodata is not None and abs(nodata) < MAX_VALUE:
        is_present = is_present & graph.Not(graph.Equal(x, float(nodata)))
    lowest = graph.ReduceMin(graph.Where(is_present, x, MAX_VALUE), keepdims=0)
    is_marker = graph.ReduceMax(graph.Equal(lowest, list(map(float, USUAL_NODATA))).to(np.float32)) > 0.0
    return is_present & graph.Not(is_marker & graph.Equal(x, lowest))


def _write_preprocessing(graph: Graph, cfg: Config, model_input: ModelInput, divisor: int) -> None:
    """Adds the nodes that turn `image` into the inputs of `TwoStage`, as the test pipeline and preprocessor would."""
    image, (mean, std, order) = Value(graph, 'image'), normalization_of(cfg)
    original = image.size(1), image.size(0)
    width, height = _resized_size(graph, *original, _resize_step(cfg))
    x = (image.take([2, 1, 0], 2) if order == 'BGR' else image).to(np.float32).permute(2, 0, 1).unsqueeze(0)
    centre, scale = (np.array(each, float).reshape(-1, 1, 1) for each in (mean, std))
    if input_dtype(model_input) != 'uint8':  # a missing value counts as the mean, and must not reach its neighbours
        x = graph.Where(_is_present(graph, x, model_input.nodata), x, centre)
    x = (graph.Resize(x, None, None, graph.vector(1, x.size(1), height, width), mode='linear') - centre) / scale
    pad_bottom, pad_right = ((side + (divisor - 1)) // divisor * divisor - side for side in (height, width))
    padding = float(preprocessor_of(cfg).get('pad_value', 0))
    graph.name(graph.Pad(x, graph.vector(0, 0, 0, 0, 0, 0, pad_bottom, pad_right), padding), 'images')
    graph.name(graph.vector(width, height, width, height).to(np.float32), 'frame')
    graph.name(graph.vector(*original, *original).to(np.float32), 'original')


def _record_detector(cfg: Config, inference: Inference) -> tuple[ModelProto, dict]:
    """Returns the graph, whose score threshold is still an input, and the type and shape of its `image` input."""
    graph, divisor = Graph(), preprocessor_of(cfg).get('pad_size_divisor', 1)
    _write_preprocessing(graph, cfg, inference.model_input, divisor)
    model, step = TwoStage(inference.model).eval(), divisor if divisor % _STRIDE == 0 else 1
    size = [count * step if step > 1 else count * _STRIDE + 2 for count in _RECORDED_STEPS]
    inputs = dict(images=torch.zeros(1, inference.channels, *size), frame=torch.ones(4), original=torch.ones(4))
    with blocks_as_placeholders(model):
        axes = {2: ('rows', step), 3: ('columns', step)}
        recorded = record(model, dict(inputs, threshold=torch.zeros(1)), axes, model.outputs, graph)
    image = dict(image=(np.dtype(input_dtype(inference.model_input)).type, ('height', 'width', inference.channels)))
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
) -> tuple[DetectionComparison, np.ndarray]:
    """Returns the comparison and torch's scores, or raises an error if the two disagree."""
    inference.model.roi_head.test_cfg.score_thr = threshold
    start = time.perf_counter()
    expected = inference([image.astype(np.float32)])[0].pred_instances.numpy()  # bytes would be rounded on resizing
    middle = time.perf_counter()
    found = _run(session, image, threshold)
    times = 1e3 * (middle - start), 1e3 * (time.perf_counter() - middle)
    matched, detections = _count_matches(found, expected), max(len(expected), len(found[0]))
    comparison = DetectionComparison(image.shape, threshold, matched, detections, *times)
    if not detections:
        raise InputError('The model finds nothing at any score, so an export cannot be checked. Nothing was written.')
    if matched < max(1, int(_MIN_MATCHED * detections)):
        raise InputError(f'The ONNX model differs from torch, and nothing was written: {comparison}')
    return comparison, expected.scores


def _run(session: InferenceSession, image: np.ndarray, threshold: float) -> Sequence[np.ndarray]:
    return session.run(None, dict(image=image, threshold=np.array([threshold], np.float32)))


def _noise(inference: Inference, size: tuple[int, int]) -> np.ndarray:
    """Returns an image of random values, in the model's own type and range."""
    pixels = np.random.default_rng(size).integers(0, 256, (*size, inference.channels), np.uint8)
    if input_dtype(inference.model_input) == 'uint8' or not inference.normalizer:
        return pixels
    return (pixels / 64 - 2).astype(np.float32) * inference.normalizer.std + inference.normalizer.mean


def _threshold_between(scores: np.ndarray) -> float:
    """Returns the middle of the widest gap between scores, where rounding moves none across. It keeps the best."""
    levels = np.unique(scores) if scores.min() < scores.max() else np.array([0, scores[0]])
    widest = np.diff(levels).argmax()
    return float(levels[widest : widest + 2].mean())


def _with_threshold(recorded: ModelProto, image: dict, threshold: float) -> ModelProto:
    """Makes the score threshold a constant of the graph, so that the image is its only input."""
    declare(recorded, 'input', image)
    recorded.graph.initializer.append(numpy_helper.from_array(np.array([threshold], np.float32), 'threshold'))
    return recorded


def graph_of_detector(cfg: Config, inference: Inference) -> ModelProto:
    """Returns the graph that `export_detector` would write, without verifying it."""
    threshold = float(inference.model.roi_head.test_cfg.score_thr)
    return _with_threshold(*_record_detector(cfg, inference), threshold)


def export_detector(
    cfg: Config, inference: Inference, path: Path, size: tuple[int, int], metadata: Mapping[str, str]
) -> list[DetectionComparison]:
    """Writes the detector if its detections on noise are torch's, and returns the comparisons.

    Noise shows no objects, so three trials have a score threshold of 0. The last has one that lies among the scores.
    """
    require_plain_preprocessor(cfg)
    require_two_stage(inference.model)
    threshold = float(inference.model.roi_head.test_cfg.score_thr)
    recorded, image = _record_detector(cfg, inference)
    session, comparisons = session_of(recorded), []
    for sides in (size, *_TEST_SIZES):
        pixels = _noise(inference, sides)
        comparison, scores = _compare(inference, session, pixels, 0.0)
        comparisons.append(comparison)
    comparisons.append(_compare(inference, session, pixels, _threshold_between(scores))[0])
    if any(map(len, _run(session, pixels, 1.0))):  # an image with no object must run too
        raise InputError('The ONNX model finds objects with a score over 1, and nothing was written.')
    save(_with_threshold(recorded, image, threshold), path, metadata)
    return comparisons
