"""--size, judged by the images that the toolboxes' own pipelines then make."""

import numpy as np
import pytest
from mmengine.dataset import Compose
from mmengine.registry import init_default_scope
from PIL import Image
from toolbox import SHIPPED

from mmgvt.errors import InputError
from mmgvt.mm.config import load_config
from mmgvt.mm.config.size import set_size, size_of
from mmgvt.mm.config_nodes import loads_labels, pipeline_of

pytestmark = pytest.mark.integration


def shapes_from(cfg, steps, path):
    init_default_scope(cfg.default_scope)
    steps = [dict(step) for step in steps if not loads_labels(step)]
    for step in steps:
        if step['type'] == 'TestTimeAug':
            step['transforms'] = [views for views in step['transforms'] if not loads_labels(views[0])]
        step.pop('cat_max_ratio', None)
    inputs = Compose(steps)(dict(img_path=str(path), img_id=0))['inputs']
    return sorted({tuple(each.shape[1:]) for each in (inputs if isinstance(inputs, list) else [inputs])})


@pytest.fixture(scope='module')
def photo(tmp_path_factory):
    path = tmp_path_factory.mktemp('photo') / 'photo.png'
    Image.fromarray(np.zeros((100, 150, 3), np.uint8)).save(path)
    return path


@pytest.mark.parametrize(
    'kind, tested, views, trained',
    [
        ('detector', (160, 240), [128, 160, 192], (90, 160)),
        ('segmentor', (160, 240), [80, 120, 160, 200, 240, 280], (80, 160)),
        ('classifier', (160, 160), None, (160, 160)),
    ],
)
def test_every_pipeline_follows_the_size(photo, kind, tested, views, trained):
    original = load_config(SHIPPED[kind])
    cfg = set_size(original, 160)
    assert size_of(cfg) == 160 != size_of(original) and set_size(cfg, 160).to_dict() == cfg.to_dict()
    for loader in cfg.val_dataloader, cfg.test_dataloader:
        assert shapes_from(cfg, pipeline_of(loader), photo) == [tested]
    assert not views or [min(shape) for shape in shapes_from(cfg, cfg.tta_pipeline, photo)] == views
    np.random.seed(0)
    sides = [min(shapes_from(cfg, pipeline_of(cfg.train_dataloader), photo)[0]) for _ in range(20)]
    assert trained[0] <= min(sides) and 0.9 * trained[1] < max(sides) <= trained[1]


def test_sliding_windows_and_padding_follow():
    model = set_size(load_config(f'{SHIPPED["segmentor"]}_slide'), 256).model
    assert model.test_cfg.crop_size == model.data_preprocessor.size == (256, 256) and model.test_cfg.stride == (
        170,
        170,
    )


def test_a_size_that_cannot_be_set_is_refused():
    cfg = load_config(SHIPPED['segmentor'])
    with pytest.raises(InputError, match='at least 32'):
        set_size(cfg, 8)
    del cfg.test_dataloader.dataset.pipeline[1]
    with pytest.raises(InputError, match='resizes to a fixed scale'):
        set_size(cfg, 64)
