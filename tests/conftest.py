import functools
import os
import runpy
from contextlib import redirect_stderr, redirect_stdout
from importlib.util import find_spec
from io import StringIO

if 'PYTEST_XDIST_WORKER' in os.environ:
    os.environ.setdefault('OMP_NUM_THREADS', '2')  # enough to test threading, with several workers at once

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ['HF_HUB_OFFLINE'] = '1'  # tests download nothing
TESTS = os.path.dirname(__file__)
os.environ['PYTHONPATH'] = os.pathsep.join([TESTS, os.path.dirname(TESTS)])  # probes.py, sitecustomize.py, this mmgvt
runpy.run_path(os.path.join(TESTS, 'sitecustomize.py'))

if not torch.cuda.is_available():
    os.environ.setdefault('TRITON_INTERPRET', '1')  # before Triton is imported
    os.environ['CUDA_VISIBLE_DEVICES'] = '-1'  # a CPU build of torch is meant, even on a machine with cards
    if os.environ['TRITON_INTERPRET'] == '1' and find_spec('triton'):
        from gpu_model import interpreter

        interpreter.speed_up()

settings.register_profile(
    'quick', max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile('quick')


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope='session')
def shapes(tmp_path_factory):
    """A COCO-style and an ADE20K-style folder, each with 8 training and 3 validation pictures."""
    from mmgvt.data.synthetic import generate

    return generate(tmp_path_factory.mktemp('shapes'), train=8, val=3, side=64)


@pytest.fixture(scope='session')
def data(shapes, tmp_path_factory):
    """The --data arguments for each kind of model."""
    from toolbox import class_folders

    coco, ade = ('--data', shapes[0]), ('--data', shapes[1], '--ignore-label', 0)
    folders = '--data', class_folders(tmp_path_factory.mktemp('classes'))
    return dict(detector=coco, cascade=coco, segmentor=ade, classifier=folders)


@pytest.fixture(scope='session')
def donor(tmp_path_factory):
    """The file of a small Swin with random weights and a classifier of 1000 classes."""
    from helpers import shaken

    from mmgvt import GVT

    torch.manual_seed(0)
    arch = dict(embed_dims=16, depths=(1, 1, 1, 1), num_heads=(1, 1, 2, 2), mlp_ratio=2, stem='patch')
    state = shaken(GVT(arch, 'swin', groups=1, rescale=False, window_size=3)).state_dict()
    path = tmp_path_factory.mktemp('donor') / 'donor.pth'
    torch.save({**state, 'head.weight': torch.randn(1000, 128)}, path)
    return str(path)


@pytest.fixture(scope='session')
def trained(data, tmp_path_factory):
    """A function from a kind of model to its saved config and its checkpoint after four steps."""
    from toolbox import mmgvt, small_config

    @functools.lru_cache(maxsize=None)
    def train(kind):
        folder = tmp_path_factory.mktemp(kind)
        with redirect_stdout(printed := StringIO()), redirect_stderr(printed):  # or the first test to ask would read it
            status = mmgvt('train', small_config(kind, folder), *data[kind], '--iters', 4, '--work-dir', folder / 'run')
        assert status == 0, printed.getvalue()
        return folder / 'run' / f'{kind}.py', folder / 'run/iter_4.pth'

    return train


@pytest.fixture
def configure(tmp_path, trained):
    """The small segmentor, for 8 steps with a checkpoint after every second one."""
    import probes  # noqa: F401

    from mmgvt.mm.config import load_config, save_config

    def configure(name='run', kind='segmentor', workers=0, epochs=None, **settings):
        cfg = load_config(trained(kind)[0])
        cfg.custom_imports.imports = ['mmgvt', 'probes']
        cfg.work_dir = str(tmp_path / name)
        cfg.train_cfg.update(max_iters=8, val_interval=8)
        if epochs:
            cfg.train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=epochs, val_interval=epochs)
        cfg.param_scheduler = [dict(type='PolyLR', by_epoch=False, end=9)]
        cfg.default_hooks.checkpoint.update(interval=2, max_keep_ckpts=1)
        cfg.train_dataloader.num_workers = workers
        cfg.train_dataloader.dataset.pipeline.insert(0, dict(type='LogReads', path=str(tmp_path / f'{name}.reads')))
        cfg.merge_from_dict({key.replace('__', '.'): value for key, value in settings.items()})
        save_config(cfg, tmp_path / f'{name}.py')
        return tmp_path / f'{name}.py'

    return configure


@pytest.fixture
def interrupt(monkeypatch):
    import probes
    from toolbox import mmgvt

    def interrupt(config, step):
        def stop(runner):
            raise KeyboardInterrupt

        monkeypatch.setattr(probes.At, 'action', stop)
        assert mmgvt('train', config, '--cfg-options', f'custom_hooks.0.step={step}') == 130

    return interrupt


def pytest_collection_modifyitems(items):
    """Starts with the tests that take minutes, so that no worker is left alone with one at the end."""
    longest = 'test_every_shipped_probe_passes_unpatched', 'test_a_shipped_config_with_no_flag'
    items.sort(key=lambda item: not item.name.startswith(longest))


def pytest_generate_tests(metafunc):
    if 'each_build' in metafunc.fixturenames:
        from mmgvt.ops.cpu import library

        metafunc.parametrize('each_build', library.usable_builds(), indirect=True, ids=lambda path: path.stem)


@pytest.fixture
def each_build(request, monkeypatch):
    """Runs the test on each build of the CPU kernels that this processor has the instructions for."""
    from mmgvt.ops.cpu import library

    monkeypatch.setattr(library, '_current', library.Library(request.param))
