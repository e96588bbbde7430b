"""Tells cheaply whether some blocks would still be described as they were."""

from __future__ import annotations

from dataclasses import is_dataclass
from operator import attrgetter, getitem, is_
from types import FunctionType
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from .edits import HOOKS, KNOWN_METHODS, global_hook
from .mixers import pads_map

_TENSOR_FORM = attrgetter('__class__', 'shape', 'dtype', 'device')  # all but the first follow a write to `.data`
_ANY_MAP = torch.empty(0, 1, 1, 0)  # for a caller to whom the input makes no difference
_MEMBERS = ('_modules', '_parameters', '_buffers')
_BOOKKEEPING = set(vars(nn.Module())) - {'training'}  # half of a module's attributes, of which only a few count


def _is_relevant(key: str, value: object, owner: Mapping[str, object]) -> bool:
    """Returns whether a description could depend on an attribute. Dunder names and unknown methods do not count."""
    if isinstance(owner, dict):
        return key not in _BOOKKEEPING
    return key in KNOWN_METHODS or not (key.startswith('__') or isinstance(value, FunctionType))


def _computes_attributes(kind: type) -> bool:
    """Returns whether a class has a property or the like, whose value can change while its attributes do not."""
    if kind.__module__.startswith('torch.'):
        return False
    methods, members = (FunctionType, staticmethod, classmethod), vars(kind)
    descriptors = [key for key, x in members.items() if hasattr(x, '__get__') and not isinstance(x, methods)]
    return any(not key.startswith('__') for key in descriptors) or bool(
        {'__getattr__', '__getattribute__'} & {*members}
    )


class _Entries:
    """Keys of many dicts, which are all looked up without a line of Python for each."""

    def __init__(self, entries: Sequence[tuple[Mapping[str, Any], str]]) -> None:
        self._owners, self._keys = [owner for owner, _ in entries], [key for _, key in entries]

    def values(self) -> Iterator[Any]:
        return map(getitem, self._owners, self._keys)


class Snapshot:
    """Everything that `describe_block` can read of some blocks and their input, but for the weights' values.

    It notes the attributes of the blocks, of their submodules and of their classes, and not only those that a
    description uses. So a new setting cannot be overlooked, and any edit at all leads to a new description.
    """

    def __init__(self, blocks: Sequence[nn.Module], x: Tensor = _ANY_MAP) -> None:
        self._blocks = list(blocks)
        self._modules = [module for block in blocks for module in block.modules()]
        self._classes = list(map(type, self._modules))
        self._vars = list(map(vars, self._modules))
        # A dict that is empty, as most of a module's are, need only stay so.
        containers = [(attributes, name) for attributes in self._vars for name in (*_MEMBERS, *HOOKS)]
        self._empty = _Entries([(attributes, name) for attributes, name in containers if not attributes[name]])
        filled = [(attributes, name) for attributes, name in containers if attributes[name]]
        specs = [vars(value) for block in blocks for value in vars(block).values() if is_dataclass(value)]
        self._bases = {base for kind in set(self._classes) for base in kind.__mro__[:-1]}
        classes = [vars(base) for base in self._bases]
        self._dicts = [*self._vars, *(attributes[name] for attributes, name in filled), *specs, *classes]
        self._lengths = list(map(len, self._dicts))
        entries = [(each, key) for each in self._dicts for key in each if _is_relevant(key, each[key], each)]
        self._entries = _Entries([*filled, *entries])
        self._values = list(self._entries.values())
        self._tensors = [value for value in self._values if isinstance(value, Tensor)]
        self._tensor_forms = list(map(_TENSOR_FORM, self._tensors))
        self._padding_mixers = [module for module in self._modules if getattr(module, 'pads_small_maps', False)]
        self._input_form, self._global_hook = self._read_input(x), global_hook()

    def _read_input(self, x: Tensor) -> tuple[object, ...]:
        return x.shape[3:], x.dtype, x.device, [pads_map(mixer, x) for mixer in self._padding_mixers]

    def _has_same_attributes(self) -> bool:
        if list(map(len, self._dicts)) != self._lengths or not all(map(is_, map(vars, self._modules), self._vars)):
            return False
        try:
            return not any(self._empty.values()) and all(map(is_, self._entries.values(), self._values))
        except KeyError:  # one was deleted, and another added
            return False

    def is_cacheable(self) -> bool:
        """Returns False if the snapshot could miss a change, or would keep alive the graph of computed weights."""
        return all(tensor.is_leaf for tensor in self._tensors) and not any(map(_computes_attributes, self._bases))

    def matches(self, blocks: Sequence[nn.Module], x: Tensor = _ANY_MAP) -> bool:
        """Returns whether `blocks` are the same blocks with no edit since, and `x` an input of the same kind."""
        return (
            len(blocks) == len(self._blocks)
            and all(map(is_, blocks, self._blocks))
            and list(map(type, self._modules)) == self._classes
            and self._has_same_attributes()
            and list(map(_TENSOR_FORM, self._tensors)) == self._tensor_forms
            and self._read_input(x) == self._input_form
            and global_hook() == self._global_hook
        )
