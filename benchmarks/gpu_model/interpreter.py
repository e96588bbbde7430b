"""Makes Triton's interpreter faster, and makes it round to bfloat16 as a GPU does."""

from __future__ import annotations

import dataclasses
from functools import lru_cache
from types import SimpleNamespace
from typing import Callable, Sequence

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from .replay import replay_common_operations

_convert_float, _patch_lang = interpreter._convert_float, interpreter._patch_lang
_get_np_dtype = interpreter._get_np_dtype
_first_block_type_init, _first_tensor_init = tl.block_type.__init__, tl.tensor.__init__
_patched_modules: set[str] = set()
_block_type_fields: dict[tuple, dict] = {}
_tensor_fields: dict[str, dict] = {}


def _convert(values: np.ndarray, source: tl.dtype, target: tl.dtype, rounding: object) -> np.ndarray:
    """Returns the bits of `values` in the `target` type. Triton's own function truncates to bfloat16."""
    if source.is_bf16() and target.is_fp32():
        return values.astype(np.uint32) << 16
    if source.is_fp32() and target.is_bf16() and rounding is None:
        bits = values.view(np.uint32)
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16)
    return _convert_float(values, source, target, rounding)


def _patch_lang_once(function: Callable) -> SimpleNamespace:
    """Patches `triton.language` once. The interpreter does it at each call of one kernel function from another."""
    if function.__module__ not in _patched_modules:
        _patch_lang(function)
        if not _patched_modules:
            replay_common_operations()
        _patched_modules.add(function.__module__)
        # Before Triton 3.7 it calls int() on an array of one element, which recent NumPy refuses.
        tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    return SimpleNamespace(restore=lambda: None)


def _numpy_type(dtype: tl.dtype) -> np.dtype:
    """Returns the NumPy type from a cache. The interpreter builds its table of types again at each call."""
    scalar = dtype.scalar
    return _numpy_scalar_type(scalar.name) if type(scalar) is tl.dtype else _get_np_dtype(dtype)


@lru_cache(maxsize=None)
def _numpy_scalar_type(name: str) -> np.dtype:
    return _get_np_dtype(tl.dtype(name))


def _init_block_type(self: tl.block_type, element_ty: tl.dtype, shape: Sequence) -> None:
    """Copies the fields of an equal type if one was built before. Each operation of a kernel builds several."""
    key = element_ty.name, *(getattr(length, 'value', length) for length in shape)
    if key not in _block_type_fields:
        _first_block_type_init(self, element_ty, shape)
        _block_type_fields[key] = dict(vars(self))
    vars(self).update(_block_type_fields[key], element_ty=element_ty)


def _init_tensor(self: tl.tensor, handle: object, type: tl.dtype) -> None:
    """Copies the shape of a tensor of this type if one was built before."""
    if type.name not in _tensor_fields:
        _first_tensor_init(self, handle, type)
        _tensor_fields[type.name] = dict(vars(self), handle=None)
    vars(self).update(_tensor_fields[type.name], handle=handle, type=type, dtype=type.scalar)


def speed_up() -> None:
    """Patches the interpreter for good, so this process can no longer compile a kernel."""
    interpreter._convert_float, interpreter._patch_lang = _convert, _patch_lang_once
    interpreter._get_np_dtype = _numpy_type
    tl.block_type.__init__, tl.tensor.__init__ = _init_block_type, _init_tensor
    # It computes each integer sum a second time in 64 bits, for an assertion that runs only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
