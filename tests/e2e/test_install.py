"""Installing the package, and what `mmgvt doctor` says of an installation."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distribution

import pytest
import torch
from helpers import ROOT
from toolbox import mmgvt, script, search_path

from mmgvt.api.doctor import known_faults


@pytest.mark.slow
def test_with_no_compiler_it_installs_and_uses_plain_torch(tmp_path):
    source = tmp_path / 'source'
    for folder in 'mmgvt', 'configs', 'tools':
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns('*.so'))
    for file in 'setup.py', 'pyproject.toml', 'README.md', 'model-index.yml':
        shutil.copy(ROOT / file, source)
    pip = sys.executable, '-m', 'pip', 'install', '--no-build-isolation', '--no-index', '--no-deps'
    script(*pip, '--target', tmp_path / 'site', source, CC='no-compiler', CXX='no-compiler')
    assert sorted(path.name.split('-')[0] for path in (tmp_path / 'site').iterdir()) == ['bin', 'mmgvt', 'mmgvt']
    (metadata,) = (tmp_path / 'site').glob('*.dist-info/METADATA')
    required = re.findall(r'^Requires-Dist: ([\w-]+)(?!.*extra ==)', metadata.read_text(), re.MULTILINE)
    assert required == ['simplejpeg', 'av']  # so installing replaces no torch, NumPy or toolbox
    check = (
        'import mmgvt, torch; from mmgvt.cli import main; x = torch.ones(1, 3, 32, 32); '
        'print("not built" in str(mmgvt.explain(mmgvt.GVT("mini"), x)), len(mmgvt.GVT("mini")(x))); '
        'main(["configs"])'
    )
    printed = script(sys.executable, '-c', check, cwd=tmp_path, PYTHONPATH=str(tmp_path / 'site'))
    assert f'True 4\nIn {tmp_path}/site/mmgvt/.mim/configs:' in printed and 'imagenet/gvt-nat-t_' in printed
    assert (tmp_path / 'site/mmgvt/py.typed').exists()
    (wheel,) = (tmp_path / 'site').glob('*.dist-info/WHEEL')
    assert f'Tag: py3-none-{re.sub("[-.]", "_", sysconfig.get_platform())}' in wheel.read_text()
    assert os.access(tmp_path / 'site/mmgvt/.mim/tools/dist_train.sh', os.X_OK)


@pytest.mark.integration
def test_mim_finds_the_tools_of_this_install():
    """mim takes the package's folder, or else the first line of top_level.txt, below the distribution's location."""
    installed = distribution('mmgvt')
    names = 'mmgvt', installed.read_text('top_level.txt').splitlines()[0]
    folder = next(path for path in map(installed.locate_file, names) if path.exists())
    assert (folder / '.mim/tools/train.py').is_file() and (folder / '.mim/model-index.yml').is_file()


@pytest.mark.integration
@pytest.mark.slow
def test_doctor_passes_this_stack(capsys):
    assert mmgvt('doctor') == 0
    assert "'auto' takes 'cpu'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ('versions', 'remedy'),
    [
        (dict(mmdet=(3, 3), mmcv=(2, 2, 0)), 'install mmcv 2.1'),
        (dict(mmseg=(1, 3)), 'word segmenter'),
        ({'mmengine': (0, 10), 'onedl-mmengine': (0, 10)}, 'share one folder'),
        (dict(mmengine=(0, 10), setuptools=(84,)), 'setuptools<81'),
        (dict(torch=(2, 1), numpy=(2, 2)), 'numpy<2'),
    ],
)
def test_doctor_knows_bad_combinations(versions, remedy):
    (fault,) = known_faults(lambda name: versions.get(name, ()))
    assert remedy in fault


@pytest.mark.integration
def test_opencv_cannot_shrink_torchs_thread_teams():
    assert ctypes.CDLL(torch._C.__file__).omp_get_dynamic() == 0


@pytest.mark.integration
@pytest.mark.slow
def test_doctor_names_an_opencv_that_cannot_load(tmp_path):
    (tmp_path / 'cv2.py').write_text('raise ImportError("libGL.so.1: cannot open shared object file")')
    environment = dict(os.environ, PYTHONPATH=search_path(tmp_path))
    for command, status, message in ('doctor', 1, 'opencv-python-headless'), ('train any.py', 2, '`mmgvt doctor` says'):
        done = subprocess.run(
            [sys.executable, '-m', 'mmgvt', *command.split()], env=environment, capture_output=True, text=True
        )
        assert (done.returncode, message in done.stdout + done.stderr) == (status, True), done.stderr
        assert 'Traceback' not in done.stderr


@pytest.mark.integration
@pytest.mark.slow
def test_it_imports_without_fcntl():
    script(sys.executable, '-c', 'import sys; sys.modules["fcntl"] = None; import mmgvt; mmgvt.GVTBackbone')


@pytest.mark.slow
def test_checking_data_needs_no_openmmlab(shapes):
    absent = 'import sys; sys.modules.update(dict.fromkeys(["mmengine", "mmcv", "cv2", "timm", "tqdm"]))'
    command = f'{absent}; from mmgvt.cli import main; sys.exit(main(["check", sys.argv[1]]))'
    assert 'detection data; 8 train, 3 val' in script(sys.executable, '-c', command, shapes[0])
