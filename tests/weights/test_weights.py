import argparse
import os
import pickle
import tarfile

import numpy as np
import pytest
import torch
from helpers import ROOT, SMALL, assert_close, small

from mmgvt import GVT, load_weights
from mmgvt.cli import main
from mmgvt.errors import CheckpointError
from mmgvt.weights import read_checkpoint

pytestmark = pytest.mark.integration  # torch.load differs much between the two stacks


@pytest.fixture
def save(tmp_path):
    def save(content, **options):
        torch.save(content, tmp_path / 'weights.pth', **options)
        return tmp_path / 'weights.pth'

    return save


def prefixed(state, prefix):
    return {prefix + key: tensor for key, tensor in state.items()}


@pytest.mark.parametrize('wrapper', [None, 'model', 'state_dict'])
@pytest.mark.parametrize('prefix', ['', 'backbone.', 'module.', 'module.backbone.'])
def test_a_classifier_loads_whatever_its_wrapper(save, wrapper, prefix):
    source, target = small(out_indices=(3,)).state_dict(), GVT(SMALL)
    state = {**prefixed(source, prefix), 'head.fc.weight': torch.zeros(10, 256)}
    extras = dict(args=argparse.Namespace(lr=1), best=np.float64(0.5), palette=np.ones((2, 3), np.uint8))
    line = load_weights(target, save({wrapper: state, **extras} if wrapper else state), prefix='backbone.')
    assert all(torch.equal(target.state_dict()[key], tensor) for key, tensor in source.items())
    assert f'{len(source)} tensors from' in line and 'weights.pth' in line and 'norm0, norm1, norm2' in line
    assert '\n' not in line


@pytest.mark.parametrize('key', ['stages.2.blocks.1.ffn.fc1.weight', 'norm3.weight', 'norm0.bias', 'stem.conv1.weight'])
def test_a_missing_tensor_is_named_and_nothing_is_loaded(save, key):
    state, target = small().state_dict(), GVT(SMALL)
    del state[key]
    with pytest.raises(CheckpointError, match=f'Missing: {key}'):
        load_weights(target, save(state))
    assert not target.stages[0].blocks[0].gate.weight.any()


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        (lambda: torch.nn.Linear(2, 2).state_dict(), r"no blocks in the key layout.*first keys are \['weight'"),
        (
            lambda: dict(small(arch=dict(SMALL, depths=(2, 1, 3, 1))).state_dict()),
            'Unexpected: stages.2.blocks.2',
        ),
        (lambda: dict(small(groups=2).state_dict()), 'Wrong shape'),
        (lambda: small(ffn_output_act=True).state_dict(), 'ffn_output_act=True in the checkpoint, False here'),
        (lambda: {**small().state_dict(), 'norm3.bias': torch.full((256,), np.nan)}, 'NaN: norm3.bias'),
        (lambda: [1, 2], 'holds a list'),
    ],
)
def test_a_mismatch_is_an_error(save, content, message):
    with pytest.raises(CheckpointError, match=message):
        load_weights(GVT(SMALL), save(content()))


@pytest.mark.parametrize(
    'wrap',
    [
        lambda state: dict(teacher=state, epoch=3),
        lambda state: dict(ema=dict(shadow=state, updates=5), best_accuracy=torch.tensor(0.8)),
        lambda state: dict(model=dict(name='gvt', depth=4), weights=prefixed(state, '_orig_mod.')),
        lambda state: dict(params=state, optimizer=dict(state={0: dict(exp_avg=torch.ones(3))})),
        lambda state: dict(state_dict=dict(backbone=state, head=torch.nn.Linear(2, 2).state_dict())),
    ],
)
def test_a_wrapper_may_have_any_name(save, wrap):
    source, target = small(), GVT(SMALL)
    load_weights(target, save(wrap(source.state_dict())))
    assert all(map(torch.equal, source.parameters(), target.parameters()))


@pytest.mark.parametrize(('other', 'name'), [('student', 'teacher'), ('state_dict', 'state_dict_ema'), ('args', 'ema')])
def test_a_prefix_chooses_among_wrappers(save, other, name):
    source, target = small(small_maps='pad'), GVT(SMALL)
    path = save({other: {} if other == 'args' else small().state_dict(), name: source.state_dict()})
    load_weights(target, path, prefix=name)
    assert all(map(torch.equal, source.parameters(), target.parameters())) and target.small_maps == 'pad'
    if other == 'student':
        with pytest.raises(CheckpointError, match='several backbones.*student.*teacher'):
            load_weights(target, path)


def test_a_dict_that_holds_itself_is_no_obstacle(save):
    checkpoint = dict(weights=small().state_dict(), log={})
    checkpoint['log']['log'] = checkpoint['log']
    assert 'loaded' in load_weights(GVT(SMALL), save(checkpoint))


def test_two_backbones_need_a_prefix(save):
    student, target = small(), GVT(SMALL)
    path = save({**prefixed(small().state_dict(), 'teacher.'), **prefixed(student.state_dict(), 'student.')})
    with pytest.raises(CheckpointError, match='several backbones'):
        load_weights(target, path)
    load_weights(target, path, 'student')
    assert torch.equal(target.norm3.bias, student.norm3.bias)


