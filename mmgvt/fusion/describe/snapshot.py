"""Telling cheaply whether some blocks would still be described as they were."""

from __future__ import annotations

from dataclasses import is_dataclass
from itertools import chain
from operator import attrgetter, is_
from typing import Any, Iterable, Sequence

from torch import Tensor, nn

from .edits import HOOKS, global_hook
from .mixers import pads_map

_TENSOR_FORM = attrgetter('__class__', 'shape', 'dtype', 'device')  # all but the first follow a write to `.data`
_CLASS = attrgetter('__class__')


def _values(dicts: Iterable[Any]) -> list[object]:
    return list(chain.from_iterable(map(dict.values, dicts)))


def _are_the_same(now: Sequence[object], before: Sequence[object]) -> bool:
    """By identity, since `==` on two tensors would compare their values."""
    return len(now) == len(before) and all(map(is_, now, before))


class Snapshot:
    """Everything that `describe_block` can read of some blocks and their input, but for the weights' values.

    It notes every attribute of the blocks, of their submodules and of their classes, and not only those that a
    description uses. So a new setting cannot be overlooked, and any edit at all leads to a new description.
    """

    def __init__(self, blocks: Sequence[nn.Module], x: Tensor) -> None:
        self._blocks = list(blocks)
        self._modules = [module for block in blocks for module in block.modules()]
        self._classes = list(map(_CLASS, self._modules))
        self._class_dicts = [vars(base) for base in {base for kind in set(self._classes) for base in kind.__mro__[:-1]}]
        members = [vars(each)[name] for each in self._modules for name in ('_modules', '_parameters', '_buffers')]
        hooks = [vars(module)[name] for module in self._modules for name in HOOKS]
        settings = [vars(value) for value in _values(map(vars, blocks)) if is_dataclass(value)]
        self._filled = [each for each in (*members, *hooks, *settings) if each]
        self._empty = [each for each in (*members, *hooks) if not each]
        self._attributes = self._read_attributes()
        self._tensors = [value for value in self._attributes if isinstance(value, Tensor)]
        self._tensor_forms = list(map(_TENSOR_FORM, self._tensors))
        self._padding_mixers = [module for module in self._modules if getattr(module, 'pads_small_maps', False)]
        self._input_form = self._read_input(x)

    def _read_attributes(self) -> list[object]:
        attributes = _values(chain(map(vars, self._modules), self._filled))
        for class_dict in self._class_dicts:
            attributes += class_dict.values()
        return attributes

    def _read_input(self, x: Tensor) -> tuple[object, ...]:
        return x.shape[3:], x.dtype, x.device, [pads_map(mixer, x) for mixer in self._padding_mixers]

    def holds_a_graph(self) -> bool:
        """Whether keeping it would keep an autograd graph alive, as with weights that were computed for one call."""
        return not all(tensor.is_leaf for tensor in self._tensors)

    def matches(self, blocks: Sequence[nn.Module], x: Tensor) -> bool:
        """Whether `blocks` are the same blocks with no edit since, and `x` an input of the same kind."""
        return (
            _are_the_same(blocks, self._blocks)
            and not any(self._empty)
            and list(map(_CLASS, self._modules)) == self._classes
            and _are_the_same(self._read_attributes(), self._attributes)
            and list(map(_TENSOR_FORM, self._tensors)) == self._tensor_forms
            and self._read_input(x) == self._input_form
            and not global_hook()
        )
