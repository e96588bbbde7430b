"""Distillation, from small timm models with random weights."""

import pickle

import pytest
import timm
import torch
from helpers import BLOCKS, SMALL, assert_close
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import Compose
from mmengine.registry import MODELS
from probes import At
from toolbox import SHIPPED, metrics, mmgvt, scalars, small_config, tool, weights

from mmgvt.errors import InputError
from mmgvt.mm.config import load_config, save_config, shipped_configs
from mmgvt.mm.model import build_model
from mmgvt.pretrain.crops import center_crop
from mmgvt.pretrain.distiller import FeatureAgreement, Standardizer
from mmgvt.pretrain.teacher import Teacher

pytestmark = pytest.mark.integration
SAVED = 'distill_gvt-nat-t_20k_own-images.py'
NO_WORKERS = [f'{split}_dataloader.num_workers=0' for split in ('train', 'val', 'test')]


def saved(folder, name, **options):
    torch.save(timm.create_model(name, **options).state_dict(), folder / f'{name}.pth')
    return str(folder / f'{name}.pth')


@pytest.fixture(scope='module')
def teacher(tmp_path_factory):
    torch.manual_seed(0)
    return saved(tmp_path_factory.mktemp('teacher'), 'test_convnext')


@pytest.fixture
def distill(shapes, teacher, tmp_path):
    def run(*flags, work='run', options=()):
        given = '--teacher', 'test_convnext', '--teacher-weights', teacher, '--images', shapes[0], '--size', 32
        student = '--student', small_config('detector', tmp_path), '--batch-size', 4, '--work-dir', tmp_path / work
        return mmgvt('distill', *given, *student, *flags, '--cfg-options', 'randomness.seed=0', *NO_WORKERS, *options)

    return run


def distiller(teacher, name='test_convnext', **settings):
    backbone = dict(type='GVTBackbone', arch=SMALL, drop_path_rate=0.0)
    model = dict(backbone=backbone, teacher=dict(name=name, size=64, weights=teacher), mean=[0.0], std=[1.0])
    return MODELS.build({'type': 'GVTDistiller', **model, **settings})


@pytest.mark.slow
def test_the_held_out_loss_falls_and_the_result_starts_a_detector(distill, data, tmp_path, capsys):
    assert distill('--iters', 60, options=['train_cfg.val_interval=15']) == 0
    printed, checkpoint = capsys.readouterr().out, tmp_path / 'run/iter_60.pth'
    assert f'--pretrained {checkpoint}' in printed and 'RANDOM' not in printed
    losses, agreements = (list(scalars(tmp_path / 'run', f'held_out/{key}').values()) for key in ('mse', 'agreement'))
    assert losses[-1] < 0.85 * losses[0] and agreements[-1] > agreements[0] + 0.1
    assert mmgvt('test', tmp_path / 'run' / SAVED, checkpoint, '--work-dir', tmp_path / 'scored') == 0
    assert metrics(tmp_path / 'scored')['held_out/mse'] == pytest.approx(losses[-1])

    taught, started = weights(checkpoint), {}
    assert {key.split('.')[0] for key in taught} == {'backbone', 'projections', 'standardisers'}
    At.action = lambda runner: started.update({k: v.clone() for k, v in runner.model.backbone.state_dict().items()})
    config = small_config('detector', tmp_path, custom_hooks=[dict(type='At', step=1)])
    flags = '--pretrained', checkpoint, '--iters', 1, '--work-dir', tmp_path / 'detector'
    assert mmgvt('train', config, *data['detector'], *flags) == 0
    assert started and all(torch.equal(tensor, taught[f'backbone.{key}']) for key, tensor in started.items())


def test_a_mixed_precision_run_resumes_with_its_own_teacher_only(distill, tmp_path, capsys):
    work, options = tmp_path / 'run', ['default_hooks.checkpoint.interval=2', 'train_cfg.val_interval=8']
    options.append('default_hooks.checkpoint.max_keep_ckpts=4')
    assert distill('--iters', 8, '--amp', options=options) == 0
    for step in 4, 6, 8:
        (work / f'iter_{step}.pth').unlink()
    other = '--teacher-weights', saved(tmp_path, 'test_convnext')
    assert distill('--iters', 8, '--amp', '--resume', *other, options=[*options, 'randomness.seed=1']) == 2
    assert 'was taught by test_convnext' in capsys.readouterr().err
    assert distill('--iters', 8, '--amp', '--resume', options=options) == 0
    assert 'iteration 2' in capsys.readouterr().out
    assert weights(work / 'iter_8.pth')['standardisers.3.batches'] == 8


