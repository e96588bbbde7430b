"""Exports a model that maps a batch of images to tensors: a backbone, a classifier or a segmentor."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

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


class Comparison(NamedTuple):
    """Says how the exported model compares with torch's on one input."""

    shape: tuple[int, ...]
    difference: float  # the largest, relative to the outputs' magnitude where that is above 1
    torch_ms: float
    onnx_ms: float

    def __str__(self) -> str:
        times = f'torch {self.torch_ms:.0f} ms   onnxruntime {self.onnx_ms:.0f} ms'
        return f'{self.shape!s:20} difference {self.difference:.1e}   {times}'


@torch.no_grad()
def _compare(model: nn.Module, session: InferenceSession, images: Tensor) -> Comparison:
    expected, torch_ms = warm_time(lambda: model(images))
    found, onnx_ms = warm_time(lambda: session.run(None, {'images': images.numpy()}))
    differences = [
        (torch.from_numpy(a) - b).abs().max() / b.abs().max().clamp(min=1) if a.shape == b.shape else torch.tensor(1.0)
        for a, b in zip(found, expected)
    ]
    return Comparison(tuple(images.shape), torch.stack(differences).max().item(), torch_ms, onnx_ms)


def _shape(name: str, example: Tensor) -> list[str | int]:
    return ['batch', example.shape[1], *([f'{name}_height', f'{name}_width'] if example.dim() == 4 else [])]


def record_dense(model: nn.Module, channels: int, outputs: Sequence[str] | None = None) -> ModelProto:
    """Returns the ONNX graph of a model in evaluation mode, without verifying it."""
    example = torch.zeros(_TRACE_SHAPE[0], channels, *_TRACE_SHAPE[1:])
    with torch.no_grad():
        results = model(torch.zeros(1, channels, *_TEST_SHAPES[-1][1:]))
    names = list(outputs or (f'features{index}' for index in range(len(results))))
    with blocks_as_placeholders(model):
        axes = {0: ('batch', 1), 2: ('height', 1), 3: ('width', 1)}
        recorded = record(model, dict(images=example), axes, names, Graph())
    declare(recorded, 'input', dict(images=(np.float32, _shape('images', example))))
    declare(recorded, 'output', {name: (np.float32, _shape(name, result)) for name, result in zip(names, results)})
    return recorded


def export_onnx(
    model: nn.Module,
    path: str | Path,
    channels: int = 3,
    size: tuple[int, int] = DEFAULT_SIZE,
    outputs: Sequence[str] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> list[Comparison]:
    """Writes a model that maps images to a tuple of tensors, as `GVT` does, and returns how it compared with torch.

    The file is written only if it matches torch at `size` and at three others, none of which was recorded.
    """
    model.eval()
    recorded, rng = record_dense(model, channels, outputs), torch.Generator().manual_seed(0)
    trials = (torch.randn(batch, channels, *sides, generator=rng) for batch, *sides in ((1, *size), *_TEST_SHAPES))
    session = session_of(recorded)
    comparisons = [_compare(model, session, images) for images in trials]
    for shape, difference, _, _ in comparisons:
        if not difference <= TOLERANCE:
            raise InputError(f'At {shape} the ONNX model differs from torch by {difference:.2g}; nothing was written')
    save(recorded, Path(path), metadata or {})
    return comparisons
