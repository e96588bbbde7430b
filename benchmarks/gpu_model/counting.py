"""Counts what a step launches on the pretended GPU, and the bytes that it moves and saves.

A kernel's bytes are its distinct inputs and its outputs, each once. There is no credit for the L2 cache between
kernels, and no charge for reading a tensor twice within one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from . import triton_costs
from .pretend import GPU, GPUTensor, behind
from .runtime import Runtime

_NO_KERNEL = {'empty', 'empty_like', 'empty_strided', 'new_empty', 'new_empty_strided', '_unsafe_view', 'lift_fresh'}
_READ_NOTHING = {'fill_', 'zero_', 'bernoulli_', 'new_zeros', 'new_ones', 'new_full', 'zeros_like', 'ones_like'}
_TENSORS_IN_ONE_CAT = 64  # CUDA's cat takes at least so many in a launch
_FLASH_TILE, _FLASH_HEAD = 64, 32  # fused attention computes whole tiles, at no narrower a head


@dataclass
class Call:
    """One operator or Triton kernel. A view or an allocation has no launches, but takes the host's time."""

    name: str
    launches: int = 0
    bytes_moved: int = 0
    flops: int = 0
    kind: str = 'half'  # of the arithmetic: 'half', 'float32' or 'attention'
    norm_rows: int = 0
    triton: triton_costs.Launch | None = None


class Step(NamedTuple):
    """What one step did."""

    calls: list[Call]
    bytes_saved: int  # for the backward pass, beside the weights

    def totals(self) -> dict[str, int]:
        """Returns the launches, the bytes moved and the bytes saved."""
        launches, moved = sum(call.launches for call in self.calls), sum(call.bytes_moved for call in self.calls)
        return dict(launches=launches, bytes_moved=moved, bytes_saved=self.bytes_saved)


def size(tensor: Tensor) -> int:
    """Returns a tensor's size in bytes. An axis that is broadcast counts once."""
    return tensor.element_size() * math.prod(length for length, step in zip(tensor.shape, tensor.stride()) if step)


def _on_gpu(tree: object) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, GPUTensor)]


def _operator_call(name: str, arguments: tuple, inputs: list[Tensor], outputs: list[Tensor]) -> Call:
    read, written, backward = sum(map(size, inputs)), sum(map(size, outputs)), name.endswith('backward')
    if name in _READ_NOTHING:
        return Call(name, 1, written)
    if name == 'copy_':
        return Call(name, 1, size(arguments[1]) + written)
    if name == 'cat':
        return Call(name, math.ceil(len(inputs) / _TENSORS_IN_ONE_CAT), read + written)
    if name in ('index', 'index_select'):  # the source is read only where it is taken
        return Call(name, 1, 2 * written + sum(map(size, inputs[1:])))
    if name in ('index_copy_', 'index_add_'):
        return Call(name, 1, size(arguments[2]) + size(arguments[3]) * (3 if name == 'index_add_' else 2))
    if name in ('mm', 'bmm', 'addmm', 'baddbmm', 'baddbmm_'):
        flops, kind = 2 * outputs[0].numel() * inputs[-1].shape[-2], 'float32' if outputs[0].itemsize == 4 else 'half'
        spread_bias = name == 'baddbmm'  # which has no epilogue, so its bias is first copied over the result
        return Call(name, 1 + spread_bias, read + written * (3 if spread_bias else 1), flops, kind)
    if name.startswith('convolution'):  # cuDNN, and then the bias or a sum of parts
        result, weight = (arguments[0], arguments[2]) if backward else (outputs[0], arguments[1])
        passes = sum(arguments[-1][:2]) if backward else 1
        return Call(name, 2 * passes, read + written, 2 * passes * result.numel() * weight.shape[1:].numel())
    if name.startswith('native_layer_norm'):  # the weights' gradient takes a second kernel, which reads it all again
        passes, shape = 2 if backward and arguments[-1][1] else 1, inputs[0].shape
        return Call(name, passes, passes * read + written, norm_rows=shape[:-1].numel())
    if name.startswith('_scaled_dot_product'):
        q, k = inputs[1:3] if backward else inputs[:2]
        scores = q.shape[:2].numel() * math.prod(math.ceil(x.shape[2] / _FLASH_TILE) * _FLASH_TILE for x in (q, k))
        flops = (10 if backward else 4) * scores * max(_FLASH_HEAD, q.shape[3])
        return Call(name, 3 if backward else 1, read + written, flops, 'attention')
    return Call(name, 1, read + written)


class CountingGPU(GPU):
    """Keeps a `Call` for everything that runs. It has shapes, and no values."""

    def __init__(self, runtime: Runtime | None = None) -> None:
        super().__init__(with_values=False, runtime=runtime)
        self.calls: list[Call] = []

    def ran(self, operator, arguments: tuple, named: dict, out: object) -> None:
        name, outputs = operator.overloadpacket.__name__, _on_gpu(out)
        if operator.is_view or name in _NO_KERNEL or not outputs:
            self.calls.append(Call(name))
        else:
            self.calls.append(_operator_call(name, arguments, _on_gpu(arguments), outputs))

    def start_kernel(self, kernel, programs: int, resources, arguments: dict) -> None:
        launch = triton_costs.Launch(kernel, programs, resources, behind(arguments))
        moved, flops = triton_costs.bytes_moved(launch), triton_costs.flops(launch)
        self.calls.append(Call(kernel.__name__, 1, moved, flops, triton=launch))

    def forward(self, model: nn.Module, images: Tensor, train: bool, dtype: torch.dtype | None) -> tuple[list, int]:
        """Runs a forward pass, under autocast unless `dtype` is None. Returns the outputs and the bytes saved."""
        saved: dict[int, Tensor] = {}

        def keep(tensor: Tensor) -> Tensor:
            saved[behind(tensor).untyped_storage()._cdata] = behind(tensor)
            return tensor

        model.train(train)
        model.zero_grad()
        self.calls = []
        with torch.set_grad_enabled(train), torch.autocast('cuda', dtype, enabled=dtype is not None):  # noqa: SIM117
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                maps = list(model(images))
        weights = {behind(weight).untyped_storage()._cdata for weight in model.parameters()}
        return maps, sum(x.untyped_storage().nbytes() for key, x in saved.items() if key not in weights)

    def step(self, model: nn.Module, images: Tensor, train: bool, dtype: torch.dtype | None) -> Step:
        """Counts one step of inference, or of a forward and a backward pass."""
        maps, saved = self.forward(model, images, train, dtype)
        if train:
            torch.autograd.backward(maps, [torch.empty_like(x) for x in maps])
        return Step(self.calls, saved)
