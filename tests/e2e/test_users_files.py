"""No command replaces a file that it did not write, reads its own outputs as data, or changes anything when refused."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from toolbox import mmgvt, small_config

from mmgvt.errors import InputError
from mmgvt.utils import files

pytestmark = pytest.mark.integration


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob('*')}


@given(st.lists(st.tuples(st.sampled_from(['we', 'user', 'delete']), st.sampled_from('ab')), max_size=12))
def test_only_what_we_wrote_last_is_replaced(tmp_path_factory, steps):
    folder, authors = tmp_path_factory.mktemp('out'), {}
    for number, (who, name) in enumerate(steps):
        path, text = folder / name, f'{who} {number}'
        if who == 'delete':
            path.unlink(missing_ok=True)
            authors.pop(name, None)
        elif who == 'we' and authors.get(name, 'we').startswith('user'):
            with pytest.raises(InputError, match='did not write it'):
                files.write_text(path, text)
        else:
            (files.write_text if who == 'we' else type(path).write_text)(path, text)
            authors[name] = text
        assert {path.name: path.read_text() for path in folder.glob('[ab]')} == authors


def test_links_folders_and_files_in_the_way(tmp_path):
    (tmp_path / 'link').symlink_to('nowhere')
    (tmp_path / 'folder').mkdir()
    (tmp_path / 'file').write_text('mine')
    for name in 'link', 'folder', 'file/below':
        with pytest.raises(InputError, match=name):
            files.write_text(tmp_path / name, 'ours')


@pytest.mark.parametrize('work', ['.', 'data', 'data/run'])
def test_the_work_folder_may_hold_the_data_or_lie_in_it(tmp_path, shapes, work):
    data, work = shutil.copytree(shapes[0], tmp_path / 'data'), tmp_path / work
    for split in 'train', 'val':
        (data / f'annotations/instances_{split}2017.json').rename(data / f'{split}.json')
    config = small_config('detector', tmp_path)
    config.write_text(f'{config.read_text()}\n# my own config\n')
    (tmp_path / '.lock').write_text('mine')
    before = contents(tmp_path)
    command = 'train', config, '--data', data, '--iters', 2, '--work-dir', work
    assert mmgvt(*command) == 0
    (saved,) = set(work.glob('detector*.py')) - {config}
    assert mmgvt('test', saved, work / 'iter_2.pth', '--show-dir', data / 'shown') == 0
    assert mmgvt(*command, '--resume') == 0
    assert before.items() <= contents(tmp_path).items()


def test_our_pictures_are_not_read_as_data(tmp_path, trained, data, capsys):
    folder = shutil.copytree(data['classifier'][1], tmp_path / 'data')
    assert mmgvt('predict', *trained('classifier'), folder / 'val', '--out', folder / 'train') == 0
    assert len(list(folder.glob('train/*/*.overlay.jpg'))) == 4
    assert mmgvt('check', folder) == 0
    assert '8 train, 4 val' in capsys.readouterr().out


@pytest.mark.parametrize(
    ('command', 'target'),
    [
        ('test {segmentor} --work-dir . --out .', 'validation_0003.png'),
        ('test {segmentor} --work-dir . --show-dir .', 'validation_0002.jpg.overlay.jpg'),
        ('test {detector} --work-dir . --out mine.pkl', 'mine.pkl'),
        ('predict {detector} {images} --out .', 'validation_0003.jpg.json'),
        ('predict {segmentor} {images} --out .', 'validation_0003.jpg.labels.png'),
        ('export {classifier} --size 32 --out mine.onnx', 'mine.onnx'),
        ('diversity nat-mini {images} --size 32 --out .', 'feature_maps.png'),
        ('benchmark --models gvt --rounds 1 --cases infer:1x32x32 --json mine.json', 'mine.json'),
        ('benchmark --models gvt --rounds 1 --cases infer:1x32x32 --plot mine.png', 'mine.png'),
    ],
)
def test_a_foreign_file_stops_a_command_and_our_own_does_not(
    tmp_path, trained, shapes, monkeypatch, capsys, command, target
):
    models = {kind: '{} {}'.format(*trained(kind)) for kind in ('segmentor', 'detector', 'classifier')}
    words = command.format(images=shapes[0] / 'val2017', **models).split()
    monkeypatch.chdir(tmp_path)
    (tmp_path / target).write_text('mine')
    assert mmgvt(*words) == 2
    assert f'{target} exists' in capsys.readouterr().err
    assert contents(tmp_path) == {tmp_path / target: b'mine'}
    if words[0] in ('test', 'predict'):  # the others are slow, and go through the same `files.output`
        (tmp_path / target).unlink()
        assert mmgvt(*words) == mmgvt(*words) == 0
        assert files.is_output(tmp_path / target)


def test_label_maps_of_one_stem_are_all_kept_and_equal_predicts(tmp_path, trained, shapes):
    config, checkpoint = trained('segmentor')
    rows = []
    for number, name in enumerate(['a/1.jpg', 'b/1.jpg', 'b/1.jpeg'], 1):
        (tmp_path / 'images' / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(shapes[1] / f'images/validation/validation_000{number}.jpg', tmp_path / 'images' / name)
        mask = shapes[1] / f'annotations/validation/validation_000{number}.png'
        rows.append(dict(img_path=str(tmp_path / 'images' / name), seg_map_path=str(mask)))
    (tmp_path / 'index.json').write_text(json.dumps(dict(metainfo={}, data_list=rows)))
    index = '--cfg-options', f'test_dataloader.dataset.ann_file={tmp_path}/index.json'
    assert mmgvt('test', config, checkpoint, '--work-dir', tmp_path, '--out', tmp_path / 'maps', *index) == 0
    assert mmgvt('predict', config, checkpoint, tmp_path / 'images', '--out', tmp_path / 'p') == 0
    for saved, image in ('a/1.png', 'a/1.jpg'), ('b/1.jpg.png', 'b/1.jpg'), ('b/1.jpeg.png', 'b/1.jpeg'):
        assert np.array_equal(Image.open(tmp_path / 'maps' / saved), Image.open(tmp_path / f'p/{image}.labels.png'))


def test_a_refused_resume_changes_nothing(tmp_path, data, shapes, capsys):
    config = small_config('segmentor', tmp_path, default_hooks__checkpoint__interval=80_000)
    work = tmp_path / 'run'
    command = 'train', config, '--work-dir', work
    assert mmgvt(*command, *data['segmentor'], '--iters', 4) == 0
    fewer = shutil.copytree(shapes[1], tmp_path / 'fewer')
    for path in list(fewer.rglob('training_0001.*')):
        path.unlink()
    before = contents(work)
    for flags, message in (
        ((*data['segmentor'], '--iters', 4, '--resume', work / 'iter_2.pth'), 'would replace later checkpoints'),
        (('--data', fewer, '--ignore-label', 0, '--iters', 40, '--resume'), 'another schedule'),
        ((*data['segmentor'], '--iters', 4, '--resume', '--cfg-options', 'model.backbone.groups=2'), 'groups=4'),
    ):
        assert mmgvt(*command, *flags) == 2
        assert message in capsys.readouterr().err
        assert contents(work) == before
    with pytest.raises(FileNotFoundError):  # the config's own data, which is not there
        mmgvt(*command, '--resume')
    with pytest.raises(ValueError, match='groups=5'):
        mmgvt(*command, *data['segmentor'], '--resume', '--cfg-options', 'model.backbone.groups=5')
    assert contents(work) == before


def test_another_trainers_pointer_file_is_kept(tmp_path, trained, capsys):
    (tmp_path / 'last_checkpoint').write_text('model_final.pth')
    assert mmgvt('train', trained('segmentor')[0], '--work-dir', tmp_path) == 2
    assert 'last_checkpoint, which mmgvt did not write' in capsys.readouterr().err


def test_a_folder_in_use_is_refused(tmp_path, trained, capsys):
    hold = f'import filelock; lock = filelock.FileLock("{tmp_path}/.mmgvt.lock"); lock.acquire(); input("held\\n")'
    config = trained('segmentor')[0]
    with subprocess.Popen([sys.executable, '-c', hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert mmgvt('train', config, '--work-dir', tmp_path) == 2
        other.kill()
    assert 'Another run is training' in capsys.readouterr().err
    assert mmgvt('train', config, '--work-dir', tmp_path) == 0
