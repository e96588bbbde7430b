"""`mmgvt.accelerate` on a bare network, whose kernels' calls are recorded and replayed."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from helpers import SMALL, assert_close, shaken, taking
from hypothesis import given, settings
from hypothesis import strategies as st

from mmgvt import GVT, accelerate
from mmgvt.blocks import BLOCKS
from mmgvt.errors import InputError
from mmgvt.fusion.resamplers import MERGING
from mmgvt.layers import set_backend
from mmgvt.ops.cpu import kernels

ARCH = dict(SMALL, depths=(2, 1, 2, 1), layer_scale=0.5)
shapes = st.tuples(st.integers(1, 2), st.just(3), st.integers(8, 70), st.integers(8, 70))


@pytest.mark.parametrize('block', BLOCKS)
@settings(max_examples=3)
@given(shapes=st.lists(shapes, min_size=1, max_size=2), groups=st.sampled_from([1, 2]))
@torch.no_grad()
def test_each_call_gives_what_the_modules_give(block, shapes, groups):
    network = shaken(GVT(ARCH, block, groups=groups)).eval()
    fast, batches = accelerate(network), [torch.randn(shape) for shape in shapes * 2]
    found = list(map(fast, batches))  # so a later call must not overwrite an earlier result
    network.set_backend('torch')
    for maps, images in zip(found, batches):
        assert_close(maps, network(images))


EDITS = {
    'output norm': lambda net: setattr(net, 'norm1', torch.nn.Softsign()),
    'stem norm': lambda net: setattr(net.stem, 'norm', torch.nn.Softsign()),
    'downsampler norm': lambda net: setattr(net.stages[1].downsample, 'norm', torch.nn.Softsign()),
    'stage': lambda net: net.stages.__setitem__(0, torch.nn.Softsign()),
    'hook on a stage': lambda net: net.stages[1].register_forward_hook(lambda _, x, out: -out),
    'hook on a norm': lambda net: net.norm2.register_forward_hook(lambda _, x, out: -out),
    'eager stage': lambda net: set_backend(net.stages[2], 'torch'),
    'fewer outputs': lambda net: setattr(net, 'out_indices', (1,)),
    'dilation': lambda net: setattr(net, 'output_stride', 16),
}


@pytest.mark.parametrize('stem', ['conv', 'patch'])
@pytest.mark.parametrize('is_late', [False, True])
@pytest.mark.parametrize('edit', EDITS.values(), ids=EDITS)
@torch.no_grad()
def test_an_edited_network_is_never_replayed_wrongly(edit, is_late, stem):
    network, batches = shaken(GVT(dict(ARCH, stem=stem))).eval(), torch.randn(3, 1, 3, 32, 36)
    fast = accelerate(network)
    fast(batches[0])
    edit(network)
    if is_late:
        edit(fast)
        fast.eval()
    else:
        fast = accelerate(network)
    for images in batches:
        assert_close(fast(images), network(images))


@pytest.mark.parametrize('shape', [(3, 41, 56), (3, 42, 56), (8, 40, 56)])  # the tokenizer merges only for the first
@pytest.mark.parametrize(('block', 'stem'), [('nat', 'conv'), ('swin', 'patch')])
@torch.no_grad()
def test_a_second_image_of_a_size_is_replayed(block, stem, shape, monkeypatch):
    network, images = shaken(GVT(dict(ARCH, stem=stem), block, in_channels=shape[0])).eval(), torch.randn(2, 1, *shape)
    fast, wanted = accelerate(network), network(images[1])
    fast(images[0])
    monkeypatch.delattr(kernels, 'projection_ffn')
    with taking('cpu fused blocks'):
        assert all(map(torch.equal, fast(images[1]), wanted))
    with pytest.raises(AttributeError):
        network(images[1])


@torch.no_grad()
def test_only_the_last_four_sizes_keep_their_buffers(monkeypatch):
    fast, batches = accelerate(GVT(ARCH)), [torch.randn(1, 3, 16, 16 + 4 * index) for index in range(5)]
    wanted = list(map(fast, batches))
    monkeypatch.delattr(kernels, 'projection_ffn')
    assert_close(fast(batches[1]), wanted[1])
    with pytest.raises(AttributeError):
        fast(batches[0])


@pytest.mark.parametrize('dtype', [torch.bfloat16, torch.float16])
@pytest.mark.parametrize('norm', [None, torch.nn.PReLU()])
@torch.no_grad()
def test_a_replay_keeps_the_precision_of_its_call(dtype, norm):
    network, images = shaken(GVT(ARCH)).eval(), torch.randn(1, 3, 32, 32)
    network.stem.norm = norm or network.stem.norm
    fast = accelerate(network)
    for is_mixed in True, True, False, False:
        with torch.autocast('cpu', dtype, enabled=is_mixed):
            assert all(map(torch.equal, fast(images), network(images)))


@pytest.mark.parametrize('mode', [torch.no_grad, torch.inference_mode])
@torch.no_grad()
def test_the_copy_ignores_the_original_and_follows_its_own_loading(mode):
    network, images = shaken(GVT(ARCH)).train(), torch.randn(1, 3, 32, 32)
    fast = mode()(accelerate)(network)
    before = fast(images)
    assert network.training and all(weight.requires_grad for weight in network.parameters())
    shaken(network)
    assert all(map(torch.equal, fast(images), before))
    fast.load_state_dict(network.state_dict())
    assert_close(fast(images), network.eval()(images))
    assert_close(copy.deepcopy(fast)(images), network(images))
    assert_close(fast.double()(images.double()), network(images))


def test_threads_and_gradient_modes_may_share_a_frozen_network():
    network, batches = shaken(GVT(ARCH)).eval(), torch.randn(12, 1, 3, 32, 32)
    fast, modes = accelerate(network), [torch.inference_mode, torch.no_grad, torch.enable_grad] * 4
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda mode, images: mode()(fast)(images), modes, batches))
    for maps, images in zip(found, batches):
        assert_close(maps, network(images))


@pytest.mark.parametrize('threads', [1, 3])
def test_a_wide_layer_on_few_tokens_is_shared_among_threads(each_build, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    arch = dict(embed_dims=70, depths=(2, 1, 1, 1), num_heads=(1,) * 4, mlp_ratio=35)
    network, images = shaken(GVT(arch, groups=1, out_indices=0, drop_path_rate=0.0), 0.02), torch.randn(2, 3, 24, 28)
    results = []
    for backend in 'cpu', 'torch':
        (out,) = network.set_backend(backend)(images)
        with torch.no_grad():
            (inferred,) = network(images)
        results.append([out, inferred, *torch.autograd.grad(out.sin().sum(), list(network.stages[0].parameters()))])
    assert_close(*results, 1e-3)
    assert kernels._ffn_shares(kernels.Extent(2, 6, 7), 1, ffn_of_first_block(network)).shape[0] == 4


def ffn_of_first_block(network):
    ffn = network.stages[0].blocks[0].ffn
    return kernels.FeedForward(kernels.Linear(ffn.fc1.weight), None, kernels.Linear(ffn.fc2.weight))


@pytest.mark.parametrize('model', [torch.nn.Linear(2, 2), 'work_dirs/run'])
def test_a_model_without_a_gvt_is_refused(model):
    with pytest.raises(InputError, match='takes a GVT'):
        accelerate(model)


@pytest.mark.parametrize('hooked', [None, '', 'norm', 'reduction'])
@torch.no_grad()
def test_swins_downsampler_is_fused_unless_it_has_a_hook(hooked):
    network, images = shaken(GVT(dict(ARCH, stem='patch'), out_indices=1)).eval(), torch.randn(2, 3, 36, 44)
    if hooked is not None:
        network.stages[1].downsample.get_submodule(hooked).register_forward_hook(lambda _, x, out: -out)
    with taking(MERGING) if hooked is None else taking(never=[MERGING]):
        found = network(images)
    assert_close(found, network.set_backend('torch')(images))
