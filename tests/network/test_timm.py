from importlib import import_module

import pytest
import torch
from helpers import SMALL, assert_close, shaken

from mmgvt import GVT, load_weights

timm = pytest.importorskip('timm')


def test_classifier(tmp_path):
    assert timm.list_models('gvt_*') == ['gvt_base', 'gvt_mini', 'gvt_small', 'gvt_tiny']
    assert timm.create_model('gvt_tiny')(torch.randn(1, 3, 32, 32)).shape == (1, 1000)
    model = shaken(timm.create_model('gvt_tiny', arch=SMALL, num_classes=5, in_chans=1)).eval()
    images = torch.randn(2, 1, 64, 48)
    assert_close(model.forward_intermediates(images)[0], model.forward_features(images))
    model.reset_classifier(0)
    assert model(images).shape == (2, model.num_features)

    torch.save(model.state_dict(), tmp_path / 'timm.pth')
    backbone = GVT(SMALL, in_channels=1).eval()
    load_weights(backbone, tmp_path / 'timm.pth')
    assert_close(backbone(images)[3], model.forward_features(images))


@pytest.mark.parametrize('indices', [(0, 1, 2, 3), (1, 2)])
def test_features_only(indices):
    model = timm.create_model('gvt_tiny', arch=SMALL, features_only=True, out_indices=indices, drop_path_rate=0)
    maps, info = model(torch.randn(2, 3, 64, 64)), model.feature_info
    assert [x.shape[1:3] for x in maps] == [(c, 64 // r) for c, r in zip(info.channels(), info.reduction())]
    assert info.reduction() == [4 << index for index in indices]
    sum(x.sum() for x in maps).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_layer_decay_groups_follow_the_blocks():
    model = timm.create_model('gvt_tiny', arch=SMALL)
    groups = import_module('timm.optim').create_optimizer_v2(model, 'adamw', 1.0, layer_decay=0.5).param_groups
    scale = {id(parameter): group['lr_scale'] for group in groups for parameter in group['params']}
    rates = [scale[id(parameter)] for parameter in model.parameters()]
    assert rates == sorted(rates) and len(set(rates)) >= 8


def test_pruned_and_hooked_models():
    images = torch.randn(1, 3, 64, 64)
    for arguments, channels in (dict(indices=[0, 1, 2]), 128), (dict(indices=1, prune_norm=True), 256):
        model = timm.create_model('gvt_mini', arch=SMALL)
        model.prune_intermediate_layers(**arguments)
        assert model(images).shape[1] == channels
    model = timm.create_model('gvt_mini', arch=SMALL, features_only=True, feature_cls='hook')
    assert [x.shape[1] for x in model(images)] == model.feature_info.channels() == [32, 64, 128, 256]
    timm.create_model('gvt_mini', arch=SMALL, features_only=True).set_grad_checkpointing()


def test_it_takes_timms_device_and_dtype():
    model = timm.create_model('gvt_mini', arch=SMALL, device='meta', dtype=torch.float64)
    model.reset_classifier(0)
    model.reset_classifier(2)
    assert {(x.device.type, x.dtype) for x in model.parameters()} == {('meta', torch.float64)}


def test_fx_takes_the_backbone_as_one_node():
    model, images = timm.create_model('gvt_mini', arch=SMALL).eval(), torch.randn(1, 3, 64, 64)
    extractor = import_module('timm.models._features_fx').create_feature_extractor(model, ['head.fc'])
    assert_close(extractor(images)['head.fc'], model(images))
