"""Other libraries' Swin checkpoints give those libraries' features, or are refused by name."""

import importlib
import warnings

import pytest
import torch
from helpers import assert_close, shaken

from mmgvt import GVT, api, load_weights
from mmgvt.errors import CheckpointError

pytestmark = pytest.mark.integration
ARCH = dict(embed_dims=16, depths=(2, 2, 2, 2), num_heads=(1, 2, 4, 8))
SHAPE = dict(embed_dim=16, depths=[2, 2, 2, 2], num_heads=[1, 2, 4, 8])  # as the other libraries take it


@pytest.fixture
def load(tmp_path):
    def load(checkpoint, **settings):
        """Returns a small Swin with the weights of `checkpoint`, which is a file or its content."""
        if isinstance(checkpoint, dict):
            torch.save(checkpoint, tmp_path / 'swin.pth')
        network = GVT(dict(ARCH, stem='patch'), 'swin', groups=1, rescale=False, **settings).eval()
        load_weights(network, tmp_path / 'swin.pth' if isinstance(checkpoint, dict) else checkpoint)
        return network

    with torch.no_grad():
        yield load


def toolbox_swin(toolbox, out_indices):
    swin = importlib.import_module(f'{toolbox}.models.backbones').SwinTransformer
    model = shaken(swin(out_indices=out_indices, **(dict(arch=ARCH) if toolbox == 'mmpretrain' else ARCH)))
    model.eval()
    return model


@pytest.mark.parametrize('size', [(224, 224), (260, 300), (64, 256)])
def test_torchvision(load, size):
    swin = pytest.importorskip('torchvision.models').SwinTransformer
    model, images = shaken(swin([4, 4], window_size=[7, 7], **SHAPE)).eval(), torch.randn(2, 3, *size)
    expected = model.norm(model.features(images)).permute(0, 3, 1, 2)
    assert_close(load(dict(model=model.state_dict()))(images)[3], expected)


def test_timm_under_an_unusual_wrapper(load):
    swin = pytest.importorskip('timm.models').SwinTransformer
    model, images = shaken(swin(**SHAPE)).eval(), torch.randn(1, 3, 224, 224)
    expected = model.forward_features(images).permute(0, 3, 1, 2)
    assert_close(load(dict(teacher=model.state_dict(), epoch=3))(images)[3], expected)


@pytest.mark.parametrize('as_file', [False, True])
@pytest.mark.parametrize(
    'kind', ['SwinModel', 'SwinForImageClassification', 'SwinForMaskedImageModeling', 'SwinBackbone']
)
def test_transformers(load, tmp_path, kind, as_file):
    transformers = pytest.importorskip('transformers')
    model = shaken(getattr(transformers, kind)(transformers.SwinConfig(out_indices=[1, 2, 3, 4], **SHAPE))).eval()
    model.save_pretrained(tmp_path)
    network, images = (
        load(tmp_path / 'model.safetensors' if as_file else model.state_dict()),
        torch.randn(1, 3, 224, 224),
    )
    if kind == 'SwinBackbone':
        assert_close(network(images), model(images).feature_maps)
    else:
        assert_close(network(images)[3].flatten(2).mT, model.base_model(images).last_hidden_state)


@pytest.mark.parametrize('out_indices', [(3,), (0, 1, 2, 3), (1, 3)])
@pytest.mark.parametrize('toolbox', ['mmdet', 'mmseg', 'mmpretrain'])
def test_a_toolbox_is_recognised_whatever_its_output_norms(load, tmp_path, toolbox, out_indices):
    model, images = toolbox_swin(toolbox, out_indices), torch.randn(1, 3, 224, 224)
    checkpoint = dict(state_dict=torch.nn.ModuleDict(dict(backbone=model)).state_dict())
    with warnings.catch_warnings():
        warnings.filterwarnings('error', '.*is a guess')
        assert_close(load(checkpoint, out_indices=out_indices)(images), model(images))
        assert_close(load(api.publish(tmp_path / 'swin.pth'), out_indices=out_indices)(images), model(images))


@pytest.mark.parametrize(('toolbox', 'out_indices', 'rule'), [('mmdet', (3,), 'pad'), ('mmpretrain', (0, 3), 'fit')])
def test_a_file_that_lost_its_metadata_asks_for_small_maps(load, toolbox, out_indices, rule):
    """The two toolboxes' tensors and keys are the same, so nothing in such a file tells them apart."""
    model, images = toolbox_swin(toolbox, out_indices), torch.randn(1, 3, 224, 224)
    with pytest.warns(UserWarning, match=f'is a guess.*small_maps={rule!r} if it was {toolbox}'):
        load(dict(model.state_dict()), out_indices=out_indices)
    with warnings.catch_warnings():
        warnings.filterwarnings('error', '.*is a guess')
        assert_close(load(dict(model.state_dict()), out_indices=out_indices, small_maps=rule)(images), model(images))


@pytest.mark.parametrize(
    ('library', 'build', 'message'),
    [
        ('timm.models', lambda models: models.SwinTransformerV2(**SHAPE), 'Swin V2'),
        ('torchvision.models', lambda models: models.swin_v2_t(), 'Swin V2'),
        (
            'mmpretrain.models',
            lambda models: models.SwinTransformerV2(dict(ARCH, extra_norm_every_n_blocks=0)),
            'Swin V2',
        ),
        ('transformers', lambda models: models.Swinv2Model(models.Swinv2Config(**SHAPE)), 'Swin V2'),
        ('torchvision.models', lambda models: models.resnet18(), "no blocks in the key layout.*'conv1.weight'"),
        ('timm.models', lambda models: models.create_model('convnext_atto'), 'no blocks in the key layout'),
    ],
)
def test_other_models_are_refused_by_name(load, library, build, message):
    with pytest.raises(CheckpointError, match=message):
        load(build(pytest.importorskip(library)).state_dict())
