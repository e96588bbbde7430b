"""A model with a GVTBackbone keeps the contract of torch's loader, and refuses what mmengine's only warns of."""

import copy

import pytest
import torch
from helpers import small
from mmengine.runner import load_checkpoint
from torch import nn

from mmgvt import GVTBackbone
from mmgvt.errors import CheckpointError

pytestmark = pytest.mark.integration
BACKBONE_TENSORS = dict(
    none={},
    one={'backbone.norm3.bias': torch.full((256,), 2.0)},
    block={'backbone.stages.0.blocks.0.norm1.bias': torch.ones(32)},
    resnet={'backbone.layer1.0.conv1.weight': torch.ones(4, 4, 3, 3)},
)


def classifier(**settings):
    return nn.ModuleDict(dict(backbone=small(GVTBackbone, **settings), head=nn.Linear(256, 2)))


def partial_state(kind):
    return {**nn.Linear(256, 2).state_dict(prefix='head.'), **BACKBONE_TENSORS[kind]}


@pytest.mark.parametrize('kind', BACKBONE_TENSORS)
def test_torch_loads_a_part_unless_strict(kind):
    model, state = classifier(), partial_state(kind)
    before = copy.deepcopy(model.state_dict())
    missing, unexpected = model.load_state_dict(state, strict=False)
    assert set(missing) == set(before) - set(state) and set(unexpected) == set(state) - set(before)
    assert all(torch.equal(tensor, state.get(key, before[key])) for key, tensor in model.state_dict().items())
    assert not model.backbone.is_loaded
    with pytest.raises(RuntimeError, match='Missing key'):
        model.load_state_dict(state)


@pytest.mark.parametrize('kind', BACKBONE_TENSORS)
def test_mmengine_refuses_a_file_without_a_whole_backbone(tmp_path, kind):
    model, source, path = copy.deepcopy(classifier()), classifier(), str(tmp_path / 'model.pth')
    torch.save(dict(state_dict=partial_state(kind)), path)
    with pytest.raises(CheckpointError, match='no tensor under|no blocks|Missing'):
        load_checkpoint(model, path)
    model.load_state_dict(partial_state(kind), strict=False)
    torch.save(dict(state_dict=source.state_dict()), path)
    load_checkpoint(model, path)  # the earlier mismatches are forgotten
    assert all(map(torch.equal, source.parameters(), model.parameters())) and model.backbone.is_loaded


def test_another_architecture_is_refused_only_if_its_tensors_are_loaded():
    model, state = classifier(), classifier(ffn_output_act=True).state_dict()
    with pytest.raises(CheckpointError, match='ffn_output_act'):
        model.load_state_dict(state, strict=False)
    for key in [key for key in state if key.startswith('backbone.')]:
        del state[key]
    model.load_state_dict(state, strict=False)
    assert torch.equal(model.head.weight, state['head.weight'])
