"""Each block against a transcription of its formulas, or against timm."""

import re
from dataclasses import fields

import pytest
import reference
import torch
from helpers import BLOCKS, assert_close, shaken, taking, with_gradients

from mmgvt import blocks
from mmgvt.blocks import BlockSpec, Grouping
from mmgvt.fusion import run_blocks
from mmgvt.layers import set_backend

ALONE = dict(groups=1, global_groups=0, rescale=False, global_grid=None)


def build(name, options=None, backend='auto', **spec):
    kind = blocks.BLOCKS[name]
    grouping = Grouping(**{field.name: spec.pop(field.name) for field in fields(Grouping) if field.name in spec})
    block = shaken(kind(BlockSpec(**spec, grouping=grouping), kind.Options(**options or {})))
    set_backend(block, backend)
    return block


def compare(block, x, formula, owner=None):
    inputs = [x.requires_grad_(), *(owner or block).parameters()]
    assert_close(with_gradients(lambda: block(x), inputs), with_gradients(formula, inputs))


@pytest.mark.parametrize('backend', ['torch', 'cpu'])
@pytest.mark.parametrize(
    ('size', 'dilation', 'spec'),
    [
        ((17, 15), 1, {}),
        ((1, 2), 1, {}),
        ((9, 21), 2, dict(global_grid=None, global_groups=2)),
        ((8, 9), 3, dict(global_grid=5, layer_scale=0.5, ffn_output_act=True)),
        ((8, 9), 1, dict(global_groups=0, rescale=False)),
        ((8, 9), 1, dict(global_groups=4)),
    ],
)
def test_gvt_block_equals_the_papers_equations(backend, size, dilation, spec):
    block = build('nat', dict(dilations=([dilation], 1, 1, 1)), channels=64, heads=2, backend=backend, **spec)
    x = torch.randn(2, *size, 64)
    compare(block, x, lambda: reference.gvt_block(block, x, 7, dilation))
    fused = backend == 'cpu' and not spec.get('ffn_output_act')
    with taking('cpu fused blocks' if fused else 'modules'):
        compare(lambda x: run_blocks([block], x, backend), x, lambda: reference.gvt_block(block, x, 7, dilation), block)
    with torch.no_grad(), taking('cpu fused blocks' if fused else backend):
        assert_close(run_blocks([block], x, backend), reference.gvt_block(block, x, 7, dilation))


@pytest.mark.parametrize(('stage', 'size'), [(0, (10, 15)), (1, (11, 13)), (2, (15, 14)), (3, (5, 6))])
def test_biformer(stage, size):
    block, x = build('biformer', dict(regions=5), channels=32, heads=2, stage=stage, **ALONE), torch.randn(2, *size, 32)
    compare(block, x, lambda: reference.biformer_block(block, x, 5))


@pytest.mark.parametrize(('stage', 'size'), [(0, (27, 17)), (0, (3, 3)), (1, (16, 13)), (2, (5, 6))])
def test_stvit(stage, size):
    block = build('stvit', channels=32, heads=2, stage=stage, layer_scale=0.5, **ALONE).double()
    x = torch.randn(2, *size, 32).double()
    compare(block, x, lambda: reference.stvit_block(block, x, (8, 4, 1)[stage]))


@pytest.mark.parametrize('stage', range(4))
def test_caformer_equals_timms(stage):
    model = pytest.importorskip('timm').create_model('caformer_s18')
    original, width = shaken(model.stages[stage].blocks[0]), (64, 128, 320, 512)[stage]
    converted, state = build('caformer', channels=width, heads=1, stage=stage, **ALONE), {}
    names = dict(token_mixer='local_mixer', mlp='ffn', pwconv1='expand', act1='act', dwconv='conv', pwconv2='proj')
    for key, tensor in original.state_dict().items():
        key = re.sub(r'res_scale(\d).scale', r'shortcut_scale\1', '.'.join(names.get(p, p) for p in key.split('.')))
        if 'qkv' in key:
            state['local_mixer.q.weight'], state['local_mixer.kv.weight'] = tensor.tensor_split([len(tensor) // 3])
        else:
            state[key] = tensor.reshape(converted.state_dict()[key].shape)
    converted.load_state_dict(state)
    x = torch.randn(2, 9, 11, width)
    wanted = (
        original(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) if stage < 2 else original(x.flatten(1, 2)).view(x.shape)
    )
    assert_close(converted(x), wanted)


@pytest.mark.parametrize('stage', [0, 1, 3])
@pytest.mark.parametrize('name', BLOCKS)
def test_groups_equal_separate_layers(name, stage):
    """Three local groups and two global ones."""
    shared = dict(heads=2, stage=stage, index=1, rescale=False, global_grid=6)
    whole, x, parts = build(name, channels=80, groups=5, global_groups=2, **shared), torch.randn(2, 15, 18, 80), []
    for group in range(5):
        single, state = build(name, channels=16, groups=1, global_groups=int(group >= 3), **shared), {}
        for key in single.state_dict():
            index, count = {'local_mixer': (group, 3), 'global_mixer': (group - 3, 2)}.get(
                key.split('.')[0], (group, 5)
            )
            tensor = whole.state_dict()[key]
            axis = int(name == 'swin' and key.endswith('table'))
            state[key] = tensor.chunk(count, axis)[index] if tensor.dim() else tensor
        single.load_state_dict(state)
        parts.append(single(x.chunk(5, 3)[group]))
    assert_close(whole(x), torch.cat(parts, 3))


@pytest.mark.parametrize('half', ['group_attention', 'group_ffn'])
def test_table_7_switches_let_the_groups_meet(half):
    def leak(**spec):
        x = torch.randn(1, 5, 5, 32, requires_grad=True)
        block = build('nat', channels=32, heads=1, rescale=False, **spec)
        return torch.autograd.grad(block(x)[..., :8].square().sum(), x)[0][..., 8:].abs().max()

    assert leak() == 0
    assert leak(**{half: False}) > 1e-3


def test_the_gate_starts_open():
    gate, x = blocks.BLOCKS['nat'](BlockSpec(32, 1)).gate, torch.randn(2, 3, 3, 32)
    assert_close(gate(x), x * torch.tensor(4.0).sigmoid())


def test_drop_path_drops_whole_samples_and_keeps_the_mean():
    block, x = build('nat', channels=32, heads=1, rescale=False, drop_path=0.25), torch.randn(1, 2, 2, 32)
    with torch.no_grad():
        block.ffn.fc2.weight.zero_(), block.ffn.fc2.bias.zero_()
        branch, outputs = block.eval()(x) - x, block.train()(x.expand(2000, -1, -1, -1)) - x
    dropped = outputs.flatten(1).abs().amax(1) == 0
    assert 0.2 < dropped.float().mean() < 0.3
    assert_close(outputs[~dropped], (branch / 0.75).expand_as(outputs[~dropped]))
