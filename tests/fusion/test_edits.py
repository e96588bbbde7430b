"""Whatever a user does to a model, `auto` computes what its modules say."""

import copy
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import pytest
import torch
from helpers import BLOCKS, SMALL, assert_close, shaken, small, with_gradients
from hypothesis import event, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize, prune

import mmgvt
from mmgvt.blocks import GroupedBlock
from mmgvt.fusion import banded_ffn
from mmgvt.layers import GroupedLinear
from mmgvt.ops import choices

ARCH = dict(SMALL, embed_dims=16, depths=(3, 1, 1, 1), num_heads=(1, 2, 2, 2), layer_scale=0.8)


def disturb(x):
    """Neither linear nor local, so that no norm undoes it and no band of rows can compute it."""
    return x * 0.7 + 0.5 * x.roll(1, 1).sin() if x.dim() > 1 else x * 0.7


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return nn.functional.dropout(disturb(self.inner(x)), 0.1, self.training)


class Tripled(nn.Module):
    def forward(self, weight):
        return 3 * weight


def put(network, name, module):
    parent, _, slot = name.rpartition('.')
    setattr(network.get_submodule(parent), slot, module)


# Each edit takes the network, a module's name, that module, a number to choose by, and a stack that undoes globals.


def wrap(network, name, module, pick, undo):
    put(network, name, Wrapper(module).train(module.training))


def replace_module(network, name, module, pick, undo):
    if isinstance(module, (nn.GELU, nn.Identity)):
        new = [nn.ReLU(), nn.GELU('tanh'), nn.GELU(), nn.Softmax(1)][pick % 4]
    elif isinstance(module, GroupedLinear):
        sizes = module.in_features, module.out_features
        new = [nn.Linear(*sizes), shaken(GroupedLinear(module.groups, *sizes, bias=False))][pick % 2]
    elif type(module) is nn.Conv2d:
        changes = [dict(stride=1), dict(padding_mode='reflect'), dict(bias=False), dict(dilation=2, padding=2)][
            pick % 4
        ]
        new = nn.Conv2d(module.in_channels, module.out_channels, 3, **{'stride': 2, 'padding': 1, **changes})
    elif name.endswith(('gate', 'position_conv')):
        new = [None, nn.Identity()][pick % 2]
    elif name.endswith(('_mixer', 'ffn', 'norm1', 'norm2')) or isinstance(module, GroupedBlock):
        new = nn.Identity()
    else:
        new = shaken(copy.deepcopy(module))
    put(network, name, new)


def subclass(network, name, module, pick, undo):
    kind = type(module)
    module.__class__ = type('Sub', (kind,), dict(forward=lambda self, x: disturb(kind.forward(self, x))))


def hook(network, name, module, pick, undo):
    if pick % 3 == 0:
        module.register_forward_hook(lambda _, x, out: disturb(out))
    elif pick % 3 == 1:
        module.register_forward_pre_hook(lambda _, x: disturb(x[0]))
    else:
        module.register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],))


def hook_every_module(network, name, module, pick, undo):
    handle = torch_module.register_module_forward_hook(lambda each, x, out: disturb(out) if each is module else None)
    undo.callback(handle.remove)


def _method(module, pick):
    helpers = ('attend', 'scale', '_conv_forward', '_bias', 'mixer_half', 'ffn_half', 'mixer_branch', 'ffn_branch')
    names = ['forward', *(name for name in helpers if callable(getattr(type(module), name, None)))]
    return names[pick % len(names)]


def patch(network, name, module, pick, undo):
    method = getattr(module, _method(module, pick))
    setattr(module, _method(module, pick), lambda *arguments: disturb(method(*arguments)))


def patch_the_class(network, name, module, pick, undo):
    method = getattr(type(module), _method(module, pick))
    undo.enter_context(mock.patch.object(type(module), _method(module, pick), lambda *a: disturb(method(*a))))


