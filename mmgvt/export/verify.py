"""Runs an exported graph beside torch, and saves it."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Callable, Mapping, TypeVar

import onnx
from onnx import ModelProto
from onnxruntime import InferenceSession, SessionOptions

from ..utils.files import kind_of, output

Result = TypeVar('Result')
WHOLE_MODEL, BACKBONE = 'the export of a whole model', 'the export of a backbone'  # kinds of output


def session_of(model: ModelProto) -> InferenceSession:
    """Opens the model in onnxruntime, on the CPU."""
    settings = SessionOptions()
    settings.add_session_config_entry('session.intra_op.allow_spinning', '0')  # it would slow torch's turn
    return InferenceSession(model.SerializeToString(), settings, providers=['CPUExecutionProvider'])


def warm_time(run: Callable[[], Result]) -> tuple[Result, float]:
    """Calls `run` twice, and returns the result and the milliseconds of the second call."""
    run()
    start = time.perf_counter()
    return run(), 1e3 * (time.perf_counter() - start)


def _kind(model: ModelProto) -> str:
    return WHOLE_MODEL if model.graph.output[0].name in ('logits', 'boxes') else BACKBONE


def kind_of_export(path: Path) -> str | None:
    """Returns the file's kind of output. If its release recorded none, the names of the graph's outputs tell it."""
    kind = kind_of(path)
    return _kind(onnx.load(path)) if kind == '' else kind


def save(model: ModelProto, path: Path, metadata: Mapping[str, str]) -> None:
    """Writes the model as one file, with its weights and `metadata` inside."""
    onnx.helper.set_model_props(model, dict(metadata))
    with output(path, _kind(model)) as partial:
        partial.write_bytes(model.SerializeToString())
