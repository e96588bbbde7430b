"""The regressions and the sensitivity behind `mmgvt convert`, on cases whose right answer is known."""

import copy

import pytest
import torch
from helpers import assert_close, shaken
from mmdet.structures import DetDataSample
from toolbox import SHIPPED, small_config

from mmgvt.mm.config import load_config
from mmgvt.mm.model import build_model
from mmgvt.pretrain.convert.config import narrow_heads
from mmgvt.pretrain.convert.fit_heads import choose_channels, fit_heads
from mmgvt.pretrain.convert.heads import best_proposals, head_layers, output_layers, recording, run_heads
from mmgvt.pretrain.convert.losses import class_balance
from mmgvt.pretrain.convert.sensitivity import measure_sensitivity
from mmgvt.pretrain.inherit.basis import Basis

pytestmark = pytest.mark.integration
SIDE = 64


class Mixed(torch.nn.Module):
    """A backbone whose maps are another's, with their channels mixed by a rotation."""

    def __init__(self, backbone):
        super().__init__()
        self.inner = backbone
        self.rotations = [torch.linalg.qr(torch.randn(width, width))[0] for width in backbone.out_channels]

    def forward(self, images):
        return tuple(torch.einsum('oc,bchw->bohw', *pair) for pair in zip(self.rotations, self.inner(images)))


def batches(count, size):
    for _ in range(count):
        samples = [DetDataSample(metainfo=dict(img_shape=(SIDE, SIDE))) for _ in range(size)]
        yield dict(inputs=torch.randn(size, 3, SIDE, SIDE), data_samples=samples)


def tiny_model(kind, folder):
    """Returns a config and its model. The last map is narrow, so that few images suffice for a regression."""
    arch = dict(embed_dims=8, depths=(1, 1, 1, 1), num_heads=(1, 1, 1, 1), mlp_ratio=1)
    widths = dict(
        segmentor=dict(model__decode_head__in_channels=[8, 16, 32, 64], model__auxiliary_head__in_channels=32),
        classifier=dict(model__head__in_channels=64),
    ).get(kind, dict(model__neck__in_channels=[8, 16, 32, 64]))
    cfg = load_config(small_config(kind, folder, model__backbone__arch=arch, model__backbone__groups=1, **widths))
    return cfg, shaken(build_model(cfg)).requires_grad_(False)


def assert_same_outputs(student, teacher, tolerance):
    batch, outputs = next(batches(1, 2)), []
    boxes = best_proposals(teacher, teacher.backbone(batch['inputs']), batch['data_samples'])
    for model in student, teacher:
        with recording(model, output_layers(model)) as records, torch.no_grad():
            run_heads(model, model.backbone(batch['inputs']), boxes)
        outputs.append([torch.cat([x.flatten() for x in records[name]]) for name in output_layers(model)])
    assert_close(*outputs, tolerance)


@pytest.mark.parametrize('kind', ['detector', 'segmentor', 'classifier'])
def test_folding_undoes_a_linear_change_of_the_maps(tmp_path, kind):
    cfg, teacher = tiny_model(kind, tmp_path)
    student = build_model(cfg)
    student.backbone = Mixed(teacher.backbone)
    fit_heads(student, teacher, {}, batches(2, 64))
    assert_same_outputs(student, teacher, 0.1)
    student.backbone = teacher.backbone  # which the folded heads no longer suit
    with pytest.raises(AssertionError):
        assert_same_outputs(student, teacher, 0.1)


@pytest.mark.parametrize('kind', [kind for kind in SHIPPED if kind != 'classifier'])
def test_narrow_heads_keep_the_channels_that_matter(tmp_path, kind):
    """Three quarters of each hidden layer's channels are silenced, so narrow heads can be exact."""
    cfg, teacher = tiny_model(kind, tmp_path)
    for name, layer in head_layers(teacher).items():
        if name not in output_layers(teacher):
            owner = teacher.get_submodule(name.rpartition('.')[0])
            last = getattr(owner, 'bn', layer)
            weight = last.weight.transpose(0, 1) if name.endswith('upsample') else last.weight
            is_silent = torch.arange(len(weight)) % 4 != 3
            weight[is_silent], last.bias[is_silent] = 0, 0
    narrow = copy.deepcopy(cfg)
    narrow_heads(narrow.model, 8)
    student = build_model(narrow)
    student.backbone = teacher.backbone
    sensitivity = measure_sensitivity(teacher, teacher.backbone, range(4), batches(1, 8))
    channels = choose_channels(student, teacher, sensitivity.channels)
    assert len(channels) > 5 and {len(kept) for kept in channels.values()} == {8}
    fit_heads(student, teacher, channels, batches(1, 16))
    assert_same_outputs(student, teacher, 0.1)


def test_the_sensitivity_finds_the_channels_that_the_head_reads(tmp_path):
    _, teacher = tiny_model('classifier', tmp_path)
    teacher.head.fc.weight[:, 4:] = 0
    teacher.backbone.stages[3].blocks = torch.nn.ModuleList()
    last = measure_sensitivity(teacher, teacher.backbone, [3], batches(2, 16)).stages[3]
    assert last.diagonal()[:4].sum() > 0.9 and last.trace() == pytest.approx(1, abs=1e-3)


def test_a_narrow_student_follows_a_faint_direction_that_the_task_needs():
    tokens = torch.randn(4096, 16) * torch.tensor([1.0] * 15 + [0.3])
    sensitivity = torch.diag(torch.eye(16)[-1])

    def share_explained(sensitivity):
        followed = tokens @ Basis([tokens], [torch.eye(16)], 1, 6, sensitivity).weight.T
        guess = followed @ torch.linalg.pinv(followed, rtol=1e-4) @ tokens[:, -1]
        return guess.var() / tokens[:, -1].var()

    assert share_explained(None) < 0.1 and share_explained(sensitivity) > 0.9


def test_a_rare_class_weighs_more_by_the_root_of_its_rarity():
    weights = class_balance(torch.eye(2)[[0] * 80 + [1] * 20])
    assert weights.mean() == pytest.approx(1) and weights[-1] / weights[0] == pytest.approx(2, rel=0.01)