def reparametrise(network, name, module, pick, undo):
    keys = [key for key, _ in module.named_parameters(recurse=False) if not key.endswith('_orig')]
    if keys and pick % 2:
        parametrize.register_parametrization(module, keys[pick // 2 % len(keys)], Tripled())
    elif keys:
        prune.l1_unstructured(module, keys[pick // 2 % len(keys)], 0.5)


def change_a_weight(network, name, module, pick, undo):
    for key, weight in list(module.named_parameters(recurse=False)):
        if key in ('gamma1', 'gamma2'):
            setattr(module, key, [None, nn.Parameter(torch.tensor([0.3]))][pick % 2])
        elif key == 'bias' and pick % 2 and not name.endswith(('gate', 'act', 'bn')):
            module.bias = None
        elif weight.dim() == 2:  # the same shape, with other values and strides
            setattr(module, key, nn.Parameter((1.5 * weight.detach()).t().contiguous().t()))


def change_a_setting(network, name, module, pick, undo):
    changes = dict(eps=0.3, grid=2, approximate='tanh', padding_mode='circular', shift=1, cell=2, routes=2)
    changes.update(dilation=2 if isinstance(getattr(module, 'dilation', None), int) else (1, 1))
    for key in changes.keys() & vars(module).keys():
        setattr(module, key, changes[key])
    if isinstance(module, GroupedBlock):
        module.spec = replace(module.spec, drop_path=0.5)
        module.shortcut_scale2 = nn.Parameter(torch.full((module.spec.channels,), 0.5)) if pick % 2 else None


def switch_mode(network, name, module, pick, undo):
    module.train(not module.training)


EDITS = (wrap, replace_module, subclass, hook, hook_every_module, patch, patch_the_class)
EDITS += (reparametrise, change_a_weight, change_a_setting, switch_mode)


def editable(network):
    return [
        (name, module)
        for name, module in network.named_modules()
        if name and not isinstance(module, nn.ModuleList) and 'parametrizations' not in name
    ]


def results(network, images, gradients):
    torch.manual_seed(0)
    with torch.set_grad_enabled(gradients), choices.recording() as made:
        maps = network(images)
    paths = {choice.path for choice in made}
    if not gradients:
        return list(maps), paths
    weights = [torch.randn(x.shape, generator=torch.Generator().manual_seed(1)) for x in maps]
    grads = torch.autograd.grad(maps, list(network.parameters()), weights, allow_unused=True)
    return [*maps, *(grad for grad in grads if grad is not None)], paths


def compare_with_eager(network, images):
    """Returns the paths that `auto` took."""
    paths, buffers = set(), [(buffer, buffer.clone()) for buffer in network.buffers()]
    for gradients in False, True:
        found = {}
        for backend in 'torch', 'auto':
            for buffer, before in buffers:
                buffer.data.copy_(before)
            found[backend], taken = results(network.set_backend(backend), images, gradients)
        assert_close(found['auto'], found['torch'], 2e-3 if gradients else 2e-4)
        paths |= taken
    return paths


@pytest.fixture(autouse=True)
def many_bands(monkeypatch):
    monkeypatch.setattr(banded_ffn, 'HIDDEN_VALUES', 1)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    block=st.sampled_from(['nat', 'nat', *BLOCKS]),
    training=st.sampled_from([False, False, True]),
    edits=st.lists(st.tuples(st.sampled_from(EDITS), st.integers(0, 999), st.integers(0, 23)), min_size=1, max_size=3),
)
def test_random_edits(block, training, edits):
    torch.manual_seed(0)
    network = small(arch=ARCH, block=block, groups=2, out_indices=(0, 1), drop_path_rate=0.2).train(training)
    with ExitStack() as undo:
        for edit, index, pick in edits:
            modules = editable(network)
            edit(network, *modules[index * 7919 % len(modules)], pick, undo)
        event(f'paths: {sorted(compare_with_eager(network, torch.randn(2, 3, 44, 21)))}')


@pytest.mark.parametrize('edit', EDITS, ids=lambda edit: edit.__name__)
def test_each_edit_of_each_module_of_a_block_and_the_stem(edit):
    """The first block is left alone, and must stay fused unless the edit reaches every module."""
    torch.manual_seed(0)
    original, images = small(arch=dict(ARCH, depths=(2, 1, 1, 1)), groups=2, out_indices=0), torch.randn(2, 3, 20, 17)
    names = [name for name, _ in editable(original) if name.startswith(('stem', 'stages.0.blocks.1', 'norm0'))]
    assert len(names) > 20
    for pick, name in enumerate(names):
        network = copy.deepcopy(original)
        with ExitStack() as undo:
            edit(network, name, network.get_submodule(name), pick, undo)
            paths = compare_with_eager(network, images)
        assert 'cpu fused blocks' in paths or edit in (hook_every_module, patch_the_class), name


@torch.no_grad()
def test_settings_that_differ_between_blocks_are_fused_and_obeyed():
    network, images = small(arch=ARCH, out_indices=0), torch.randn(2, 3, 72, 64)
    first, second, third = network.stages[0].blocks
    first.norm2.eps, first.gate, second.global_mixer.grid, third.local_mixer.dilation = 0.5, None, 3, 2
    assert mmgvt.explain(network, images).block_paths() == [['cpu fused blocks'] * 3]
    assert_close(network(images), network.set_backend('torch')(images))


@pytest.mark.parametrize('backend', ['torch', 'auto'])
@pytest.mark.parametrize(
    ('name', 'key', 'value'),
    [
        ('local_mixer', 'kernel_size', 9),
        ('local_mixer', 'heads', 2),
        ('local_mixer.qkv', 'bias', nn.Parameter(torch.zeros(3))),
        ('ffn.fc2', 'weight', nn.Parameter(torch.zeros(16, 3))),
        ('norm2', 'weight', nn.Parameter(torch.zeros(12))),
        ('gate', 'weight', nn.Parameter(torch.zeros(4, 4))),
        ('', 'global_mixer', None),
    ],
)
@torch.no_grad()
def test_an_edit_that_breaks_the_model_is_an_error_and_no_wild_read(backend, name, key, value):
    network = small(arch=ARCH, backend=backend)
    setattr(network.stages[0].blocks[1].get_submodule(name), key, value)
    with pytest.raises((ValueError, RuntimeError)):
        network(torch.randn(1, 3, 32, 32))


def test_weights_given_by_functional_call_are_used():
    network, images = small(), torch.randn(1, 3, 32, 32)
    other = small(backend='torch')
    given = {key: value.detach().requires_grad_() for key, value in other.named_parameters()}
    found = with_gradients(lambda: torch.func.functional_call(network, given, images), given.values())
    assert_close(found, with_gradients(lambda: other(images), other.parameters()), 3e-4)
