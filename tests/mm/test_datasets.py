"""Models of grey and deep images, through training, testing, `Predictor` and the toolboxes' helpers."""

import shutil

import numpy as np
import pytest
from exports import save
from mmengine.config import Config
from PIL import Image
from toolbox import SHIPPED, mmgvt, small_config

from mmgvt import Predictor
from mmgvt.data import check_dataset
from mmgvt.data.io.model_input import ModelInput
from mmgvt.errors import InputError
from mmgvt.mm.annotations import listed_images
from mmgvt.mm.config import load_config
from mmgvt.mm.config.fitting import DataFolder
from mmgvt.mm.config.fitting.pixels import _statistics
from mmgvt.mm.config_nodes import dicts_in
from mmgvt.mm.datasets import LoadNormalizedImage, model_input_of, normalizer_of
from mmgvt.weights.manifest import FORMAT

pytestmark = pytest.mark.integration


def rewritten(source, target, convert):
    """Copies a data folder, with `convert` of each photo's brightness as a TIFF."""
    for path in list(shutil.copytree(source, target).rglob('*.jpg')):
        Image.fromarray(convert(np.array(Image.open(path).convert('L')))).save(path.with_suffix('.tif'))
        path.unlink()
    return target


@pytest.fixture(scope='module')
def grey_run(shapes, tmp_path_factory):
    root = tmp_path_factory.mktemp('grey')
    flags = '--data', rewritten(shapes[1], root / 'data', np.uint8), '--ignore-label', 0, '--iters', 1
    assert mmgvt('train', small_config('segmentor', root), *flags, '--work-dir', root / 'run') == 0
    return root / 'run'


def test_mmsegs_helpers_give_a_grey_model_the_input_of_predictor(grey_run, shapes, monkeypatch):
    from mmseg.apis import MMSegInferencer, inference_model, init_model
    from mmseg.models import SegDataPreProcessor

    inputs, forward = [], SegDataPreProcessor.forward
    monkeypatch.setattr(SegDataPreProcessor, 'forward', lambda *x: inputs.append(x[1]['inputs'][0]) or forward(*x))
    path, model = min(shapes[1].rglob('*.jpg')), (str(grey_run / 'segmentor.py'), str(grey_run / 'iter_1.pth'))
    Predictor(grey_run)(path)
    inferencer = MMSegInferencer(*model, device='cpu')
    for source in str(path), np.array(Image.open(path))[..., ::-1]:
        inferencer(source)
        inference_model(init_model(*model, device='cpu'), source)
    assert len(inputs) == 5 and all(len(each) == 1 and each.equal(inputs[0]) for each in inputs)


def test_test_refuses_other_depths(grey_run, shapes, trained, tmp_path, capsys):
    deep = rewritten(shapes[1], tmp_path / 'deep', lambda grey: grey * np.uint16(257))
    for model in [grey_run], trained('segmentor'):
        assert mmgvt('test', *model, '--data', deep, '--work-dir', tmp_path / 'out') == 2
        assert 'uint16' in capsys.readouterr().err


def test_a_published_file_keeps_the_record(grey_run, tmp_path):
    assert mmgvt('publish', grey_run, tmp_path / 'model.safetensors') == 0
    cfg = load_config(tmp_path / 'model.safetensors')
    assert model_input_of(cfg).to_dict() == ModelInput(1).to_dict()
    assert cfg.test_dataloader.dataset.pipeline[:2] == load_config(grey_run).test_dataloader.dataset.pipeline[:2]


@pytest.mark.parametrize('has_data', [True, False])
def test_a_run_without_a_record_gets_one(grey_run, tmp_path, has_data):
    cfg = Config.fromfile(grey_run / 'segmentor.py')
    for node in dicts_in(cfg):
        node.pop('model_input', None)
        node.update({'data_root': str(tmp_path)} if 'data_root' in node and not has_data else {})
    cfg.dump(tmp_path / 'old.py')
    model_input, grey = model_input_of(load_config(tmp_path / 'old.py')), np.arange(256, dtype=np.uint8)[None]
    assert model_input.dtype == ('uint8' if has_data else None) and model_input.convert(grey).shape == (1, 256, 1)
    for other in grey / 255, grey * np.uint16(257):
        with pytest.raises(InputError):
            model_input.convert(other)


def test_a_resumed_run_keeps_its_hold_out_and_its_statistics(tmp_path):
    def add_images(numbers, level):
        for number in numbers:
            pixels = np.random.default_rng(number).integers(0, level, (32, 32, 3), np.uint16)
            (tmp_path / f'data/{number % 2}').mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / f'data/{number % 2}/{number}.npy', pixels)

    def fit(earlier):
        folder = DataFolder(tmp_path / 'data', {})
        cfg = folder.adapt(folder.fit(config, earlier, is_fitted=False), tiles=True)
        for path, text in folder.annotations.items():
            save(path, text)
        return cfg, *(set(listed_images(cfg, f'{split}_dataloader')) for split in ('train', 'val'))

    config = load_config(SHIPPED['classifier'], dict(work_dir=str(tmp_path / 'run'), work_dir_format=FORMAT))
    add_images(range(4), 100)
    first, trained_on, held_out = fit(None)
    add_images(range(4, 40), 4000)
    assert held_out < fit(None)[1]  # it was held out only because a run needs one
    resumed, now_trained_on, now_held_out = fit(first)
    assert trained_on < now_trained_on and held_out < now_held_out
    before, after = normalizer_of(first), normalizer_of(resumed)
    assert (after.mean == before.mean).all() and after.model_input.value_range[1] > 3000
    assert len(resumed.test_pipeline) == len(first.test_pipeline)


def test_missing_values_enter_neither_the_statistics_nor_the_model(shapes, tmp_path):
    def with_holes(grey):
        heights = 8000 + grey / np.float32(255)
        heights[:4], heights[-9:] = np.nan, -9999
        return heights

    index = check_dataset(rewritten(shapes[1], tmp_path / 'data', with_holes), ignore_label=0)
    values = np.concatenate([np.array(Image.open(each.image))[4:-9].ravel() for each in index.splits['train']])
    found = _statistics(index)
    assert found == dict(mean=pytest.approx([values.mean(dtype=float)]), std=pytest.approx([values.std(dtype=float)]))
    image = LoadNormalizedImage(**found, model_input=index.model_input.to_dict()).read(index.splits['val'][0].image)
    assert not image[:4].any() and not image[-9:].any() and 0 < np.abs(image).max() < 10


@pytest.mark.parametrize('kind', ['detector', 'segmentor'])
def test_a_very_thin_image_is_predicted(trained, kind):
    predictor = Predictor(*trained(kind))
    for shape in (3, 3000, 3), (3000, 1, 3):
        result = predictor(np.zeros(shape, np.uint8))
        assert (result.height, result.width) == shape[:2]
