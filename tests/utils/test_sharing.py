"""Nothing that is made to be shared holds a secret or a local path."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, SMALL
from mmengine.config import Config
from mmengine.registry import TRANSFORMS, VISBACKENDS
from mmengine.visualization import LocalVisBackend
from toolbox import mmgvt, small_config

from mmgvt import GVT, load_weights
from mmgvt.api.publish import publish
from mmgvt.pretrain.donor import Donor
from mmgvt.utils.sharing import public_metadata, public_name
from mmgvt.weights import read_checkpoint

URL = 'https://alice:SECRET@models.invalid/alice/swin.pth?token=SECRET#SECRET'


@VISBACKENDS.register_module()
class BackendWithAKey(LocalVisBackend):
    def __init__(self, save_dir, api_key):
        super().__init__(save_dir)


@TRANSFORMS.register_module()
class StepWithSettings:
    def __init__(self, **settings):
        pass

    def __call__(self, results):
        return results


def leaks(path, *folders):
    return [word for word in ('alice', 'SECRET', *map(str, folders)) if word.encode() in path.read_bytes()]


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """A function that makes every URL give the file that it is called with. Nothing is fetched."""
    monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'torch'))
    return lambda file: monkeypatch.setattr(torch.hub, 'download_url_to_file', lambda _, to: shutil.copy(file, to))


@pytest.mark.parametrize(
    ('source', 'name'),
    [
        (URL, 'swin.pth'),
        ('https://host.invalid/swin.pth;session=SECRET', 'swin.pth'),
        ('https://host.invalid/swin.pth%3Ftoken=SECRET', 'swin.pth'),
        ('https://host.invalid/get?path=/alice/SECRET.pth', 'a URL'),
        ('https://host.invalid/share/SECRET', 'a URL'),
        ('https://alice:SECRET@host.invalid', 'a URL'),
        ('s3://alice/swin.pth', 'swin.pth'),
        ('/home/alice/my data/', 'my data'),
        ('~alice/data', 'data'),
        ('~alice', '~'),
        ('/home/alice', '~'),
        (Path.home(), '~'),
        ('C:\\Users\\alice', '~'),
        ('C:\\Users\\alice\\swin.pth', 'swin.pth'),
        ('\\\\server\\alice\\swin.pth', 'swin.pth'),
        ('downloads/swin.pth?token=SECRET', 'swin.pth'),
        ('run#2/swin@2x.pth', 'swin@2x.pth'),
        ('hf-hub:timm/swin.ms_in1k@main', 'hf-hub:timm/swin.ms_in1k@main'),
    ],
)
def test_a_location_is_shared_by_its_last_part(source, name):
    assert public_name(source) == name


def test_settings_lose_their_secrets_and_keep_their_meaning():
    kept = dict(scale=(8, 8), keep_ratio=True, unit='m/s', classes=['/m/01g317', 'n/a', 'token'])
    private = dict(steps=[dict(file='~/alice/a.npy', api_key='SECRET', HF_TOKEN='SECRET')], table=Path('alice/b'))
    assert public_metadata({**kept, **private}) == dict(kept, steps=[dict(file='a.npy')], table='b')


def test_a_donors_credit_names_only_its_file(donor, downloads):
    downloads(donor)
    built = Donor(URL.replace('?token=SECRET', ''))
    assert built.credit == f'swin.pth ({built.identity})'


@pytest.mark.parametrize('source', ['C:\\Users\\alice\\swin.pth', 'swin.pth#token=SECRET', URL])
def test_publishing_cleans_what_a_checkpoint_recorded(tmp_path, source):
    network = GVT(SMALL)
    network.donor = f'{source} (swin with weights 0123abcd)'
    state = network.state_dict()
    state._metadata['stem'].update(source='/home/alice/stem.pth', password='SECRET')
    meta = dict(cfg="api_key = 'SECRET'", dataset_meta=dict(classes=['/m/01g317'], root='/home/alice'))
    torch.save(dict(state_dict=state, meta=meta), tmp_path / 'model.pth')
    published = publish(tmp_path / 'model.pth')
    assert leaks(published, tmp_path) == []
    assert 'made from swin.pth (swin with weights 0123abcd)' in load_weights(GVT(SMALL), published)
    assert read_checkpoint(published)['meta'] == dict(dataset_meta=dict(classes=['/m/01g317']))


@pytest.mark.integration
@pytest.mark.slow
def test_nothing_that_a_run_shares_holds_a_secret_or_a_path(tmp_path, data, downloads, capsys):
    onnx = pytest.importorskip('onnx')
    root, run = shutil.copytree(data['classifier'][1], tmp_path / 'alice/photos'), tmp_path / 'alice/run'
    torch.save(GVT(SMALL).state_dict(), tmp_path / 'weights.pth')
    downloads(tmp_path / 'weights.pth')
    backends = [dict(type='BackendWithAKey', api_key='SECRET')]
    config = small_config('classifier', tmp_path, visualizer__vis_backends=backends)
    assert mmgvt('train', config, '--data', root, '--iters', 1, '--work-dir', run, '--pretrained', URL) == 0
    assert f'in {root}' in capsys.readouterr().out  # the user's own terminal has the whole path
    report = (run / 'report.html').read_text()
    assert all(text in report for text in ('in photos<', 'backbone from swin.pth<', '>dark/0.png:'))
    assert leaks(run / 'report.html', tmp_path) == []

    assert mmgvt('train', run, '--resume') == 0
    assert 'resumed from iter_1.pth<' in (run / 'report.html').read_text()
    assert mmgvt('predict', run, root / 'val', '--out', run / 'out') == 0
    assert json.loads((run / 'out/dark/0.png.json').read_text())['image'] == '0.png'
    assert mmgvt('publish', run, run / 'model.safetensors') == 0
    cfg = Config.fromfile(run / 'classifier.py')
    step = dict(type='StepWithSettings', scale=2)
    cfg.test_dataloader.dataset.pipeline.insert(1, dict(step, table=str(root / 'a.npy'), access_token='SECRET'))
    cfg.dump(tmp_path / 'edited.py')
    assert mmgvt('export', tmp_path / 'edited.py', run / 'best.pth', '--size', 32) == 0
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(run / 'best.onnx').metadata_props}
    assert metadata['resize'][0] == dict(step, table='a.npy') and metadata['classes'] == ['dark', 'light']
    for name in 'report.html', 'history.json', 'out/dark/0.png.json', 'model.safetensors', 'best.onnx':
        assert leaks(run / name, tmp_path, ROOT) == [], name


@pytest.mark.integration
def test_validation_images_in_distant_folders_show_no_path(tmp_path, trained, shapes):
    rows = []
    for number, folder in enumerate(['alice/survey/north', 'south'], 1):
        (tmp_path / folder).mkdir(parents=True)
        image = shutil.copy(shapes[1] / f'images/validation/validation_000{number}.jpg', tmp_path / folder / '1.jpg')
        mask = shapes[1] / f'annotations/validation/validation_000{number}.png'
        rows.append(dict(img_path=str(image), seg_map_path=str(mask)))
    (tmp_path / 'index.json').write_text(json.dumps(dict(metainfo={}, data_list=rows)))
    index = '--cfg-options', f'val_dataloader.dataset.ann_file={tmp_path}/index.json'
    assert mmgvt('train', trained('segmentor')[0].parent, '--iters', 1, '--work-dir', tmp_path / 'run', *index) == 0
    report = (tmp_path / 'run/report.html').read_text()
    assert all(text in report for text in ('>north/1.jpg:', '>south/1.jpg:', 'loaded from best.pth<'))
    assert leaks(tmp_path / 'run/report.html', tmp_path) == []