def test_fewer_stages_take_a_whole_checkpoint(save):
    source, target, images = small(), GVT(SMALL, out_indices=(1,)).eval(), torch.randn(1, 3, 32, 32)
    load_weights(target, save(source.state_dict()))
    assert_close(target(images)[0], source(images)[1])


@pytest.mark.parametrize(('block', 'option', 'size'), [('nat', 'kernel_size', 11), ('swin', 'window_size', 12)])
def test_bias_tables_are_resampled(save, block, option, size):
    """A table that rises down its rows must still do so, and stay level across them."""
    source, target = small(block=block), GVT(SMALL, block, **{option: size})
    old, new = (network.stages[0].blocks[0].local_mixer.relative_position_bias_table for network in (source, target))
    ramp = torch.linspace(-1, 1, 13)[:, None].expand(13, 13)
    old.data.copy_(ramp if block == 'nat' else ramp.reshape(-1, 1))
    assert '6 bias tables resampled' in load_weights(target, save(source.state_dict()))
    side = 2 * size - 1
    assert_close(
        new[0] if block == 'nat' else new[:, 0].view(side, side),
        torch.linspace(-1, 1, side)[:, None].expand(side, side),
        0.05,
    )


@pytest.mark.parametrize('channels', [1, 2, 4, 5])
def test_the_stem_is_adapted_so_that_grey_looks_the_same(save, channels):
    source, target = small(), GVT(SMALL, in_channels=channels).eval()
    assert f'from 3 to {channels} channels' in load_weights(target, save(source.state_dict()))
    grey = torch.randn(1, 1, 32, 32)
    assert_close(target(grey.expand(-1, channels, -1, -1)), source(grey.expand(-1, 3, -1, -1)))


@pytest.mark.parametrize('zipped', [True, False])
def test_a_foreign_object_is_refused_with_nothing_run(save, tmp_path, zipped):
    class Intruder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'ran'),)

    path = save({'state_dict': small().state_dict(), 'meta': Intruder()}, _use_new_zipfile_serialization=zipped)
    with pytest.raises(CheckpointError, match='mkdir.*nothing was run'):
        read_checkpoint(path)
    path.write_bytes(pickle.dumps(Intruder()))
    with pytest.raises(CheckpointError, match='nothing was run'):
        read_checkpoint(path)
    assert not (tmp_path / 'ran').exists()


def test_formats_that_bypass_the_unpickler_are_refused(save, tmp_path):
    torch.jit.trace(torch.nn.ReLU(), torch.zeros(1)).save(str(tmp_path / 'script.pt'))
    with tarfile.open(tmp_path / 'old.pth', 'w') as archive:
        archive.add(save({}), 'pickle')
    for name in 'script.pt', 'old.pth':
        with pytest.raises(CheckpointError, match='not a torch or safetensors checkpoint'):
            read_checkpoint(tmp_path / name)
    with pytest.raises(CheckpointError, match='nothing was run'):
        read_checkpoint(save({'x': np.array([None])}))


@pytest.mark.parametrize('kind', ['zip', 'legacy', 'safetensors'])
@pytest.mark.parametrize('share', [0, 0.0001, 0.01, 0.5, 0.999])
def test_a_truncated_file_is_named_as_such(save, kind, share):
    path = save(small().state_dict(), _use_new_zipfile_serialization=kind != 'legacy')
    if kind == 'safetensors':
        main(['publish', str(path)])
        path = path.with_suffix('.safetensors')
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(CheckpointError, match='truncated'):
        read_checkpoint(path)


def test_published_weights_know_their_architecture(save, capsys):
    source, target = small(), GVT(SMALL)
    path = save({'state_dict': source.state_dict(), 'optimizer': {}, 'meta': {'cfg': '/home/secret'}})
    published = path.with_suffix('.safetensors')
    assert main(['publish', str(path)]) == 0
    assert b'secret' not in published.read_bytes()
    load_weights(target, published)
    assert all(map(torch.equal, source.parameters(), target.parameters()))
    with pytest.raises(CheckpointError, match="block='nat' in the checkpoint, 'swin' here"):
        load_weights(GVT(SMALL, 'swin'), published)
    assert main(['publish', str(path)]) == 2 and 'exists already' in capsys.readouterr().err


def test_a_newer_format_is_refused(save):
    state = small().state_dict()
    state._metadata['']['mmgvt']['format'] += 1
    with pytest.raises(CheckpointError, match='upgrade'):
        load_weights(GVT(SMALL), save(state))


def test_format_1_still_loads_and_computes_the_same():
    """Never regenerate this fixture: it stands for users' files. A new format adds a migration and a new fixture."""
    path = ROOT / 'tests/fixtures/format_1.pth'
    for name, case in read_checkpoint(path)['cases'].items():
        network = GVT(**case['settings']).eval()
        load_weights(network, path, prefix=name)
        assert_close(network(case['images']), case['maps'])
