"""The ungrouped Swin and NAT, and their published key layouts."""

import re

import pytest
import torch
from helpers import assert_close, shaken, small

from mmgvt import GVT, load_weights

SWIN = dict(embed_dims=16, depths=(2, 2, 2, 2), num_heads=(1, 2, 4, 8), stem='patch')
UNGROUPED = dict(groups=1, rescale=False)


def loaded(tmp_path, checkpoint, **settings):
    torch.save(checkpoint, tmp_path / 'published.pth')
    network = GVT(**settings).eval()
    load_weights(network, tmp_path / 'published.pth')
    return network


@pytest.mark.parametrize('layout', ['timm', 'microsoft'])
@torch.no_grad()
def test_swin_tiny_equals_timms(tmp_path, layout):
    timm = pytest.importorskip('timm')
    original, images = (
        shaken(timm.create_model('swin_tiny_patch4_window7_224'), 0.05).eval(),
        torch.randn(1, 3, 224, 224),
    )
    state = original.state_dict()
    if layout == 'microsoft':
        earlier = lambda match: f'layers.{int(match[1]) - 1}.downsample'  # noqa: E731
        state = {
            re.sub(r'layers\.(\d)\.downsample', earlier, k).replace('head.fc', 'head'): v for k, v in state.items()
        }
        caches = ('layers.0.blocks.1.attn_mask', 'layers.0.blocks.0.attn.relative_position_index')
        state = {'model': {**state, **dict.fromkeys(caches, torch.zeros(49, 49))}}
    converted = loaded(tmp_path, state, arch='swin-tiny')
    assert_close(converted(images)[3], original.forward_features(images).permute(0, 3, 1, 2))


@pytest.mark.integration
@torch.no_grad()
def test_swin_equals_mmdets_at_any_size(tmp_path):
    from mmdet.models.backbones import SwinTransformer

    original = shaken(SwinTransformer(embed_dims=16, depths=SWIN['depths'], num_heads=SWIN['num_heads']))
    original.eval()
    converted = loaded(tmp_path, original.state_dict(), arch=SWIN, block='swin', **UNGROUPED)
    for size in (263, 301), (224, 224), (40, 224):
        images = torch.randn(2, 3, *size)
        assert_close(converted(images), original(images))


def test_nats_published_names(tmp_path):
    arch = dict(embed_dims=16, depths=(1, 1, 1, 1), num_heads=(1, 2, 4, 8), layer_scale=1e-5)
    source = small(arch=arch, out_indices=(3,), **UNGROUPED)
    modules = {'patch_embed.proj.0': source.stem.conv1, 'patch_embed.proj.1': source.stem.conv2, 'norm': source.norm3}
    modules.update({'patch_embed.norm': source.stem.norm, 'head': torch.nn.Linear(128, 1000)})
    state = {}
    for level, stage in enumerate(source.stages):
        block, name = stage.blocks[0], f'levels.{level}.blocks.0'
        modules.update({f'{name}.norm1': block.norm1, f'{name}.norm2': block.norm2, f'{name}.mlp': block.ffn})
        modules.update({f'{name}.attn.qkv': block.local_mixer.qkv, f'{name}.attn.proj': block.local_mixer.proj})
        modules[f'levels.{level - 1}.downsample'] = stage.downsample
        state[f'{name}.attn.rpb'] = block.local_mixer.relative_position_bias_table
        state.update({f'{name}.gamma1': block.gamma1, f'{name}.gamma2': block.gamma2})
    for name, module in modules.items():
        state.update(module.state_dict(prefix=f'{name}.'))
    images = torch.randn(1, 3, 64, 64)
    assert_close(loaded(tmp_path, state, arch=arch, **UNGROUPED)(images)[3], source(images)[0], 1e-6)


@pytest.mark.parametrize('backend', ['torch', 'auto'])
@torch.no_grad()
def test_nats_detectors_pad_a_small_map(backend):
    """They pad the normalised map with zeros to the neighbourhood's size, attend, and cut the padding off."""
    fitting, padding = (small(small_maps=rule, backend=backend, **UNGROUPED) for rule in ('fit', 'pad'))
    padding.load_state_dict(fitting.state_dict())
    block, x = fitting.stages[1].blocks[0], torch.randn(2, 4, 9, 64)
    mixed = (
        x
        + block.local_mixer(torch.nn.functional.pad(block.norm1(x[:, :, :, None]), (0, 0, 0, 0, 0, 0, 0, 3)))[
            :, :4, :, 0
        ]
    )
    padding.stages[1].downsample = torch.nn.Identity()
    assert_close(padding.stages[1](x), mixed + block.ffn_branch(mixed))
    fitting = small(**UNGROUPED)
    fitting.load_state_dict(padding.state_dict(), strict=False)
    assert fitting.small_maps == 'pad'
