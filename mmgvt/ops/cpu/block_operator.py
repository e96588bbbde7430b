"""`block.py` as a differentiable operator, and the one that turns its strips into a map again."""

from __future__ import annotations

from itertools import islice
from typing import Any, Iterator, Sequence

from torch import Tensor

from ..parameters import GELU, FeedForward, Linear, MaybeTensor, Norm
from ..registry import Derivative, Gradients, SavingDerivative, define
from . import block as by_kernels
from . import formulas, kernels, mixers
from .block import BlockInputs
from .interface import STRIP_TOKENS, Extent
from .kernels import Call
from .maps import as_rows, contiguous, empty, empty_strips, groups_of, to_rows
from .mixers import Form, MixerInputs

_MAX_MIXERS, _TENSORS_PER_MIXER, _OTHER_TENSORS = 2, 6, 12
_TENSORS = _OTHER_TENSORS + _MAX_MIXERS * _TENSORS_PER_MIXER
_ARGUMENTS = ', '.join(['Tensor x', *(f'Tensor? tensor{index}' for index in range(1, _TENSORS))])
_ARGUMENTS += ', int[] forms, float mixer_eps, float ffn_eps, SymInt[] extent, int precision'


def _tensors_of(block: BlockInputs) -> list[MaybeTensor]:
    """Flattens the inputs into a list, since an operator's derivative sees only tensors that are separate arguments."""
    tensors = [block.x, block.gate, *block.masks, *block.norm1[:2], *block.norm2[:2], *block.ffn.fc1, *block.ffn.fc2]
    for mixer in block.mixers:
        tensors += [*mixer.first, *mixer.second, *mixer.projection]
    return tensors + [None] * (_TENSORS - len(tensors))


def _unpacked(arguments: Sequence[Any]) -> tuple[Call, BlockInputs]:
    forms, mixer_eps, ffn_eps, extent, precision = arguments[_TENSORS : _TENSORS + 5]
    tensors: Iterator[Any] = map(contiguous, arguments[:_TENSORS])
    x, gate, mask1, mask2, *parameters = tensors
    pairs, numbers = map(Linear, parameters[::2], parameters[1::2]), iter(forms)
    norm1, norm2, fc1, fc2 = islice(pairs, 4)
    count = len(Form._fields)
    attention = [MixerInputs(Form(*islice(numbers, count)), *islice(pairs, 3)) for _ in range(len(forms) // count)]
    layers = Norm(*norm1, mixer_eps), attention, Norm(*norm2, ffn_eps), FeedForward(fc1, GELU, fc2)
    return Call(Extent(*extent), precision), BlockInputs(x, gate, (mask1, mask2), *layers)


def _run(*arguments: Any) -> list[Tensor]:
    return by_kernels.forward(*_unpacked(arguments), saves=arguments[-1])


def _allocate(*arguments: Any) -> list[Tensor]:
    (extent, _), block = _unpacked(arguments)
    groups, width = groups_of(block.x), block.x.shape[2]
    out = groups, extent.strips, width, STRIP_TOKENS
    saved = [out, *(shape for mixer in block.mixers for shape in mixers.saved_shapes(extent, mixer, width))]
    return [block.x.new_empty(shape) for shape in (out, (extent.images, groups, width), *saved * arguments[-1])]


def _differentiable(arguments: Sequence[Any]) -> list[int]:
    """Returns the indices of the tensors that are present, but for the masks."""
    return [index for index in (0, 1, *range(4, _TENSORS)) if arguments[index] is not None]


def _run_backward(dout: Tensor, dmean: MaybeTensor, saved: list[Tensor], *arguments: Any) -> list[MaybeTensor]:
    grads = _tensors_of(by_kernels.backward(*_unpacked(arguments), dout.contiguous(), contiguous(dmean), saved))
    return [grads[index] for index in _differentiable(arguments)]


def _allocate_backward(dout: Tensor, dmean: MaybeTensor, saved: list[Tensor], *arguments: Any) -> list[Tensor]:
    return [dout.new_empty(arguments[index].shape) for index in _differentiable(arguments)]


def _gradients(dout: MaybeTensor, dmean: MaybeTensor, results: Sequence[Tensor], *arguments: Any) -> Gradients:
    dout = results[0].new_zeros(results[0].shape) if dout is None else dout
    found = dict(zip(_differentiable(arguments), _backward(dout, dmean, list(results[2:]), *arguments[:-1])))
    return [found.get(index) for index in range(_TENSORS)]


def _formula(*arguments: Any) -> tuple[Tensor, Tensor]:
    call, block = _unpacked(arguments)
    return formulas.block(call.extent, block)


_backward = define(
    f'cpu_block_backward(Tensor dout, Tensor? dmean, Tensor[] saved, {_ARGUMENTS}) -> Tensor[]',
    _run_backward,
    _allocate_backward,
)
_operator = define(
    f'cpu_block({_ARGUMENTS}, bool saves) -> Tensor[]',
    _run,
    _allocate,
    SavingDerivative(_gradients, outputs=2, formula=_formula),
)


def fused_block(call: Call, block: BlockInputs, gradients: bool) -> tuple[Tensor, Tensor]:
    """Computes a block but for its gate. Returns the output in strips, and each image's mean of it."""
    tensors = _tensors_of(block)
    saves = gradients and any([tensor is not None and tensor.requires_grad for tensor in tensors])
    forms = [number for mixer in block.mixers for number in mixer.form]
    results = _operator(*tensors, forms, block.norm1.eps, block.norm2.eps, list(call.extent), call.precision, saves)
    return results[0], results[1]


def _run_to_map(x: Tensor, gate: MaybeTensor, extent: list[int]) -> Tensor:
    groups, _, width, _ = x.shape
    out = empty(*extent, groups * width)
    kernels.norm_linear(Call(Extent(*extent)), x=x, gate=contiguous(gate), normed=out.view(-1, groups, width))
    return out


def _run_to_map_backward(grad: Tensor, x: Tensor, gate: MaybeTensor) -> list[Tensor]:
    (groups, _, width, _), extent = x.shape, Extent(*grad.shape[:3])
    dx, dgate = empty_strips(extent, groups, width), None if gate is None else empty(*gate.shape)
    rows = as_rows(grad, groups, width)
    kernels.norm_linear_backward(Call(extent), dshortcut=rows, x=x, gate=contiguous(gate), dx=dx, dgate=dgate)
    return [dx] if dgate is None else [dx, dgate]


def _to_map_formula(x: Tensor, gate: MaybeTensor, extent: list[int]) -> Tensor:
    return formulas.scaled(to_rows(x, Extent(*extent)), gate).reshape(*extent, -1)


_to_map_backward = define(
    'strips_to_map_backward(Tensor grad, Tensor x, Tensor? gate) -> Tensor[]',
    _run_to_map_backward,
    lambda grad, *tensors: [grad.new_empty(tensor.shape) for tensor in tensors if tensor is not None],
)
# gate * x, from strips to (B, H, W, C).
strips_to_map = define(
    'strips_to_map(Tensor x, Tensor? gate, SymInt[] extent) -> Tensor',
    _run_to_map,
    lambda x, gate, extent: x.new_empty(*extent, x.shape[0] * x.shape[2]),
    Derivative(lambda grad, x, gate, _: [*_to_map_backward(grad, x, gate), None][:2], _to_map_formula),
)
