"""Pretended GPUs for torch's CUDA build, in a process of its own. They need no driver, and hide any real GPU.

Their tensors claim to be on cuda:N, so CUDA branches, CUDA autocast and autograd all run, and mixing devices raises.
Behind each is a CPU tensor, or a meta one if only shapes matter. No CUDA kernel runs, so they know nothing of such
kernels' limits, rounding or speed.
"""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Callable, Iterator
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime import KernelInterface

from mmgvt.ops.torch_state import PLAIN_TENSORS
from mmgvt.ops.triton import launch

from . import cuda_operators, nccl, toolboxes
from .runtime import Runtime

_MIX_DEVICES = {'copy_', '_to_copy', 'index', 'index_put', 'index_put_', '_index_put_impl_'}


class GPUTensor(Tensor):
    """A tensor on a pretended GPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    behind: Tensor

    @staticmethod
    def __new__(cls, behind: Tensor, device: torch.device) -> GPUTensor:
        layout = dict(strides=behind.stride(), storage_offset=behind.storage_offset(), dtype=behind.dtype)
        tensor = Tensor._make_wrapper_subclass(cls, behind.shape, device=device, **layout)
        tensor.behind = behind
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), named=None):
        return GPU.current.run(operator, arguments, named or {})

    def __repr__(self) -> str:
        return f'GPUTensor({self.behind}, {self.device})'

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def data_ptr(self) -> int:
        return self.behind.data_ptr()

    def tolist(self) -> list:
        return self.cpu().tolist()


def _map_tensors(function: Callable[[Tensor], object], tree: object) -> object:
    """Applies `function` within lists, tuples and dicts. torch's `tree_map_only` is several times slower."""
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)([_map_tensors(function, x) for x in tree])
    return {key: _map_tensors(function, x) for key, x in tree.items()} if type(tree) is dict else tree


def behind(tree: object) -> object:
    """Returns the same nesting, with each `GPUTensor` replaced by the tensor behind it."""
    return _map_tensors(lambda tensor: getattr(tensor, 'behind', tensor), tree)


@lru_cache(maxsize=None)
def _is_composite(operator: OpOverload) -> bool:
    return operator._can_decompose()


class GPU(TorchDispatchMode):
    """While it is entered, 'cuda' means the pretended GPUs of `runtime`. Subclasses can watch what runs there."""

    current: GPU

    def __init__(self, with_values: bool, runtime: Runtime | None = None) -> None:
        super().__init__()
        self.storage, self.runtime = torch.device('cpu' if with_values else 'meta'), runtime or Runtime()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and guarding against it slows every operator

    def ran(self, operator: OpOverload, arguments: tuple, named: dict, out: object) -> None:
        """Called after each of torch's operators that touched a GPU."""

    def start_kernel(
        self, kernel: KernelInterface, programs: int, resources: launch.Resources, arguments: dict
    ) -> None:
        """Called for each Triton kernel. With values, Triton's interpreter must be on."""
        devices = {x.device for x in arguments.values() if isinstance(x, Tensor)}
        if any(device.type == 'cuda' for device in devices) and devices != {torch.device('cuda', self.runtime.index())}:
            raise ValueError(f'{kernel.__name__} starts on cuda:{self.runtime.index()}, with tensors on {devices}')
        if self.storage.type == 'cpu':
            with _disable_current_modes():
                kernel[(programs,)](**behind(arguments))

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        return self.run(operator, arguments, named or {})

    def run(self, operator: OpOverload, arguments: tuple, named: dict) -> object:
        """Runs one operator on the tensors behind its arguments."""
        tensors: list[Tensor] = []
        _map_tensors(tensors.append, (arguments, named))
        if operator.namespace == 'c10d':
            nccl.check_collective(arguments, tensors)
        source, target = next((x.device for x in tensors if isinstance(x, GPUTensor)), None), named.get('device')
        destination = source if target is None else torch.device(target)
        lands_on_gpu = destination is not None and destination.type == 'cuda'
        if source is None and not lands_on_gpu:
            return operator(*arguments, **named)
        if operator.namespace == 'mmgvt':  # our own operators, like composite ones, consist of others
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments, **named)
        if _is_composite(operator):
            with self:
                return operator.decompose(*arguments, **named)
        self._check(operator, tensors)
        if source is not None and source.index not in self.runtime.contexts:  # it was unpickled from another rank
            self.runtime.create_context(source, 'tensor')
        storage_named = named
        if target is not None and lands_on_gpu:
            destination = torch.device('cuda', self.runtime.create_context(destination, 'tensor'))
            storage_named = {**named, 'device': self.storage}
        out = cuda_operators.as_cuda_would(operator, behind(arguments), behind(storage_named))
        given = {id(getattr(x, 'behind', x)): x for x in tensors}  # an in-place operator returns its argument
        if torch.Tag.inplace_view in operator.tags and operator is not torch.ops.aten.detach_.default:
            with torch._C._DisableTorchDispatch():
                if operator is torch.ops.aten.resize_.default:  # which may outgrow the storage
                    arguments[0].data = GPUTensor(out, source)
                arguments[0].as_strided_(out.shape, out.stride(), out.storage_offset())

        def wrap(x: Tensor) -> Tensor:
            return given[id(x)] if id(x) in given else GPUTensor(x, destination) if lands_on_gpu else x

        out = _map_tensors(wrap, out)
        self.ran(operator, arguments, named, out)
        return out

    @staticmethod
    def _check(operator: OpOverload, tensors: list[Tensor]) -> None:
        name, devices = operator.overloadpacket.__name__, {x.device for x in tensors if x.is_cuda or x.dim()}
        if len(devices) > 1 and name not in _MIX_DEVICES:
            found = ' and '.join(sorted(map(str, devices)))
            raise RuntimeError(f'Expected all tensors to be on the same device, but {operator} got {found}')
        if name in cuda_operators.PRODUCTS and len({x.dtype for x in tensors}) > 1:
            raise RuntimeError(f'{operator} got {[x.dtype for x in tensors]}')


@contextmanager
def pretending(gpu: GPU) -> Iterator[GPU]:
    """Makes `gpu` serve all of this process's work on 'cuda'."""
    GPU.current = gpu
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # so that Module.to gives GPUTensors
    torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor(..., device='cuda') would pass the mode by
    attention = cuda_operators.fused_attention if gpu.storage.type == 'meta' else cuda_operators.formula_attention
    with ExitStack() as patches:
        patches.enter_context(gpu.runtime.installed())
        patches.enter_context(toolboxes.on_cuda())
        PLAIN_TENSORS.append(GPUTensor)
        patches.callback(PLAIN_TENSORS.remove, GPUTensor)
        patches.enter_context(mock.patch.multiple(launch, start=gpu.start_kernel, DIRECT=False))
        patches.enter_context(mock.patch.object(F, 'scaled_dot_product_attention', attention))
        with torch.autograd.set_multithreading_enabled(False), gpu:
            yield gpu
