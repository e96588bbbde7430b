"""Exports a model that maps a batch of images to tensors: a backbone, a classifier or a segmentor."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from onnx import ModelProto
from onnxruntime import InferenceSession
from torch import Tensor, nn

from ..errors import InputError
from .blocks import blocks_as_placeholders
from .graph import Graph
from .trace import declare, record
from .verify import save, session_of, warm_time

TOLERANCE = 1e-3
DEFAULT_SIZE = (224, 224)
_TRACE_SHAPE = (2, 290, 354)  # (batch, height, width). The exporter would take a size of 1, in any stage, as fixed.
_TEST_SHAPES = ((2, 97, 131), (1, 320, 480), (1, 33, 65))

Reference = Callable[[Tensor], Sequence[Tensor]]  # what an export must compute


class Comparison(NamedTuple):
    """Says how the exported model compares with torch's on one input."""

    shape: tuple[int, ...]
    difference: float  # the largest, relative to the outputs' magnitude
    torch_ms: float
    onnx_ms: float

    def __str__(self) -> str:
        times = f'torch {self.torch_ms:.0f} ms   onnxruntime {self.onnx_ms:.0f} ms'
        return f'{self.shape!s:20} difference {self.difference:.1e}   {times}'


@torch.no_grad()
def _compare(model: Reference, session: InferenceSession, images: Tensor) -> Comparison:
    expected, torch_ms = warm_time(lambda: model(images))
    found, onnx_ms = warm_time(lambda: session.run(None, {'images': images.numpy()}))
    if not all(output.any() for output in expected):
        raise InputError('The model gives only zeros, so an export cannot be checked. Nothing was written.')
    differences = [
        (torch.from_numpy(a) - b).abs().max() / b.abs().max() if a.shape == b.shape else torch.tensor(1.0)
        for a, b in zip(found, expected)
    ]
    return Comparison(tuple(images.shape), torch.stack(differences).max().item(), torch_ms, onnx_ms)


def _shape(name: str, example: Tensor) -> list[str | int]:
    return ['batch', example.shape[1], *([f'{name}_height', f'{name}_width'] if example.dim() == 4 else [])]


def record_dense(
    model: nn.Module, channels: int, outputs: Sequence[str] | None = None, name: str = 'images'
) -> ModelProto:
    """Returns the ONNX graph of a model in evaluation mode, without verifying it. `name` is its input's."""
    example = torch.zeros(_TRACE_SHAPE[0], channels, *_TRACE_SHAPE[1:])
    with torch.no_grad():
        results = model(torch.zeros(1, channels, *_TEST_SHAPES[-1][1:]))
    names = list(outputs or (f'features{index}' for index in range(len(results))))
    with blocks_as_placeholders(model):
        axes = {0: ('batch', 1), 2: ('height', 1), 3: ('width', 1)}
        recorded = record(model, {name: example}, axes, names, Graph())
    declare(recorded, 'input', {name: (np.float32, _shape(name, example))})
    declare(recorded, 'output', {key: (np.float32, _shape(key, result)) for key, result in zip(names, results)})
    return recorded


def export_onnx(
    model: nn.Module,
    path: str | Path,
    channels: int = 3,
    size: tuple[int, int] = DEFAULT_SIZE,
    outputs: Sequence[str] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> list[Comparison]:
    """Writes a model that maps images to a tuple of tensors, as `GVT` does, and returns how it compared with torch."""
    model.eval()
    return save_if_equal(record_dense(model, channels, outputs), model, Path(path), channels, [size], metadata or {})


def save_if_equal(
    recorded: ModelProto,
    reference: Reference,
    path: Path,
    channels: int,
    sizes: Sequence[tuple[int, int]],
    metadata: Mapping[str, str],
) -> list[Comparison]:
    """Writes a graph only if it matches `reference` at `sizes` and at three others, none of which was recorded."""
    session, rng = session_of(recorded), torch.Generator().manual_seed(0)
    shapes = (*((1, *size) for size in sizes), *_TEST_SHAPES)
    trials = (torch.randn(batch, channels, *sides, generator=rng) for batch, *sides in shapes)
    comparisons = [_compare(reference, session, images) for images in trials]
    for shape, difference, _, _ in comparisons:
        if not difference <= TOLERANCE:
            raise InputError(f'At {shape} the ONNX model differs from torch by {difference:.2g}; nothing was written')
    save(recorded, path, metadata)
    return comparisons
