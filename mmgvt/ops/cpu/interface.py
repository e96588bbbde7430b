"""The C interface of the kernels: a mirror of each struct in csrc, and of each exported function's arguments."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_double, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..parameters import GELU, Activation, FeedForward, Linear, MaybeTensor, Norm

VERSION = 5  # kInterfaceVersion
OUT_OF_MEMORY, WRONG_ELEMENT_TYPE = 1, 2  # Status
FLOAT32, BFLOAT16 = 0, 1  # Precision
ROW_ALIGNMENT = 16  # kRowAlignment
STRIP_TOKENS = 64  # kStripTokens
PANEL = 64  # kPanel
_MAX_AXES = 5  # kMaxAxes
_ELEMENT_TYPES = {torch.float32: 0, torch.int32: 1, torch.bool: 2}  # ElementType

# A kernel leaves out a layer that has no weight.
_NO_WEIGHT: Any = None
NO_NORM, NO_LINEAR, NO_ACTIVATION = Norm(_NO_WEIGHT), Linear(_NO_WEIGHT), Activation()
NO_FFN = FeedForward(NO_LINEAR, GELU, NO_LINEAR)


class CTensor(ctypes.Structure):
    """`Tensor` in C++. It does not keep the torch tensor alive."""

    _fields_ = [('data', c_void_p), ('type', c_int64), ('size', c_int64 * _MAX_AXES), ('stride', c_int64 * _MAX_AXES)]

    @classmethod
    def of(cls, tensor: Tensor) -> CTensor:
        """Returns a view of `tensor`, and raises if the kernels cannot read it."""
        if tensor.dtype not in _ELEMENT_TYPES or not tensor.is_cpu:
            raise TypeError(f'The CPU kernels cannot take {tensor.dtype} on {tensor.device}')
        size, stride = tuple(tensor.shape), tensor.stride()
        if 0 in size or (stride[-1] != 1 and size[-1] > 1):
            raise ValueError(f'The CPU kernels need contiguous rows, not {size} with strides {stride}')
        return cls(tensor.data_ptr(), _ELEMENT_TYPES[tensor.dtype], size, stride)


class Extent(NamedTuple):
    """The size of a map."""

    images: int
    height: int
    width: int

    @property
    def tokens(self) -> int:
        """The number of tokens in all images."""
        return self.images * self.height * self.width

    @property
    def strips(self) -> int:
        """The number of strips that hold the tokens."""
        return (self.tokens + STRIP_TOKENS - 1) // STRIP_TOKENS


class NormedFFN(NamedTuple):
    """An FFN with the norm before it. This is `FeedForward` in C++, which lists the same members without nesting."""

    norm: Norm
    ffn: FeedForward


class Attended(NamedTuple):
    """The maps that go into an attention and the one that comes out, or their gradients."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: MaybeTensor = None


class Neighborhoods(NamedTuple):
    """The settings of neighbourhood attention."""

    table: MaybeTensor
    kernel: int
    dilation: int


class Windows(NamedTuple):
    """The settings of window attention, or the gradients of their tensors."""

    table: Tensor
    padding: MaybeTensor
    side: int
    shift: int


class Patches(NamedTuple):
    """The settings of a convolution."""

    side: int
    stride: int
    padding: int


STRUCTS: dict[type, Any] = {}  # from each mirrored tuple to its C type


def _mirror(kind: Any, *fields: type) -> Any:
    members = [(name, STRUCTS.get(field, field)) for name, field in zip(kind._fields, fields)]
    STRUCTS[kind] = type(kind.__name__, (ctypes.Structure,), dict(_fields_=members))
    return POINTER(STRUCTS[kind])


_ABSENT, _TENSOR, _INT = CTensor(), POINTER(CTensor), c_int64
_EXTENT = _mirror(Extent, _INT, _INT, _INT)
_NORM = _mirror(Norm, CTensor, CTensor, c_double, _INT)
_LINEAR = _mirror(Linear, CTensor, CTensor)
_ACTIVATION = _mirror(Activation, CTensor, CTensor, _INT)
_mirror(FeedForward, Linear, Activation, Linear)
_FFN = _mirror(NormedFFN, Norm, FeedForward)
_ATTENDED = _mirror(Attended, CTensor, CTensor, CTensor, CTensor)
_NEIGHBORHOODS = _mirror(Neighborhoods, CTensor, _INT, _INT)
_WINDOWS = _mirror(Windows, CTensor, CTensor, _INT, _INT)
_PATCHES = _mirror(Patches, _INT, _INT, _INT)


