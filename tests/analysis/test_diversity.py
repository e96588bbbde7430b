import itertools
import json

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, small

from mmgvt.analysis import diversity
from mmgvt.cli import main


def test_equation_13():
    features = torch.randn(2, 6, 4, 5) + 0.5
    pairs = itertools.combinations(features.flatten(2).unbind(1), 2)
    assert_close(diversity.diversity(features), torch.stack([1 - F.cosine_similarity(a, b) for a, b in pairs]).mean(0))
    features[:, :3] = features[:, :1]
    assert diversity.by_group(features, 2)[:, 1].abs().max() < 1e-9


def test_observing_finds_each_stage_and_gate():
    maps, gates = diversity.observe(small(), torch.randn(1, 3, 32, 32))
    assert [x.shape[1] for x in maps] == [32, 64, 128, 256]
    assert [gate.shape[1] for gate in gates] == [32, 32, 64, 128, 128, 256]


@pytest.mark.parametrize(('model', 'groups'), [('upernet_gvt-nat-pico_shapes', 4), ('nat-mini', 1)])
def test_the_command(shapes, tmp_path, model, groups):
    assert main(['diversity', model, str(shapes[0] / 'val2017'), '--size', '64', '--out', str(tmp_path)]) == 0
    result = json.loads((tmp_path / 'diversity.json').read_text())
    assert result['images'] == 3 and [len(stage['groups']) for stage in result['stages']] == [groups] * 4
    assert (tmp_path / 'feature_maps.png').exists() and (tmp_path / 'gates.png').exists() == (groups > 1)
