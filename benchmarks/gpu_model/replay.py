"""Skips Triton's front end in the interpreter, where checking each operation's types takes most of the time.

The front end turns an operation into calls of a builder, and sees only types and constants, never a tensor's values. So
the calls are recorded once for each combination of those, and replayed. Triton's builder still computes every value.
"""

from __future__ import annotations

from typing import Any, Callable

import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder

_ARITHMETIC = 'add', 'sub', 'mul', 'truediv', 'floordiv', 'mod', 'and', 'or', 'xor', 'lshift'
_OPERATORS = *_ARITHMETIC, *(f'r{name}' for name in _ARITHMETIC), 'lt', 'le', 'gt', 'ge', 'eq', 'ne', 'neg', 'invert'
_BROADCASTS = 'create_splat', 'create_broadcast'


class _Recording:
    """The builder calls of one operation. They read and write the slots of a list, which has the operands first."""

    def __init__(self, operands: list[TensorHandle], elementwise: bool) -> None:
        self.elementwise = elementwise
        self.values: list[Any] = list(operands)  # then constants, and a None for each call's result
        self.slots = {id(handle): slot for slot, handle in enumerate(operands)}
        self.steps: list[tuple[Callable, list[int], int]] = []
        self._alive = list(operands)  # so that no id is used twice

    def slot_of(self, value: object) -> int:
        if id(value) in self.slots:
            return self.slots[id(value)]
        self.values.append(value)
        return len(self.values) - 1

    def add(self, name: str, method: Callable, arguments: tuple, result: object) -> None:
        """Records a call, unless its result is a constant."""
        if not any(id(argument) in self.slots for argument in arguments):
            return
        inputs = [self.slot_of(argument) for argument in arguments]
        if self.elementwise and name in _BROADCASTS:  # NumPy broadcasts by itself
            output = next(self.slots[id(argument)] for argument in arguments if id(argument) in self.slots)
        else:
            output = self.slot_of(None)
            self.steps.append((method, inputs, output))
        if isinstance(result, TensorHandle):
            self.slots[id(result)] = output
            self._alive.append(result)


class _RecordingBuilder(InterpreterBuilder):
    """The builder's class while an operation is recorded."""

    recording: _Recording

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith('create_'):
            return super().__getattribute__(name)
        method = getattr(InterpreterBuilder, name).__get__(self)

        def call(*arguments: object) -> object:
            self.__class__ = InterpreterBuilder  # its calls of itself are not recorded
            result = method(*arguments)
            self.__class__ = _RecordingBuilder
            self.recording.add(name, method, arguments, result)
            return result

        return call


def _record(operation: Callable, args: tuple, kwargs: dict, elementwise: bool) -> tuple[tl.tensor, Callable]:
    """Runs an operation. Returns its result, and a function that repeats it on other operands of the same types."""

    def distinct(x: object) -> object:  # or x * x would be recorded as a square
        return tl.tensor(TensorHandle(x.handle.data, x.handle.dtype), x.type) if type(x) is tl.tensor else x

    args, kwargs = tuple(map(distinct, args)), {name: distinct(x) for name, x in kwargs.items()}
    operands = [x.handle for x in (*args, *kwargs.values()) if type(x) is tl.tensor]
    recording = _RecordingBuilder.recording = _Recording(operands, elementwise)
    interpreter_builder.__class__ = _RecordingBuilder
    try:
        result = operation(*args, **kwargs)
    finally:
        interpreter_builder.__class__ = InterpreterBuilder
    last, steps = recording.slot_of(result.handle), recording.steps
    constants, fields = recording.values[len(operands) :], dict(vars(result), handle=None)

    def repeat(values: list) -> tl.tensor:
        values += constants
        for method, inputs, output in steps:
            values[output] = method(*map(values.__getitem__, inputs))
        tensor = object.__new__(tl.tensor)
        tensor.__dict__ = {**fields, 'handle': values[last]}
        return tensor

    return result, repeat


def _replayed(operation: Callable, elementwise: bool) -> Callable:
    repeats: dict[tuple, Callable] = {}
    tensor = tl.tensor

    def run(*args: object, **kwargs: object) -> tl.tensor:
        if type(interpreter_builder) is _RecordingBuilder:  # as a part of another operation
            return operation(*args, **kwargs)
        operands, words = [], [*kwargs]
        for x in (*args, *kwargs.values()) if kwargs else args:
            if type(x) is tensor:
                operands.append(x.handle)
                words.append(x.type.name)
            else:
                words.append(repr(x))
        key = tuple(words)
        repeat = repeats.get(key)
        if repeat is not None:
            return repeat(operands)
        result, repeats[key] = _record(operation, args, kwargs, elementwise)
        return result

    return run


def replay_common_operations() -> None:
    """Patches the operations that kernels use most. The interpreter must have patched `triton.language` before."""
    for owner, names, elementwise in (
        (tl.tensor, [f'__{name}__' for name in _OPERATORS], True),
        (tl.tensor, ['__getitem__', 'to'], False),
        (tl, ['minimum', 'maximum', 'where'], True),
        (tl, ['arange', 'load', 'store', 'dot', 'exp2', 'trans'], False),
    ):
        for name in names:
            setattr(owner, name, _replayed(getattr(owner, name), elementwise))
