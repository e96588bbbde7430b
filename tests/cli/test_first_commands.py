"""Whatever an installation lacks, a command says what to install, with no traceback and nothing that is false."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT

from mmgvt import __version__
from mmgvt.cli import COMMANDS
from mmgvt.utils import device
from mmgvt.utils.remedies import import_problem

BROKEN_TORCH = 'raise OSError("libcudnn.so.9: cannot open shared object file")'
REQUIRED = {  # the arguments of each command that does not take just one
    **dict.fromkeys(['demo', 'configs', 'benchmark', 'doctor'], ''),
    **dict.fromkeys(['predict', 'diversity'], 'run images'),
    'inherit': '--images images --out out.pth',
    'distill': '--images images',
}


def run_with(folder, package, source, code):
    """Runs `code` in a Python where importing `package` runs `source`, or finds nothing if that is None."""
    (folder / 'sitecustomize.py').write_text(
        'from importlib.machinery import PathFinder\n'
        'find = PathFinder.find_spec\n'
        f'PathFinder.find_spec = lambda name, *rest: None if name == {package!r} else find(name, *rest)\n'
        if source is None
        else ''
    )
    if source is not None:
        (folder / f'{package}.py').write_text(source)
    environment = dict(os.environ, PYTHONPATH=os.pathsep.join([str(folder), str(ROOT)]))
    done = subprocess.run([sys.executable, '-c', code], cwd=folder, env=environment, capture_output=True, text=True)
    assert 'Traceback' not in done.stderr, done.stderr
    return done.returncode, done.stdout + done.stderr


def command(*words):
    return f'import sys; from mmgvt.cli import main; sys.exit(main({list(map(str, words))}))'


@pytest.mark.slow
@pytest.mark.parametrize(
    ('source', 'message'),
    [
        (None, 'torch is not installed. Remedy: pip install torch, or run `pip install -r requirements.txt`'),
        (BROKEN_TORCH, 'torch cannot be imported (OSError: libcudnn.so.9'),
        ('__version__ = "1.13.1+cu117"', "too old. Remedy: pip install 'torch>=2.1'"),
    ],
    ids=['missing', 'broken', 'old'],
)
def test_without_a_usable_torch_every_command_says_what_to_install(tmp_path, source, message):
    assert run_with(tmp_path, 'torch', source, command('--version')) == (0, f'{__version__}\n')
    status, printed = run_with(tmp_path, 'torch', source, command('--help'))
    assert status == 0 and 'examine this installation' in printed
    assert (message in ' '.join(printed.split())) == (source is None)  # --help does not import torch
    for name in sorted(set(COMMANDS) - {'check'}):
        status, printed = run_with(tmp_path, 'torch', source, command(name, *REQUIRED.get(name, 'run').split()))
        assert (status, message in printed) == (1 if name == 'doctor' else 2, True), printed
    in_python = 'try: from mmgvt import GVT\nexcept ImportError as error: print(error)'
    assert message in run_with(tmp_path, 'torch', source, in_python)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ('package', 'source', 'remedy'),
    [
        ('numpy', None, 'pip install numpy'),
        ('PIL', None, 'pip install pillow'),
        ('mmengine', None, 'pip install onedl-mmengine'),
        ('mmcv._ext', None, 'pip install ./mmcv_stand_in'),
        ('torchvision', 'raise RuntimeError("operator torchvision::nms does not exist")', 'does not match torch'),
        ('mmdet', 'assert False, "MMCV==2.2.0 is used but incompatible."', 'install mmcv 2.1'),
    ],
)
def test_training_says_which_package_is_missing_or_broken(tmp_path, shapes, package, source, remedy):
    train = command('train', 'mask-rcnn_gvt-nat-pico_shapes', '--data', shapes[0], '--iters', 1)
    status, printed = run_with(tmp_path, package, source, train)
    assert status == 2 and remedy in printed.splitlines()[-1], printed


def test_a_bug_in_the_users_module_is_not_blamed_on_the_installation(tmp_path, monkeypatch):
    (tmp_path / 'users_module.py').write_text('import torch\ntorch.nn.Conv2d(1, 1, 1, padding="wrong")')
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError) as raised:
        import users_module  # noqa: F401
    assert import_problem(raised.value) is None


@pytest.mark.parametrize(('cuda', 'remedy'), [('13.0', 'the 580 series'), (None, 'the one in requirements.txt')])
def test_a_gpu_that_torch_cannot_use_gets_its_remedy(tmp_path, monkeypatch, cuda, remedy):
    (tmp_path / 'nvidia0').touch()
    monkeypatch.setattr(device, 'DEVICE_FILES', tmp_path)
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: False)
    monkeypatch.setattr(torch.version, 'cuda', cuda)
    monkeypatch.delenv('CUDA_VISIBLE_DEVICES', raising=False)
    assert remedy in device.unusable_gpu_reason()