@pytest.mark.one_stack
@pytest.mark.slow
def test_two_ranks_train_the_imagenet_recipe_and_end_equal(shapes, teacher, tmp_path):
    cfg = load_config('distill_gvt-nat-t_8xb128-125k_in1k', {option[:-2]: 0 for option in NO_WORKERS})
    cfg.model.backbone.update(arch=SMALL, with_cp=True)
    cfg.model.teacher.update(name='test_convnext', weights=teacher)
    cfg.custom_imports.imports.append('probes')
    cfg.custom_hooks = [dict(type='SaveEachRank')]
    cfg.train_cfg.val_interval = cfg.default_hooks.checkpoint.interval = cfg.train_cfg.max_iters
    save_config(cfg, tmp_path / 'config.py')
    flags = '--data', shapes[0], '--batch-size', 1, '--iters', 5, '--work-dir', tmp_path / 'run'
    printed = tool('dist_train.sh', tmp_path / 'config.py', 2, *flags)
    first, second = (weights(tmp_path / f'run/rank_{rank}.pth') for rank in (0, 1))
    assert all(torch.equal(first[key], second[key]) for key in first)
    assert first['backbone.stages.3.blocks.0.gate.weight'].any() and 'held_out/agreement' in printed


@pytest.mark.parametrize('path', [p for p in shipped_configs() if p.parent.name == 'distill'], ids=lambda p: p.stem)
def test_the_shipped_configs_prepare_images_as_the_detectors_do(path, teacher, shapes):
    cfg = load_config(path, {'model.teacher.name': 'test_convnext', 'model.teacher.weights': teacher})
    cfg.model.backbone.update(arch=SMALL, init_cfg=None)
    file = next((shapes[0] / 'val2017').iterdir())
    crop = Compose([dict(cfg.val_dataloader.dataset.pipeline[0], size=64)])(dict(img_path=file))['inputs']
    model, seen = build_model(cfg), []
    model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(crop[None])
    loaded = Compose([dict(type='LoadImageFromFile')])(dict(img_path=str(file)))['img']
    reference = MODELS.build(dict(load_config(SHIPPED['detector']).model.data_preprocessor, _scope_='mmdet'))
    assert_close(
        seen[0], reference(dict(inputs=[center_crop(torch.from_numpy(loaded).permute(2, 0, 1), 64)]))['inputs']
    )


def test_a_student_config_sets_the_normalisation(distill, tmp_path):
    (tmp_path / 'caffe').mkdir()
    caffe = dict(model__data_preprocessor=dict(mean=[10, 20, 30], std=[1, 1, 2], bgr_to_rgb=False))
    config = small_config('detector', tmp_path / 'caffe', model__backbone__frozen_stages=2, **caffe)
    assert distill('--student', config, '--set', 'model.backbone.block=swin', '--iters', 1) == 0
    cfg = load_config(tmp_path / 'run' / SAVED)
    model, seen = build_model(cfg), []
    model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(torch.tensor([200, 100, 50], dtype=torch.uint8).view(1, 3, 1, 1).expand(1, 3, 32, 32))
    assert seen[0][0, :, 0, 0].tolist() == [40, 80, 85]
    assert model.backbone.architecture.block == 'swin' and model.backbone.frozen_stages == -1


@pytest.mark.parametrize(
    ('name', 'options'),
    [('test_resnet', {}), ('test_efficientnet', {}), ('swin_tiny_patch4_window7_224', dict(img_size=64))],
)
def test_a_teacher_gives_timms_maps_at_our_strides(tmp_path, name, options):
    path = saved(tmp_path, name, **options)
    reference = timm.create_model(name, checkpoint_path=path, **options).eval()
    pixels = torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8)
    mean, std = (torch.tensor(reference.pretrained_cfg[key])[:, None, None] for key in ('mean', 'std'))
    wanted = reference.forward_intermediates((pixels / 255 - mean) / std, indices=4, intermediates_only=True)
    model = distiller(path, name).train()
    found = model.teacher(pixels)
    assert [x.shape[1:] for x in found] == [
        (width, side, side) for width, side in zip(model.teacher.channels, (16, 8, 4, 2))
    ]
    assert_close(found, wanted)
    other = pixels.flip(0)  # the classifier sees the map that it is given, and nothing of the pixels
    assert_close(model.teacher.classify(other, found[-1]), reference((pixels / 255 - mean) / std), 1e-3)


