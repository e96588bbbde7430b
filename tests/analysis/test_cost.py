import pytest
import torch
from helpers import ROOT, small

from mmgvt import api
from mmgvt.analysis.cost import classifier_cost, count
from mmgvt.api.cost import preset_table
from mmgvt.cli import main
from mmgvt.network import presets

PUBLISHED = {
    'swin-tiny': (28_288_354, 4.5),
    'swin-small': (49_606_258, 8.7),
    'swin-base': (87_768_224, 15.4),
    'nat-mini': (19_984_174, 2.7),
    'nat-tiny': (27_901_582, 4.3),
    'nat-small': (50_743_297, 7.8),
    'nat-base': (89_769_652, 13.7),
}


@pytest.mark.parametrize('arch', PUBLISHED)
def test_the_originals(arch):
    cost = classifier_cost(arch=arch)
    assert cost.parameters == PUBLISHED[arch][0]
    assert cost.macs / 1e9 == pytest.approx(PUBLISHED[arch][1], rel=0.03)
    assert cost.unknown == ()


@pytest.mark.parametrize(
    ('block', 'arch'), [(b, a) for b in presets.MATCHED for a in presets.MATCHED[b] if 'matched' in a]
)
def test_matched_presets(block, arch):
    assert classifier_cost(arch=arch, block=block).parameters / 1e6 == pytest.approx(
        presets.PAPER_COSTS[block][arch][0], rel=0.03
    )


@pytest.mark.parametrize('backend', ['torch', 'cpu'])
def test_one_block_by_hand_on_each_backend(backend):
    stage, x = small(backend=backend).stages[1], torch.randn(1, 40, 40, 32)
    tokens, width = 20 * 20, 16
    local = 3 * tokens * (4 * width**2 + 2 * 49 * width)
    far = tokens * (2 * width**2 + 2 * 196 * width) + 196 * 2 * width**2
    ffn, gate, downsampler = 4 * tokens * 4 * width**2, 64**2, tokens * 9 * 32 * 64
    assert count(stage, lambda: stage(x)).macs == local + far + ffn + gate + downsampler


def test_layers_without_a_formula_are_listed():
    layer = torch.nn.Bilinear(2, 2, 2)
    assert count(layer, lambda: layer(torch.ones(2), torch.ones(2))).unknown == ('Bilinear',)


@pytest.mark.slow
def test_the_docs_table_is_current():
    assert preset_table() in (ROOT / 'docs/models.md').read_text()


def test_the_command(capsys):
    assert main(['cost', 'tiny', '--set', 'block=swin', 'groups=2']) == 0
    assert f'{classifier_cost(block="swin", groups=2).parameters:,} parameters' in capsys.readouterr().out
    assert main(['cost', 'tiny', '--set', 'groups=3']) == 2


@pytest.mark.integration
@pytest.mark.parametrize(
    ('config', 'parameters'),
    [
        ('mask-rcnn_gvt-nat-t_fpn_ms-3x_coco', 47_540_502),
        ('cascade-mask-rcnn_gvt-nat-t_fpn_ms-3x_coco', 85_375_704),
        ('upernet_gvt-nat-t_8xb2-160k_ade20k-512x512', 57_697_106),
    ],
)
def test_the_shipped_heads_on_nat_tiny_have_the_published_sizes(config, parameters):
    settings, widths = {'model.backbone.arch': 'nat-tiny'}, [64, 128, 256, 512]
    if 'upernet' in config:
        settings.update({'model.decode_head.in_channels': widths, 'model.auxiliary_head.in_channels': 256})
    else:
        settings.update({'model.neck.in_channels': widths, 'model.test_cfg.rpn.max_per_img': 2})
    cost, _ = api.cost(config, size=(64, 64), settings=settings)
    assert (cost.parameters, cost.unknown) == (parameters, ())
