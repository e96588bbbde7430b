"""One suite for all five base blocks. Its toolbox half is in test_training.py, its export half in test_export.py."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import BLOCKS, ROOT, SMALL, assert_close, counting_kernels, small, taking, with_gradients

from mmgvt import GVT, blocks
from mmgvt.fusion import banded_ffn
from mmgvt.ops.cpu import library

each_block = pytest.mark.parametrize('block', BLOCKS)


@each_block
@pytest.mark.parametrize('size', [(32, 32), (33, 47), (64, 1333), (97, 35)])
def test_odd_and_tiny_inputs(block, size):
    network = small(block=block)
    for training in False, True:
        maps = network.train(training)(torch.randn(1, 3, *size))
        assert isinstance(maps, tuple)
        for stage, features in enumerate(maps):
            assert features.shape == (1, network.out_channels[stage], *(-(-side // (4 << stage)) for side in size))
            assert features.is_contiguous() and features.isfinite().all()


@each_block
@pytest.mark.parametrize('settings', [{}, dict(out_indices=(1, 2)), dict(group_attention=False, group_ffn=False)])
def test_every_parameter_gets_a_gradient(block, settings):
    network = small(block=block, **settings).train()
    sum((x * torch.randn_like(x)).sum() for x in network(torch.randn(2, 3, 64, 64))).backward()
    assert [name for name, p in network.named_parameters() if p.grad is None or not p.grad.any()] == []


@each_block
def test_bfloat16_autocast(block):
    network, images = small(block=block, backend='torch'), torch.randn(2, 3, 56, 56)
    with torch.autocast('cpu', torch.bfloat16):
        maps = network(images)
    for found, wanted in zip(maps, network(images)):
        assert 0 < (found - wanted).norm() / wanted.norm() < 0.15  # routing may choose other regions
    sum(x.float().square().mean() for x in maps).backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@each_block
@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16])
def test_half_precision_survives_large_values(block, dtype):
    network = small(block=block, backend='torch').train()
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            parameter *= (
                200 if block == 'caformer' and 'ffn.fc1' in name else 10 if re.search('\\.(qkv|q|kv)\\.', name) else 1
            )
            parameter *= 0.01 if block == 'caformer' and 'ffn.fc2' in name else 1
    images = 100 * torch.randn(2, 3, 48, 48)
    with torch.autocast('cpu', dtype):
        loss = sum(x.float().square().mean() for x in network(images))
    (loss / 64).backward()  # as a GradScaler would: the true gradient of StarReLU's next layer can pass float16's range
    assert loss.isfinite() and all(parameter.grad.isfinite().all() for parameter in network.parameters())
    with torch.no_grad():
        maps = small(block=block).to(dtype)(images.to(dtype))
    assert all(x.dtype == dtype and x.isfinite().all() for x in maps)


@each_block
def test_with_cp_changes_nothing_but_memory(block):
    results, states, stored = [], [], []
    for with_cp in False, True:
        torch.manual_seed(0)
        network = small(block=block, with_cp=with_cp, drop_path_rate=0.3, frozen_stages=0).train()
        images, sizes = torch.randn(2, 3, 48, 48), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.numel()) or x, lambda x: x):
            maps = network(images)
        results.append(with_gradients(lambda maps=maps: maps, [p for p in network.parameters() if p.requires_grad]))
        states.append([tensor.float() for tensor in network.state_dict().values()])
        stored.append(sum(sizes))
    assert_close(*results, 1e-6)
    assert_close(*states, 1e-6)
    assert stored[1] < stored[0]


@each_block
@pytest.mark.parametrize('frozen', [0, 2])
def test_freezing(block, frozen):
    network = GVT(SMALL, block, frozen_stages=frozen)
    prefixes = ('stem.', *(f'stages.{i}.' for i in range(frozen)), *(f'norm{i}.' for i in range(frozen)))
    assert all(p.requires_grad != name.startswith(prefixes) for name, p in network.named_parameters())
    before = copy.deepcopy(network.state_dict())
    assert network.eval().train() is network
    sum(x.sin().sum() for x in network(torch.randn(2, 3, 64, 64))).backward()
    torch.optim.SGD(network.parameters(), 0.1).step()
    changed = {key for key, tensor in network.state_dict().items() if not torch.equal(tensor, before[key])}
    assert 'norm3.weight' in changed and not any(key.startswith(prefixes) for key in changed)


@each_block
def test_fits_a_few_images(block):
    network, head = GVT(SMALL, block, out_indices=(3,), drop_path_rate=0), torch.nn.Linear(256, 8)
    images, optimiser = torch.randn(8, 3, 32, 32), torch.optim.AdamW([*network.parameters(), *head.parameters()], 1e-3)
    for _ in range(15):
        loss = F.cross_entropy(head(network(images)[0].mean((2, 3))), torch.arange(8))
        optimiser.zero_grad(), loss.backward(), optimiser.step()
    assert loss < 0.1


@each_block
@torch.no_grad()
def test_an_image_gives_the_same_beside_another(block):
    network, images = small(block=block), torch.randn(3, 3, 60, 44)
    assert_close([x[1:2] for x in network(images)], network(images[1:2]))


@pytest.mark.slow
@each_block
def test_torch_compile_takes_the_whole_graph_and_new_sizes(block):
    graphs = []
    torch.compiler.reset()
    network = small(block=block, arch=dict(SMALL, depths=(1 + (block == 'swin'), 1, 1, 1)), out_indices=0)
    compiled = torch.compile(network, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for size in (67, 75), (83, 99), (131, 69), (77, 123), (101, 93), (49, 45), (50, 140), (96, 64):
        images = torch.randn(2, 3, *size)
        assert_close(compiled(images), network(images))
    assert len(graphs) <= 3


@pytest.mark.slow
def test_inductor_compiles_all_four_stages_around_our_kernels(monkeypatch):
    monkeypatch.setattr('torch._inductor.config.cpp.vec_isa_ok', False)  # its scalar loops compile far sooner
    torch.compiler.reset()
    network, images = small(arch=dict(SMALL, depths=(1, 1, 1, 1))), torch.randn(2, 3, 67, 75)
    compiled, plain = torch.compile(network, fullgraph=True), copy.deepcopy(network).set_backend('torch')
    wanted = with_gradients(lambda: plain(images), plain.parameters())
    with counting_kernels() as calls:
        assert_close(with_gradients(lambda: compiled(images), network.parameters()), wanted, 3e-4)
    assert calls['ffn_backward'] == calls['neighborhood_attention_backward'] == 4
    with torch.no_grad(), counting_kernels() as calls:
        assert_close(compiled(images), wanted[:4])
    assert calls['projection_ffn'] == 2 * 4  # the local and the global groups of each stage


@each_block
@pytest.mark.parametrize('backend', ['torch', 'auto'])
def test_an_empty_batch_gives_empty_maps_and_zero_gradients(block, backend):
    network, images = small(block=block, backend=backend, drop_path_rate=0.2), torch.zeros(0, 3, 64, 72)
    wanted = [(0, *x.shape[1:]) for x in network(torch.zeros(1, 3, 64, 72))]
    with torch.no_grad():
        assert [x.shape for x in network(images)] == wanted
    maps = network.train()(images)
    assert [x.shape for x in maps] == wanted
    sum(x.sum() for x in maps).backward()
    assert not any(parameter.grad.any() for parameter in network.parameters())
    assert all(buffer.isfinite().all() for buffer in network.buffers())


def test_the_documented_sixth_block(monkeypatch):
    example = re.search(r'```python\n(# pool_block.py.*?)```', (ROOT / 'docs/architecture.md').read_text(), re.S)[1]
    exec(example, {})
    try:
        assert small(block='pool')(torch.randn(1, 3, 32, 32))[3].shape == (1, 256, 1, 1)
    finally:
        del blocks.BLOCKS['pool']


@each_block
@pytest.mark.parametrize('kernels', [False, True])
def test_inference_shortcuts_change_nothing(block, kernels, monkeypatch):
    monkeypatch.setattr(banded_ffn, 'HIDDEN_VALUES', 1)  # many bands
    monkeypatch.setattr(library, 'MISSING', None if kernels else 'no compiler')
    network, images = small(block=block), torch.randn(2, 3, 331, 300 if block == 'biformer' else 45)
    with torch.no_grad(), taking('merged convolutions', 'cpu' if kernels else 'FFN in bands'):
        maps = network(images)
    assert_close(maps, network.set_backend('torch')(images))
