"""Our registered operators, and the interface to the C++ behind them."""

import ctypes
import re
import subprocess

import pytest
import torch
from helpers import KERNEL_DEVICE, ROOT, SMALL, small
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from mmgvt.ops.cpu import heads, interface, kernels, library
from mmgvt.ops.eager.linear import strided_linear

SOURCES = ''.join(path.read_text() for path in sorted((ROOT / 'mmgvt/ops/cpu/csrc').iterdir()))
REGISTERED = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith('mmgvt::'))
DIFFERENTIABLE = (
    'linear',
    'strided_linear',
    'ffn_half',
    'neighborhood',
    'packed_neighborhood',
    'convolution',
    'convolve_3x3',
    'strips_to_map',
)
SAVING = ('cpu_block', 'fused_blocks', 'local_attention', 'grouped_norm')  # differentiable if they were told to keep


class Calls(TorchDispatchMode):
    """Keeps the arguments of each of our operators' calls, by its name and the text among them."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        if operator.namespace == 'mmgvt':
            copies = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), arguments)
            variant = tuple(x for x in arguments if isinstance(x, str) or x is None)
            self.seen.setdefault(operator.name(), {}).setdefault(variant, (operator, copies))
        return operator(*arguments, **(named or {}))


@pytest.fixture(scope='module')
def calls():
    from mmgvt.ops import neighborhood_attention

    settings, images = dict(arch=dict(SMALL, depths=(1, 1, 1, 1)), groups=2, out_indices=0), torch.randn(1, 3, 12, 16)
    with Calls() as recorded:
        for backend, block in ('torch', 'nat'), ('cpu', 'nat'), ('triton', 'nat'), ('triton', 'caformer'):
            device, dtype = (KERNEL_DEVICE, torch.float16) if backend == 'triton' else ('cpu', torch.float32)
            network = small(backend=backend, block=block, **settings).to(device)
            q = torch.randn(1, 4, 3, 2, 8, device=device, dtype=dtype, requires_grad=True)
            neighborhood_attention(q, q, q, 3, backend=backend).sum().backward()
            with torch.autocast(device, torch.float16, enabled=backend == 'triton'):
                loss = network(images.to(device))[0].sum()
                with torch.no_grad():
                    network(images.to(device))
            loss.backward()
        strided_linear(torch.randn(5, 2, 4), torch.randn(6, 4), torch.randn(6), torch.float32)
        swin = dict(arch=dict(settings['arch'], stem='patch'), block='swin', out_indices=1)
        others = small(block='biformer', regions=2, **settings), small(**dict(settings, **swin))
        for network in others:
            network(images)[0].sum().backward()
            with torch.no_grad():
                network(images)
        pixels, weight = torch.randn(1, 12, 16, 3), torch.randn(4, 3, 3, 3)
        heads.winograd(pixels, heads.winograd_filters(weight), torch.randn(4), 4, True)
        convolved = heads.convolve_3x3(pixels, weight.requires_grad_(), torch.randn(4))
        heads.roi_align(convolved, torch.tensor([[0, 1, 2, 8.0, 9]]), 2, 3, 0).sum().backward()
    return recorded.seen


@pytest.mark.parametrize('name', REGISTERED)
def test_opcheck_on_the_arguments_that_real_models_pass(calls, name):
    for operator, arguments in calls[name].values():
        short = name.partition('::')[2]
        if short in DIFFERENTIABLE or (short in SAVING and arguments[-1] is not False):
            arguments = tree_map_only(torch.Tensor, torch.Tensor.requires_grad_, arguments)
        torch.library.opcheck(operator, arguments)


def test_an_inference_operator_refuses_to_lose_a_gradient():
    x, weight = torch.randn(1, 2, 2, 4), torch.ones(4, requires_grad=True)
    with pytest.raises(RuntimeError, match='has no derivative'):
        torch.ops.mmgvt.output_norm(x, weight, weight, 1e-5)


def test_the_argument_types_are_those_of_the_sources():
    c_types = {
        'const Tensor&': ctypes.POINTER(interface.CTensor),
        **{f'const {kind.__name__}&': ctypes.POINTER(struct) for kind, struct in interface.STRUCTS.items()},
        'const FeedForward&': ctypes.POINTER(interface.STRUCTS[interface.NormedFFN]),
        'Precision': ctypes.c_int64,
        'double': ctypes.c_double,
        'i64': ctypes.c_int64,
        'void*': ctypes.c_void_p,
        'GompParallel': ctypes.c_void_p,
    }
    exported = {
        name: [c_types[argument.strip().rpartition(' ')[0]] for argument in arguments.split(',') if argument]
        for name, arguments in re.findall(r'^EXPORT \w+ (\w+)\(([^)]*)\)', SOURCES, re.M)
    }
    assert exported == {**interface.KERNEL_ARGUMENTS, **interface.RUNTIME_ARGUMENTS}
    mirrored = dict(kRowAlignment=interface.ROW_ALIGNMENT, kStripTokens=interface.STRIP_TOKENS, kPanel=interface.PANEL)
    assert all(f'{name} = {value};' in SOURCES for name, value in mirrored.items())


def test_a_kernel_refuses_other_element_types_and_empty_tensors():
    x, out = torch.zeros(4, 1, 8), torch.empty(4, 1, 8)
    for q, error in (x.int(), TypeError), (x.double(), TypeError), (x[:0], ValueError):
        with pytest.raises(error, match='CPU kernel'):
            kernels.dense_attention(interface.Extent(1, 1, 4), maps=interface.Attended(q, x, x, out), heads=1, keys=4)


@pytest.mark.slow
@pytest.mark.parametrize('source', ['int interface_version() { return 1; }', 'int something_else;'])
def test_a_build_from_other_sources_is_not_used(tmp_path, monkeypatch, source):
    stale = tmp_path / 'libkernels_portable.so'
    compiler = ['c++', '-shared', '-fPIC', '-x', 'c++', '-', '-o', stale]
    subprocess.run(compiler, input=f'extern "C" {{ {source} }}', text=True, check=True)
    monkeypatch.setattr(library, 'usable_builds', lambda: [stale])
    with pytest.warns(UserWarning, match='another version of mmgvt: reinstall'):
        assert library._load()[0] is None
