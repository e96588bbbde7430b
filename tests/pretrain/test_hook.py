"""`InheritHook` under mmengine's own `Runner`, and when it reuses the weights that a work folder holds."""

import shutil
from collections import UserList
from pathlib import Path

import numpy as np
import pytest
import torch
from exports import noise, save
from helpers import SMALL
from mmengine.config import Config
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, MODELS, TRANSFORMS
from mmengine.runner import Runner
from toolbox import forget_managers

from mmgvt.errors import InputError
from mmgvt.pretrain import hook, warm_start
from mmgvt.pretrain.crops import read_rgb
from mmgvt.pretrain.distiller import GVTDistiller
from mmgvt.pretrain.inherit import fit

pytestmark = pytest.mark.integration
ARCH = dict(SMALL, depths=(1, 1, 1, 1))


@MODELS.register_module()
class OnlyABackbone(BaseModel):
    def __init__(self, backbone, data_preprocessor=None):
        super().__init__()
        self.backbone = MODELS.build(backbone)

    def train_step(self, data, optim_wrapper):
        return {}

    def forward(self):
        raise NotImplementedError


@DATASETS.register_module()
class ImagesInMemory(UserList):
    """A dataset that does not name its files."""

    def __init__(self, data_root, pipeline):
        super().__init__(dict(inputs=read_rgb(path)) for path in sorted(Path(data_root).glob('train/*')))


@TRANSFORMS.register_module()
class RandomWidth:
    def __call__(self, results):
        return dict(inputs=results['inputs'].repeat(1, 1, np.random.randint(1, 1000))[..., ::4])


@pytest.fixture(autouse=True)
def project(donor, tmp_path, monkeypatch):
    """The current folder holds `images` and `donor.pth`, and a fit takes few crops."""
    monkeypatch.setattr(fit, 'TOKENS_PER_STAGE', (64, 16, 4, 1))
    monkeypatch.setattr(fit, '_MIN_CROPS', 4)
    for number, name in enumerate(['train/0', 'train/1', 'train/2', 'val/3']):
        save(tmp_path / f'project/images/{name}.png', noise(np.random.default_rng(number)))
    shutil.copy(donor, tmp_path / 'project/donor.pth')
    monkeypatch.chdir(tmp_path / 'project')


@pytest.fixture
def fits(monkeypatch):
    """Grows by one for each least-squares fit."""
    calls, inherit = [], GVTDistiller.inherit
    monkeypatch.setattr(GVTDistiller, 'inherit', lambda *arguments: calls.append(inherit(*arguments)))
    return calls


def starting_weights(work_dir='run', options=None, with_hook=True):
    init_cfg = dict(type='Inherit', donor=str(Path('donor.pth').absolute()), steps=0, size=32)
    pipeline = [dict(type='LoadSquareCrop', size=32, augment=False)]
    dataset = dict(type='UnlabelledImages', data_root=str(Path('images').absolute()), pipeline=pipeline)
    settings = dict(
        work_dir=work_dir,
        model=dict(type='OnlyABackbone', backbone=dict(type='GVTBackbone', arch=ARCH, init_cfg=init_cfg)),
        train_dataloader=dict(dataset=dataset, batch_size=1, sampler=dict(type='InfiniteSampler')),
        train_cfg=dict(by_epoch=False, max_iters=1),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.0)),
        default_hooks=dict(checkpoint=None, logger=None),
        randomness=dict(seed=0),
    )
    cfg = Config(settings)
    cfg.merge_from_dict(options or {})
    if with_hook:
        cfg.default_hooks.inherit = dict(type='InheritHook')
    forget_managers()
    return torch.nn.utils.parameters_to_vector(Runner.from_cfg(cfg).train().backbone.parameters())


def replace_an_image():
    shutil.copy('images/val/3.png', 'images/train/1.png')


def replace_the_donor():
    torch.save({key: 2 * tensor for key, tensor in torch.load('donor.pth').items()}, 'donor.pth')


def stop_after_one_step(monkeypatch, options):
    def rate(full_rate, step, steps, usual=warm_start.warm_start_rate):
        if step:
            raise KeyboardInterrupt
        return usual(full_rate, step, steps)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(warm_start, 'SECONDS_BETWEEN_SAVES', -1)
        patch.setattr(warm_start, 'warm_start_rate', rate)
        starting_weights(options=options)


@pytest.mark.parametrize(
    ('edit', 'common', 'changed'),
    [
        (replace_an_image, {}, {}),
        (replace_an_image, {'train_dataloader.dataset.type': 'ImagesInMemory'}, {}),
        (replace_the_donor, {}, {}),
        (None, {}, {'train_dataloader.dataset.pipeline.0.size': 64}),
        (None, {}, {'randomness.seed': 1}),
        (None, {}, {'model.backbone.init_cfg.steps': 1}),
        (None, {}, {'data_preprocessor': dict(mean=[100.0], std=[50.0])}),
    ],
    ids=['image', 'image in memory', 'donor', 'pipeline', 'seed', 'steps', 'normalisation'],
)
def test_after_a_change_a_used_folder_gives_the_weights_of_a_new_one(edit, common, changed):
    before = starting_weights(options=common)
    if edit:
        edit()
    after = starting_weights(options={**common, **changed})
    assert torch.equal(after, starting_weights('new', {**common, **changed})) and not torch.equal(after, before)


def test_a_half_done_warm_start_is_not_continued_on_other_images(monkeypatch):
    options = {'model.backbone.init_cfg.steps': 2}
    stop_after_one_step(monkeypatch, options)
    replace_an_image()
    assert torch.equal(starting_weights(options=options), starting_weights('new', options))


def test_a_moved_project_continues_its_warm_start_and_reuses_its_weights(fits, tmp_path, monkeypatch):
    options = {'model.backbone.init_cfg.steps': 2}
    stop_after_one_step(monkeypatch, options)
    monkeypatch.chdir(Path.cwd().rename(tmp_path / 'moved'))
    finished = starting_weights(options=options)
    monkeypatch.chdir(Path.cwd().rename(tmp_path / 'moved again'))
    assert torch.equal(starting_weights(options={**options, 'train_cfg.max_iters': 2}), finished) and len(fits) == 1


def test_a_run_without_a_seed_finds_its_plan_again_though_its_pipeline_resizes_at_random(fits, monkeypatch):
    monkeypatch.setattr(hook, '_MIN_STEPS', 1)
    monkeypatch.setattr(hook, 'run_warm_start', lambda model, crops, steps, *_: fits.append(steps))
    pipeline = [dict(type='LoadSquareCrop', size=32, augment=False), dict(type='RandomWidth')]
    options = {'randomness.seed': None, 'train_dataloader.dataset.pipeline': pipeline, 'train_cfg.max_iters': 40}
    for _ in range(3):
        starting_weights(options={**options, 'model.backbone.init_cfg.steps': None})
    assert len(fits) == 1
    starting_weights(options={**options, 'model.backbone.init_cfg.steps': None, 'train_cfg.max_iters': 80})
    assert fits[1] == pytest.approx(2 * fits[0], abs=1) and fits[0] > 10


def test_with_the_hook_turned_off_the_backbone_does_not_stay_random():
    with pytest.raises(InputError, match='Inherit'):
        starting_weights(with_hook=False)