@pytest.mark.parametrize('block', BLOCKS)
def test_every_weight_of_every_block_is_taught(teacher, block):
    model = distiller(teacher, backbone=dict(type='GVTBackbone', arch=SMALL, block=block, drop_path_rate=0.0))
    sum(model(torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8), mode='loss').values()).backward()
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in model.parameters())
    assert all(weight.grad is None for weight in model.teacher.parameters())


def test_the_teacher_follows_the_model_to_its_device(teacher):
    assert {tensor.device.type for tensor in distiller(teacher).to('meta').teacher.state_dict().values()} == {'meta'}


def test_teachers_that_cannot_serve(tmp_path, teacher):
    state = torch.load(teacher)
    del state['stages.2.blocks.0.mlp.fc1.weight']
    torch.save(state, tmp_path / 'part.pth')
    torch.save({}, tmp_path / 'empty.pth')
    torch.save(dict(a=pickle.Pickler), tmp_path / 'code.pth')
    for name, path, message in [
        ('no_such_net', None, 'timm has no model'),
        ('convnext_tiny.no_such_tag', None, 'convnext_tiny.fb_in1k'),
        ('test_vit', saved(tmp_path, 'test_vit'), 'at strides'),
        ('test_convnext', tmp_path / 'part.pth', 'stages.2.blocks.0.mlp.fc1.weight'),
        ('test_convnext', tmp_path / 'empty.pth', 'holds no tensors'),
        ('test_convnext', tmp_path / 'code.pth', 'could run code'),
    ]:
        with pytest.raises(InputError, match=message):
            Teacher(name, 64, path)


@pytest.mark.parametrize(
    ('flags', 'message'),
    [
        (['--images', 'nowhere'], 'no data folder at nowhere'),
        (['--images', 'nowhere', '--teacher', 'no_such_net'], 'timm has no model'),
        (['--student', 'huge'], 'no config huge'),
        (['--student', 'tiny', '--set', 'groups=5'], 'groups=5 must divide'),
        (['--set', 'model.backbone.in_channels=1'], 'in_channels=3'),
    ],
)
def test_bad_arguments_are_named(distill, capsys, flags, message):
    assert distill(*flags) == 2
    assert message in capsys.readouterr().err


@given(st.integers(1, 5), st.floats(-50, 50), st.floats(0.5, 1000))
def test_the_standardiser_uses_all_batches_so_far(batches, shift, scale):
    x = (torch.randn(batches, 4, 3, 3, 5) + torch.randn(batches, 1, 1, 1, 5) + shift / 10) * scale
    standardize = Standardizer(5)
    for batch in x:
        standardize(batch)
    x = x.flatten(0, 1)
    wanted = (x - x.mean((0, 1, 2))) / x.std((0, 1, 2), unbiased=False)
    standardize.eval()(x + 100)
    assert_close(standardize(x), wanted, 0.01)


def test_agreement_is_one_for_a_copy_and_nothing_for_a_constant(teacher):
    model, pixels = distiller(teacher), torch.randint(256, (8, 3, 64, 64), dtype=torch.uint8)
    model.teacher.forward = lambda pixels: [
        x[:, :width] * 3 + 7 for x, width in zip(model(pixels), model.teacher.channels)
    ]
    model(pixels, mode='loss')

    def score():
        return FeatureAgreement().compute_metrics(model.eval()(pixels, mode='predict'))

    with torch.no_grad():
        for project, x in zip(model.projections, model(pixels)):
            variance, mean = torch.var_mean(x[:, : project.out_features], (0, 2, 3), correction=0)
            project.weight.copy_(torch.eye(*project.weight.shape) * variance.rsqrt()[:, None])
            project.bias.copy_(-mean * variance.rsqrt())
        copy = score()
        for project in model.projections:
            project.weight.zero_()
        assert copy['agreement'] > 0.99 and copy['mse'] < 0.01 and abs(score()['agreement']) < 0.05
