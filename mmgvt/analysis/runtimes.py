"""Runs a model's inference in onnxruntime or OpenVINO, each of which is an optional package."""

from __future__ import annotations

import warnings
from importlib.util import find_spec
from io import BytesIO

import torch
from torch import Tensor, nn

from ..network import GVT
from .speed import Step

ONNXRUNTIME, OPENVINO = 'onnxruntime', 'openvino'
_OPSET = 17
_PRECISIONS = {ONNXRUNTIME: {torch.float32: ''}, OPENVINO: {torch.float32: 'f32', torch.bfloat16: 'bf16'}}


def installed(dtype: torch.dtype) -> list[str]:
    """Returns the installed runtimes that can compute in `dtype` on a CPU."""
    return [name for name, dtypes in _PRECISIONS.items() if dtype in dtypes and find_spec(name) and find_spec('onnx')]


def graph_of(model: nn.Module, images: Tensor) -> bytes:
    """Exports a GVT as `mmgvt export` does, for any size. A peer is traced for this size alone, which suits it best."""
    from ..export import dense, trace  # which need onnx

    if isinstance(model, GVT):
        return dense.record_dense(model.eval(), images.shape[1]).SerializeToString()
    saved, exporter = BytesIO(), dict(dynamo=False) if trace.USES_TORCH_EXPORT else {}
    model.eval()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter('ignore')
        torch.onnx.export(model, (images,), saved, input_names=['images'], opset_version=_OPSET, **exporter)  # type: ignore[arg-type]
    return saved.getvalue()


def make_step(runtime: str, graph: bytes, images: Tensor, dtype: torch.dtype, name: str = 'images') -> Step:
    """Returns a function that runs the graph once, on as many threads as torch has. `name` is its input's."""
    inputs, threads = {name: images.numpy()}, torch.get_num_threads()
    if runtime == ONNXRUNTIME:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        settings.add_session_config_entry('session.force_spinning_stop', '1')  # it would slow the next model's turn
        session = onnxruntime.InferenceSession(graph, settings, providers=['CPUExecutionProvider'])
        return lambda: session.run(None, inputs)
    import openvino

    core = openvino.Core()
    model = core.read_model(graph)
    model.reshape({name: list(images.shape)})
    hints = dict(INFERENCE_NUM_THREADS=threads, INFERENCE_PRECISION_HINT=_PRECISIONS[runtime][dtype])
    request = core.compile_model(model, 'CPU', dict(hints, PERFORMANCE_HINT='LATENCY')).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)
