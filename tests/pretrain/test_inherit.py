"""Inheriting, from small donors with random weights."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from exports import noise, save
from helpers import BLOCKS, SMALL, assert_close, shaken
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mmgvt import GVT, api, load_weights
from mmgvt.cli import main
from mmgvt.errors import InputError
from mmgvt.network import presets
from mmgvt.network.architecture import Architecture
from mmgvt.pretrain import donor as donors
from mmgvt.pretrain.donor import Donor
from mmgvt.pretrain.inherit import crops_needed, fit_readouts, fit_to_donor
from mmgvt.pretrain.muon import Muon, orthogonalize, parameter_groups
from mmgvt.pretrain.normalizer import Normalizer
from mmgvt.pretrain.regression import ridge

DONOR = dict(embed_dims=24, depths=(1, 2, 2, 1), num_heads=(1, 2, 4, 8), mlp_ratio=2)
SIZE = 64
MARGIN = 0.015  # a random donor is nearly linear, which suits a readout


def crops(count):
    smooth = torch.nn.functional.interpolate(torch.rand(count, 3, 8, 8), SIZE, mode='bicubic')
    return (220 * smooth + 35 * torch.rand(count, 3, SIZE, SIZE)).clamp(0, 255).byte()


@pytest.fixture(scope='module')
def files(tmp_path_factory):
    """A Swin with a classifier of 1000 classes, and a NAT with layer scale."""
    torch.manual_seed(0)
    folder, ungrouped = tmp_path_factory.mktemp('donors'), dict(groups=1, rescale=False, out_indices=3)
    swin = shaken(GVT(dict(DONOR, stem='patch'), 'swin', window_size=3, **ungrouped)).state_dict()
    torch.save({**swin, 'head.weight': torch.randn(1000, 192), 'head.bias': torch.zeros(1000)}, folder / 'swin.pth')
    torch.save(shaken(GVT(dict(DONOR, layer_scale=0.7), kernel_size=5, **ungrouped)).state_dict(), folder / 'nat.pth')
    return {name: str(folder / f'{name}.pth') for name in ('swin', 'nat')}


@pytest.fixture
def photos(tmp_path):
    for split, count in ('train', 12), ('val', 2):
        for number, pixels in enumerate(crops(count)):
            save(tmp_path / f'photos/{split}/n01440764/{number}.png', pixels.permute(1, 2, 0).numpy())
    return tmp_path / 'photos'


@torch.no_grad()
def agreement(student, donor, readouts):
    pixels = crops(16)
    return torch.stack(
        [x.agreement(a, b).mean() for x, a, b in zip(readouts, student(Normalizer()(pixels)), donor(pixels))]
    )


def inherited(source, effort=0.25, **settings):
    student = GVT(**{'arch': SMALL, 'drop_path_rate': 0.0, **settings}).eval()
    donor = Donor.for_student(student.architecture, source)
    counts = crops_needed(student.architecture, SIZE, effort)
    before = agreement(student, donor, fit_readouts(student, Normalizer(), donor, crops, counts[-1]))
    return student, before, agreement(student, donor, fit_to_donor(student, Normalizer(), donor, crops, counts))


@pytest.mark.parametrize(
    ('donor', 'settings'),
    [
        *(('swin', dict(block=block)) for block in BLOCKS),
        ('nat', {}),
        ('nat', dict(block='swin', arch=dict(SMALL, stem='patch', layer_scale=1e-5), window_size=4)),
        ('swin', dict(position='rope', global_groups=2, rescale=False)),
        ('swin', dict(group_attention=False, ffn_output_act=True)),
        ('nat', dict(group_ffn=False, groups=2, global_groups=2, arch=dict(SMALL, depths=(1, 5, 1, 3)))),
    ],
    ids=str,
)
def test_inherited_weights_agree_better_than_a_readout_of_random_ones(files, donor, settings):
    student, before, after = inherited(files[donor], **settings)
    assert after.mean() > before.mean() + MARGIN, (before, after)
    assert max(weight.abs().max() for weight in student.parameters()) < 50
    with torch.autocast('cpu', torch.bfloat16), torch.no_grad():
        assert all(x.isfinite().all() for x in student(Normalizer()(crops(2))))


@pytest.mark.slow
def test_a_wider_ungrouped_student_all_but_copies_its_donor(files):
    """Here nothing but the ridge is lost, so a wrong head, table or scale would show."""
    arch = dict(embed_dims=32, depths=DONOR['depths'], num_heads=(1, 2, 4, 8), mlp_ratio=2)
    for source, settings in (
        ('nat', dict(arch=arch)),
        ('swin', dict(arch=dict(arch, stem='patch'), block='swin', window_size=3)),
    ):
        assert inherited(files[source], effort=0.5, groups=1, **settings)[2].mean() > 0.84


def test_a_student_of_the_donors_shape_takes_its_weights(files):
    student, _, after = inherited(
        files['nat'], arch=dict(DONOR, layer_scale=0.7), kernel_size=5, groups=1, rescale=False
    )
    assert torch.equal(student.stem.conv2.weight, torch.load(files['nat'])['stem.conv2.weight']) and after.mean() > 0.95


def test_every_weight_can_still_learn(files):
    student = inherited(files['swin'])[0].train()
    sum((x * torch.randn_like(x)).sum() for x in student(Normalizer()(crops(2)))).backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in student.parameters())


def test_a_donor_is_timms_swin_and_its_sliding_form_is_the_same_inside_one_window(tmp_path):
    reference = shaken(timm.create_model('swin_tiny_patch4_window7_224', embed_dim=12, depths=(1, 2, 1, 2))).eval()
    torch.save(reference.state_dict(), tmp_path / 'swin.pth')
    donor, pixels = Donor(str(tmp_path / 'swin.pth')), torch.randint(256, (1, 3, 224, 224), dtype=torch.uint8)
    assert_close(donor.classify(pixels, donor(pixels)[-1]), reference(Normalizer()(pixels)), 1e-3)
    sliding, tokens = Donor(str(tmp_path / 'swin.pth'), sliding=True), torch.randn(1, 14, 14, 48)
    assert sliding.network.architecture.block == 'nat'
    assert_close(sliding.network.stages[3](tokens), donor.network.stages[3](tokens), 1e-3)


def test_the_default_donor_suits_the_student():
    wanted = dict(tiny=donors.SWIN_TINY, base=donors.SWIN_SMALL, **{'tiny-8x24': donors.SWIN_BASE})
    assert {name: donors.default_donor(Architecture.resolve(name, None, {})) for name in wanted} == wanted
    assert all(presets.is_preset(name) for name in wanted)


@pytest.mark.parametrize('suffix', ['pth', 'safetensors'])
@pytest.mark.slow
def test_the_command_records_its_donor_and_opens_no_validation_image(files, photos, tmp_path, capsys, suffix):
    for image in photos.glob('val/*/*'):
        image.write_bytes(b'reading this would fail')
    out, student = tmp_path / f'made.{suffix}', ('--student', 'nat-mini', '--size', 64, '--effort', 0.02)
    flags = [
        'inherit',
        '--images',
        photos,
        *student,
        '--donor',
        files['swin'],
        '--out',
        out,
        '--top1',
        photos / 'train',
    ]
    assert main(list(map(str, flags))) == 0
    printed = capsys.readouterr().out
    assert 'Held-out agreement' in printed and 'top-1 of 1000 classes on 12 images' in printed
    network = GVT('nat-mini')
    assert 'made from swin.pth' in load_weights(network, out) and str(tmp_path.parent) not in network.donor
    torch.save(network.state_dict(), tmp_path / 'later.pth')
    assert 'made from swin.pth' in load_weights(GVT('nat-mini'), api.publish(tmp_path / 'later.pth'))


@pytest.mark.slow
def test_it_needs_neither_timm_nor_openmmlab(files, photos, tmp_path):
    hidden = "import sys; sys.modules.update(dict.fromkeys(['timm', 'mmengine', 'mmcv', 'torchvision', 'cv2']))"
    flags = [
        'inherit',
        '--images',
        photos,
        '--student',
        'nat-mini',
        '--size',
        32,
        '--effort',
        0.002,
        '--donor',
        files['nat'],
    ]
    command = f'{hidden}; from mmgvt.cli import main; sys.exit(main(sys.argv[1:]))'
    subprocess.run([sys.executable, '-c', command, *map(str, flags), '--out', str(tmp_path / 'made.pth')], check=True)


def test_bad_input_is_refused_before_the_work(files, photos, tmp_path):
    torch.save(GVT(SMALL).state_dict(), tmp_path / 'gvt.pth')
    for number in range(3):
        save(tmp_path / f'few/{number}.png', Image.fromarray(noise(np.random.default_rng(number))))
    for change, message in [
        (dict(images=tmp_path / 'few'), 'needs 8 training images'),
        (dict(donor=tmp_path / 'gvt.pth'), 'cannot be a donor'),
        (dict(out=tmp_path / 'gvt.pth'), 'did not write it'),
        (dict(size=100), 'multiple of 32'),
        (dict(effort=1e9), 'at most 16'),
        (dict(settings=dict(groups=5)), 'must divide'),
        (dict(top1=photos, donor=files['nat']), 'needs a classifier'),
        (dict(top1=tmp_path / 'few'), 'WordNet'),
    ]:
        with pytest.raises(InputError, match=message):
            api.inherit(**{'images': photos, 'donor': files['swin'], 'out': tmp_path / 'made.pth', **change})
    assert not Path(tmp_path / 'made.pth').exists()


@given(st.integers(1, 6), st.booleans(), st.integers(0, 99))
def test_ridge_solves_its_weighted_problem(width, intercept, seed):
    torch.manual_seed(seed)
    x, y, scales, prior = torch.randn(40, width) + 1, torch.randn(40, 2), torch.rand(40, 1) + 0.1, torch.randn(2, width)
    weight, bias = (
        part.requires_grad_() for part in ridge(x, y, intercept=intercept, scales=scales, prior=prior, penalty=0.3)
    )
    centered = x - intercept * (scales**2 * x).sum(0) / scales.square().sum()
    cost = 0.3 * (centered * scales).square().sum(0).mean() * (weight - prior).square().sum()
    (((x @ weight.T + bias - y) * scales).square().sum() + cost).backward()
    assert weight.grad.abs().max() < 1e-3 and (bias.grad.abs().max() < 1e-3 if intercept else not bias.any())


@given(st.integers(2, 24), st.integers(2, 24), st.floats(1e-20, 1e10))
def test_muon_keeps_the_singular_vectors_and_levels_the_values(rows, columns, size):
    left, _, right = torch.linalg.svd(torch.randn(3, rows, columns), full_matrices=False)
    found = left.mT @ orthogonalize(left * (0.1 + torch.rand(3, 1, len(right[0]))) @ right * size) @ right.mT
    values = found.diagonal(dim1=1, dim2=2)
    assert values.min() > 0.6 and values.max() < 1.25 and (found - values.diag_embed()).abs().max() < 0.02


def test_muon_treats_each_group_alone_and_leaves_the_rest_to_adamw():
    model, reference = GVT(SMALL), GVT(SMALL)
    reference.load_state_dict(model.state_dict())
    layer = model.stages[1].blocks[0].ffn.fc1
    before = layer.weight.clone()
    for weight, other in zip(model.parameters(), reference.parameters()):
        weight.grad = other.grad = torch.randn_like(weight)
    layer.weight.grad.view(4, -1)[0] *= 1e4
    Muon(parameter_groups(model), 0.01).step()
    torch.optim.AdamW(reference.parameters(), 0.002, (0.9, 0.95), weight_decay=0).step()
    assert_close(model.stem.conv2.weight, reference.stem.conv2.weight)
    sizes = (layer.weight - before).view(4, -1).square().mean(1).sqrt()
    assert ((sizes > 0.0014) & (sizes < 0.0025)).all()


@pytest.mark.parametrize('max_side', [4, 16], ids=['adamw', 'muon'])
def test_a_relative_rate_follows_each_layers_scale_within_limits(max_side):
    scales = 0.0, 0.05, 0.15, 10.0
    model = torch.nn.Sequential(*(torch.nn.Conv2d(4, 16, 3, bias=False) for _ in scales))
    gradient = torch.randn(16, 4, 3, 3)
    for layer, scale in zip(model, scales):
        layer.weight.data, layer.weight.grad = scale * torch.randn_like(gradient).sign(), gradient.clone()
    before, groups = [layer.weight.clone() for layer in model], parameter_groups(model, max_side)
    Muon(groups, 0.01, reference_rms=0.05).step()
    steps = [(layer.weight - old).norm().item() for layer, old in zip(model, before)]
    assert [step / steps[1] for step in steps] == pytest.approx([0.1, 1, 3, 8], rel=0.01)
    assert [group['matrices'] for group in groups] == [max_side == 16]
