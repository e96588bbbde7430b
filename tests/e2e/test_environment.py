"""The scripts that build and choose an environment."""

import os
import shutil
import subprocess
from importlib import metadata

import pytest
from helpers import ROOT


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\n{body}\n')
    path.chmod(0o755)
    return path


@pytest.fixture
def clone(tmp_path):
    """A copy of the scripts, and a `bin` folder that has the shell's tools but no Python, uv or conda."""
    for folder in 'envs', 'tools', 'mmcv_stand_in':
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for file in 'Makefile', 'requirements.txt', 'requirements-dev.txt', 'pyproject.toml', 'setup.py':
        shutil.copy(ROOT / file, tmp_path)
    (tmp_path / 'bin').mkdir()
    for name in 'bash', 'dirname', 'grep', 'make', 'rm', 'touch':
        (tmp_path / 'bin' / name).symlink_to(shutil.which(name))
    return tmp_path


def run(clone, command, **environment):
    environment['PATH'] = str(clone / 'bin')
    done = subprocess.run(command.split(), cwd=clone, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    ('command', 'remedy'),
    [
        ('make env', 'apt install python3-venv'),
        ('make env STACK=upstream', 'needs micromamba, mamba or conda'),
        ('make env STACK=cuda', 'Leave out STACK=cuda'),
        ('make env STACK=other', 'must be current or upstream'),
    ],
)
def test_make_says_what_is_missing(clone, command, remedy):
    program(clone / 'bin/python3', 'exit 1')  # as Debian's answers `-m pip` and `-m venv`
    status, printed = run(clone, command)
    assert status and remedy in printed


@pytest.mark.parametrize(('marker', 'kept'), [('conda-meta', False), ('pyvenv.cfg', True)])
def test_a_conda_environment_is_replaced_and_a_virtual_one_is_updated(clone, marker, kept):
    environment = program(clone / '.envs/current/bin/python', 'exit 0').parents[1]
    for name in marker, '.built', '.installed':
        (environment / name).touch()
    program(clone / 'bin/uv', 'echo "uv $1"; exit 1')
    _, printed = run(clone, 'make env')
    assert (environment / marker).exists() == kept
    assert ('uv pip' if kept else 'uv venv') in printed


@pytest.mark.parametrize(
    ('has_mmengine', 'python', 'chosen'),
    [(True, '', 'bin'), (False, '', '.envs/current/bin'), (True, 'other/python', 'other')],
)
def test_the_launcher_puts_the_environment_that_it_chooses_on_path(clone, has_mmengine, python, chosen):
    body = f'[ "$3" = mmengine ] && exit {int(not has_mmengine)}; [ "$1" = -c ] && exit; dirname "$0"; echo "$PATH"'
    for path in 'bin/python3', '.envs/current/bin/python', 'other/python':
        program(clone / path, body)
    status, printed = run(clone, 'bash tools/dist_train.sh config.py 2', PYTHON=python)
    folder, path = printed.splitlines()
    assert (status, (clone / folder).resolve()) == (0, clone / chosen)
    assert path.split(os.pathsep)[0] == str(clone / chosen)


def test_the_launcher_names_a_python_that_it_cannot_use(clone):
    program(clone / 'bin/python3', 'exit 1')
    assert 'python3 has no torch. Run `make env`' in run(clone, 'bash tools/dist_train.sh config.py 2')[1]
    assert run(clone, 'bash tools/dist_train.sh config.py 2', PYTHON='gone') == (2, 'PYTHON=gone is not a program\n')


def test_the_opencv_of_requirements_txt_needs_no_libgl():
    import cv2

    if not any(metadata.distributions(name='mmgvt-mmcv-stand-in')):
        pytest.skip('this environment was not built from requirements.txt')
    settings = dict(
        line.split(':', 1) for line in map(str.strip, cv2.getBuildInformation().splitlines()) if ':' in line
    )
    assert settings['GUI'].strip() == 'NONE'
