"""A stage keeps its plan from call to call, and never after an edit."""

import copy
import gc
import pickle
import weakref
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from helpers import BLOCKS, assert_close, small, taking
from hypothesis import given, settings
from hypothesis import strategies as st
from test_edits import ARCH, EDITS, editable, results
from torch import nn

from mmgvt.blocks.nat import NeighborhoodMixer
from mmgvt.fusion import plan

FUSED = 'cpu fused blocks'


def one_stage(**more):
    return small(**{'arch': ARCH, 'groups': 2, 'out_indices': 0, **more})


def assert_as_the_modules_say(network, images, gradients=True):
    """`auto` goes first, since a change of backend is itself an edit."""
    buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
    found, _ = results(network, images, gradients)
    for buffer, before in buffers:
        buffer.data.copy_(before)
    assert_close(found, results(network.set_backend('torch'), images, gradients)[0], 2e-3)
    network.set_backend('auto')


@pytest.mark.parametrize('with_cp', [False, True])
def test_training_describes_each_block_once_whatever_the_size(with_cp):
    network = one_stage(drop_path_rate=0.2, with_cp=with_cp).train()
    optimiser = torch.optim.SGD(network.parameters(), 0.1)
    with mock.patch.object(plan, 'describe_block', wraps=plan.describe_block) as described:
        for size in (2, 3, 20, 17), (1, 3, 40, 8), (2, 3, 20, 17):
            with taking(FUSED):
                network(torch.randn(size))[0].sin().mean().backward()
            optimiser.step()
    assert described.call_count == 3
    assert_as_the_modules_say(network, torch.randn(2, 3, 20, 17))


@pytest.mark.slow
@settings(max_examples=100)
@given(
    block=st.sampled_from(['nat', 'nat', *BLOCKS]),
    training=st.booleans(),
    gradients=st.booleans(),
    edits=st.lists(st.tuples(st.sampled_from(EDITS), st.integers(0, 999), st.integers(0, 23)), min_size=1, max_size=2),
)
def test_random_edits_between_two_calls(block, training, gradients, edits):
    torch.manual_seed(0)
    network, images = one_stage(block=block, drop_path_rate=0.2).train(training), torch.randn(2, 3, 24, 21)
    with ExitStack() as undo:
        for edit, index, pick in edits:
            results(network, images, gradients)
            modules = [(name, module) for name, module in editable(network) if '.blocks.' in name]
            edit(network, *modules[index * 7919 % len(modules)], pick, undo)
            assert_as_the_modules_say(network, images, gradients)


def narrow_the_ffn_through_data(blocks, undo):
    ffn = blocks[1].ffn
    ffn.fc1.weight.data, ffn.fc1.bias.data = ffn.fc1.weight.data[:16], ffn.fc1.bias.data[:16]
    ffn.fc2.weight.data = ffn.fc2.weight.data[:, :8]


def swap_two_blocks(blocks, undo):
    blocks[0], blocks[2] = blocks[2], blocks[0]


def assign_new_weights(blocks, undo):
    blocks.load_state_dict({key: 2 * value for key, value in blocks.state_dict().items()}, assign=True)


def change_a_default_of_the_class(blocks, undo):
    undo.enter_context(mock.patch.object(NeighborhoodMixer, 'pads_small_maps', True))


@pytest.mark.parametrize(
    'edit',
    [
        narrow_the_ffn_through_data,
        swap_two_blocks,
        assign_new_weights,
        change_a_default_of_the_class,
        lambda blocks, undo: blocks.append(copy.deepcopy(blocks[0])),
        lambda blocks, undo: blocks.__delitem__(2),
        lambda blocks, undo: blocks[0].ffn.fc1.weight.data.mul_(3),
        lambda blocks, undo: object.__setattr__(blocks[1].spec, 'drop_path', 0.9),
    ],
)
@pytest.mark.parametrize('gradients', [False, True])
def test_edits_that_leave_the_modules_in_place(edit, gradients):
    network, images = one_stage().train(), torch.randn(4, 3, 20, 17)
    for block in network.stages[0].blocks:
        del block.local_mixer.pads_small_maps
    results(network, images, gradients)
    with ExitStack() as undo:
        edit(network.stages[0].blocks, undo)
        assert_as_the_modules_say(network, images, gradients)


@pytest.mark.parametrize('computed_by', ['gamma2', '__getattr__'])
def test_a_weight_that_a_subclass_computes_is_computed_in_each_call(computed_by):
    def attribute(self, name):
        return self.log_gamma.exp() if name == 'gamma2' else nn.Module.__getattr__(self, name)

    network, images = one_stage(), torch.randn(1, 3, 20, 17)
    block = network.stages[0].blocks[1]
    del block.gamma2
    block.log_gamma = nn.Parameter(torch.zeros(16))
    member = property(lambda self: self.log_gamma.exp()) if computed_by == 'gamma2' else attribute
    block.__class__ = type('Computed', (type(block),), {computed_by: member})
    results(network, images, gradients=False)
    block.log_gamma.data += 1
    assert_as_the_modules_say(network, images, gradients=False)


@pytest.mark.parametrize('block', ['nat', 'swin'])
@torch.no_grad()
def test_a_map_that_must_be_padded_does_not_take_the_plan_of_a_large_one(block):
    network = one_stage(block=block, small_maps='pad')
    plain, large, tiny = (
        copy.deepcopy(network).set_backend('torch'),
        torch.randn(1, 3, 40, 44),
        torch.randn(1, 3, 20, 44),
    )
    for images in large, tiny, large:
        assert_close(network(images), plain(images))
    with taking(FUSED, never=['cpu fused halves']):
        network(large)


@torch.no_grad()
def test_a_block_joins_the_fused_ones_once_its_hook_is_gone():
    network, images = one_stage(), torch.randn(1, 3, 20, 17)
    handle = network.stages[0].blocks[1].register_forward_hook(lambda *_: None)
    with taking('modules'):
        network(images)
    handle.remove()
    with taking(FUSED, never=['modules']):
        network(images)


@pytest.mark.parametrize('duplicate', [copy.deepcopy, lambda network: pickle.loads(pickle.dumps(network))])
def test_a_copy_uses_its_own_weights(duplicate):
    network, images = one_stage(), torch.randn(1, 3, 20, 17)
    network(images)
    other = duplicate(network)
    nn.init.zeros_(network.stages[0].blocks[0].ffn.fc2.weight)
    assert not other.stages[0].plans
    assert_as_the_modules_say(other, images)


def test_it_keeps_alive_neither_the_model_nor_a_graph():
    network, images = one_stage(), torch.randn(1, 3, 20, 17)
    derived = {key: 2 * value for key, value in network.named_parameters()}
    with taking(FUSED):
        torch.func.functional_call(network, derived, images)
    in_a_graph = weakref.ref(derived['stages.0.blocks.0.ffn.fc1.weight'])
    del derived
    gc.collect()
    assert in_a_graph() is None
    network(images)
    weight = weakref.ref(network.stages[0].blocks[0].ffn.fc1.weight)
    del network
    gc.collect()
    assert weight() is None
