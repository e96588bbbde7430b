"""Records a model with torch's exporter, and fills in its placeholders."""

from __future__ import annotations

import logging
import warnings
from contextlib import contextmanager
from contextvars import ContextVar
from io import BytesIO
from typing import Any, Callable, Iterator, Mapping, Sequence, Tuple

import numpy as np
import onnx
import torch
from onnx import ModelProto, helper, shape_inference
from torch import Tensor, nn

from .graph import Graph, Value

# torch 2.8 has placeholders in the exporter that builds on torch.export, and 2.9 deprecates the tracing one.
USES_TORCH_EXPORT = hasattr(torch.onnx, 'ops')
_OPSET, _TRACER_OPSET = 18, 17
_DOMAIN, _OPERATOR = 'mmgvt', 'Placeholder'

Writer = Callable[..., Sequence[Value]]  # from the graph and a placeholder's inputs to its outputs
Axes = Mapping[int, Tuple[str, int]]  # for each dynamic axis, its name and the number that its size is a multiple of

_writers: ContextVar[list[Writer]] = ContextVar('writers')


class _TracedPlaceholder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, number: int, shapes: Sequence[Sequence[int]], *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(inputs[0].new_zeros(shape) for shape in shapes)

    @staticmethod
    def symbolic(g: Any, number: int, shapes: Sequence[Sequence[int]], *inputs: Any) -> Any:
        results = g.op(f'{_DOMAIN}::{_OPERATOR}', *inputs, number_i=number, outputs=len(shapes))
        for result, shape in zip(results if len(shapes) > 1 else [results], shapes):
            result.setType(inputs[0].type().with_sizes([None] * len(shape)))
        return results


def placeholder(write: Writer, inputs: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> Sequence[Tensor]:
    """Stands for the nodes that `write` makes, inside `record`. It returns meaningless float tensors of `shapes`."""
    writers = _writers.get()
    number = len(writers)
    writers.append(write)
    if USES_TORCH_EXPORT:
        kinds: dict[str, Any] = dict(dtypes=[torch.float32] * len(shapes), shapes=shapes, version=1)
        return torch.onnx.ops.symbolic_multi_out(f'{_DOMAIN}::{_OPERATOR}', inputs, dict(number=number), **kinds)
    return _TracedPlaceholder.apply(number, [list(map(int, shape)) for shape in shapes], *inputs)


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Silences the exporter's warnings, since its graph is compared with torch afterwards."""
    logger = logging.getLogger('torch.onnx')
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')
            yield
    finally:
        logger.setLevel(level)


def _export_dynamo(model: nn.Module, inputs: Mapping[str, Tensor], axes: Axes, outputs: Sequence[str]) -> ModelProto:
    dynamic = {
        axis: step * torch.export.Dim(name, min=2) if step > 1 else torch.export.Dim.AUTO
        for axis, (name, step) in axes.items()
    }
    program = torch.onnx.export(
        model,
        tuple(inputs.values()),
        input_names=list(inputs),
        output_names=outputs,
        dynamic_shapes=(dynamic, *[None] * (len(inputs) - 1)),
        opset_version=_OPSET,
        dynamo=True,
        optimize=False,  # it would build on the placeholders' shapes, and each runtime optimises for itself
        verbose=False,
    )
    assert program is not None
    return program.model_proto


def _export_traced(model: nn.Module, inputs: Mapping[str, Tensor], axes: Axes, outputs: Sequence[str]) -> ModelProto:
    saved = BytesIO()
    torch.onnx.export(
        model,
        tuple(inputs.values()),
        saved,  # type: ignore[arg-type]
        input_names=list(inputs),
        output_names=outputs,
        dynamic_axes={next(iter(inputs)): {axis: name for axis, (name, _) in axes.items()}},
        opset_version=_TRACER_OPSET,
        custom_opsets={_DOMAIN: 1},
    )
    return onnx.load_from_string(saved.getvalue())


def record(
    model: nn.Module, inputs: Mapping[str, Tensor], axes: Axes, outputs: Sequence[str], graph: Graph
) -> ModelProto:
    """Records the model in standard operators, after any nodes that `graph` holds. `axes` are the first input's."""
    writers: list[Writer] = []
    token = _writers.set(writers)
    try:
        with _without_warnings(), torch.no_grad():
            recorded = (_export_dynamo if USES_TORCH_EXPORT else _export_traced)(model, inputs, axes, outputs)
    finally:
        _writers.reset(token)
    _resolve_cast_like(recorded)
    for node in recorded.graph.node:
        if node.domain == _DOMAIN:
            results = writers[node.attribute[0].i](graph, *(Value(graph, name) for name in node.input))
            for result, name in zip(results, node.output):
                graph.name(result, name)
        else:
            node.ClearField('doc_string')  # these two hold stack traces, with the paths of this machine
            node.ClearField('metadata_props')
            graph.nodes.append(node)
    _replace_nodes(recorded, graph)
    return recorded


def _resolve_cast_like(recorded: ModelProto) -> None:
    """Turns each CastLike into a Cast where the type is known, because onnxruntime would warn of it."""
    casts = [node for node in recorded.graph.node if node.op_type == 'CastLike']
    values = shape_inference.infer_shapes(recorded).graph.value_info if casts else ()
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    for node in casts:
        if types.get(node.input[1]):
            node.op_type = 'Cast'
            node.attribute.append(helper.make_attribute('to', types[node.input.pop()]))


def _replace_nodes(recorded: ModelProto, graph: Graph) -> None:
    """Swaps in the nodes of `graph`. It drops unused weights, and the recorded shapes, which placeholders falsify."""
    used = {name for node in graph.nodes for name in node.input}
    weights = [weight for weight in recorded.graph.initializer if weight.name in used]
    standard = [opset for opset in recorded.opset_import if opset.domain != _DOMAIN]
    for field in 'node', 'initializer', 'value_info', 'metadata_props':
        recorded.graph.ClearField(field)
    recorded.ClearField('opset_import')
    recorded.graph.node.extend(graph.nodes)
    recorded.graph.initializer.extend([*weights, *graph.constants])
    recorded.opset_import.extend(standard)


def declare(model: ModelProto, field: str, tensors: Mapping[str, tuple[type, Sequence[str | int]]]) -> None:
    """Sets the graph's 'input' or 'output' `field` from a NumPy type and a shape for each name."""
    model.graph.ClearField(field)
    for name, (dtype, shape) in tensors.items():
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        getattr(model.graph, field).append(helper.make_tensor_value_info(name, kind, shape))
