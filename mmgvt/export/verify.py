"""Running an exported graph beside torch, and saving it."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Mapping, TypeVar

from ..utils.files import kind_of, output

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnxruntime import InferenceSession

Result = TypeVar('Result')
WHOLE_MODEL, BACKBONE = 'the export of a whole model', 'the export of a backbone'  # kinds of output


def require_packages() -> None:
    """Raises ImportError now, and not after the model has been recorded."""
    import onnx  # noqa: F401
    import onnxruntime  # noqa: F401


def session_of(model: ModelProto) -> InferenceSession:
    """On the CPU."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry('session.intra_op.allow_spinning', '0')  # it would slow torch's turn
    return onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=['CPUExecutionProvider'])


def warm_time(run: Callable[[], Result]) -> tuple[Result, float]:
    """The result of a second call, and its milliseconds."""
    run()
    start = time.perf_counter()
    return run(), 1e3 * (time.perf_counter() - start)


def _kind(model: ModelProto) -> str:
    return WHOLE_MODEL if model.graph.output[0].name in ('logits', 'boxes') else BACKBONE


def kind_of_export(path: Path) -> str | None:
    """As `files.kind_of`, but the graph's outputs tell the kind of an export whose release did not record it."""
    import onnx

    kind = kind_of(path)
    return _kind(onnx.load(path)) if kind == '' else kind


def save(model: ModelProto, path: Path, metadata: Mapping[str, str]) -> None:
    """Writes one file, with the weights inside."""
    import onnx

    onnx.helper.set_model_props(model, dict(metadata))
    with output(path, _kind(model)) as partial:
        partial.write_bytes(model.SerializeToString())
