"""Writes ONNX nodes as Python expressions: `graph.Softmax(q @ k + mask, axis=-1)`."""

from __future__ import annotations

import hashlib
from functools import partial, partialmethod
from typing import Any, Callable, Sequence, Union

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

Operand = Union['Value', Tensor, np.ndarray, float, Sequence[float], None]  # None leaves out an optional input


class Value:
    """Stands for a tensor in the graph. Its methods mean what torch's or NumPy's do, but `//` rounds towards zero."""

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph, self.name = graph, name

    def _apply(self, operator: str, other: Operand) -> Value:
        return self.graph.node(operator, self, other)

    __add__, __sub__ = partialmethod(_apply, 'Add'), partialmethod(_apply, 'Sub')
    __mul__, __matmul__ = partialmethod(_apply, 'Mul'), partialmethod(_apply, 'MatMul')
    __truediv__, __floordiv__ = partialmethod(_apply, 'Div'), partialmethod(_apply, 'Div')
    __mod__, __and__ = partialmethod(_apply, 'Mod'), partialmethod(_apply, 'And')
    __lt__, __gt__ = partialmethod(_apply, 'Less'), partialmethod(_apply, 'Greater')
    __ge__ = partialmethod(_apply, 'GreaterOrEqual')

    def reshape(self, *sizes: Value | int) -> Value:
        """Reshapes to scalar sizes, of which a 0 keeps the size of its axis."""
        return self.graph.Reshape(self, self.graph.vector(*sizes))

    def permute(self, *order: int) -> Value:
        return self.graph.Transpose(self, perm=order)

    def unsqueeze(self, *axes: int) -> Value:
        return self.graph.Unsqueeze(self, axes)

    def take(self, indices: Operand, axis: int = 0) -> Value:
        return self.graph.Gather(self, indices, axis=axis)

    def part(self, start: Value | int, stop: Value | int, axis: int = 0) -> Value:
        """Slices one axis from `start` to `stop`."""
        return self.graph.Slice(self, self.graph.vector(start), self.graph.vector(stop), [axis])

    def size(self, axis: int) -> Value:
        return self.graph.Shape(self).take(axis)

    def to(self, dtype: type) -> Value:
        return self.graph.Cast(self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class Graph:
    """Collects nodes and their constants. Any capitalised attribute is the ONNX operator of that name.

    Asking for the same node twice gives the same value, so what several blocks need is computed once.
    """

    def __init__(self, prefix: str = 'gvt') -> None:
        self.prefix = prefix  # of the names, which must differ between two graphs that are joined
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._cache: dict[tuple, Value] = {}

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return partial(self.node, operator)

    def node(self, operator: str, *inputs: Operand, outputs: int = 1, **attributes: Any) -> Value:
        """Adds a node, and returns the last of its outputs."""
        names = ['' if each is None else self.value(each).name for each in inputs]
        key = (operator, *names, repr(attributes))
        if key not in self._cache:
            results = [f'{self.prefix}/{operator}_{len(self._cache)}_{index}' for index in range(outputs)]
            self.nodes.append(helper.make_node(operator, names, results, results[0], **attributes))
            self._cache[key] = Value(self, results[-1])
        return self._cache[key]

    def value(self, operand: Operand) -> Value:
        """Returns a `Value` as it is, and anything else as a constant in float32 or int64."""
        if isinstance(operand, Value):
            return operand
        array = np.asarray(operand.detach().cpu() if isinstance(operand, Tensor) else operand)
        array = array.astype(np.float32 if array.dtype.kind == 'f' else np.int64)
        key = (array.dtype.kind, array.shape, hashlib.sha256(array.tobytes()).digest())
        if key not in self._cache:
            self._cache[key] = Value(self, f'{self.prefix}/constant_{len(self._cache)}')
            self.constants.append(numpy_helper.from_array(array, self._cache[key].name))
        return self._cache[key]

    def name(self, value: Value, name: str) -> None:
        """Gives `value` a second name, such as that of an output."""
        self.nodes.append(helper.make_node('Identity', [value.name], [name]))

    def vector(self, *scalars: Value | int) -> Value:
        """Stacks scalars into a tensor of one dimension."""
        if not any(isinstance(each, Value) for each in scalars):
            return self.value(np.array(scalars))
        return self.Concat(*(self.value(each).unsqueeze(0) for each in scalars), axis=0)

    def arange(self, stop: Value | int) -> Value:
        return self.Range(0, stop, 1)