def to_c(value: Any) -> object:
    """Converts a kernel's argument: a tensor, None for an absent one, a tuple in STRUCTS, or a number."""
    if value is None:
        return _ABSENT
    if isinstance(value, Tensor):
        return CTensor.of(value)
    return STRUCTS[type(value)](*map(to_c, value)) if isinstance(value, tuple) else value


# Each kernel's last argument is the number of threads, and its result is a Status.
KERNEL_ARGUMENTS: dict[str, list[type]] = {
    'add_resized': [_TENSOR, _INT, _TENSOR, _INT],
    'add_resized_convolution': [_TENSOR, _TENSOR, _INT, _INT, _TENSOR, _INT],
    'argmax': [_TENSOR, _TENSOR, _INT],
    'convolution': [_EXTENT, _TENSOR, _PATCHES, _LINEAR, _NORM, _TENSOR, _INT, _INT],
    'convolution_weight_grad': [_EXTENT, _TENSOR, _TENSOR, _PATCHES, _TENSOR, _INT, _INT],
    'dense_attention': [_EXTENT, _ATTENDED, _INT, _INT, _TENSOR, _INT],
    'dense_attention_backward': [_EXTENT, _ATTENDED, _ATTENDED, *[_INT] * 4],
    'depthwise': [_EXTENT, _TENSOR, _TENSOR, _LINEAR, _TENSOR, _INT],
    'ffn_backward': [_EXTENT, *[_TENSOR] * 3, _FFN, _TENSOR, _TENSOR, _FFN, _INT, _INT],
    'neighborhood_attention': [_EXTENT, _ATTENDED, _INT, _NEIGHBORHOODS, _INT],
    'neighborhood_attention_backward': [_EXTENT, _ATTENDED, _ATTENDED, _INT, _NEIGHBORHOODS, _TENSOR, _INT],
    'norm_linear': [_EXTENT, _TENSOR, _TENSOR, _NORM, _TENSOR, _LINEAR, _ACTIVATION, _TENSOR, _INT, _INT],
    'norm_linear_backward': [_EXTENT, *[_TENSOR] * 5, _NORM, _LINEAR, *[_TENSOR] * 4, _NORM, _LINEAR, *[_INT] * 3],
    'output_norm': [_EXTENT, _TENSOR, _NORM, _TENSOR, _INT],
    'paste_masks': [_TENSOR, _TENSOR, c_double, _TENSOR, _INT],
    'pool': [_EXTENT, _TENSOR, _EXTENT, _TENSOR, _INT],
    'projection_ffn': [_EXTENT, *[_TENSOR] * 3, _LINEAR, *[_TENSOR] * 3, _FFN, *[_TENSOR] * 6, _INT, _INT],
    'resize_planes': [_TENSOR, _INT, _TENSOR, _INT],
    'roi_align': [_TENSOR, _TENSOR, _INT, _INT, _TENSOR, _INT],
    'roi_align_backward': [_TENSOR, _TENSOR, _INT, _TENSOR, _INT],
    'window_attention': [_EXTENT, _ATTENDED, _INT, _WINDOWS, _INT],
    'window_attention_backward': [_EXTENT, _ATTENDED, _ATTENDED, _INT, _WINDOWS, _WINDOWS, _INT],
    'winograd': [*[_TENSOR] * 3, _INT, _TENSOR, _INT],
    'winograd_weight_grad': [*[_TENSOR] * 5, _INT],
    'winograd_weights': [_TENSOR, _TENSOR, _INT],
}
RUNTIME_ARGUMENTS: dict[str, list[type]] = {
    'bfloat16_level': [],
    'instruction_level': [],
    'interface_version': [],
    'prefer_huge_pages': [c_void_p, c_int64],
    'use_thread_pool': [c_void_p],
}
