"""The command imports torch only when it needs it, and `import mmgvt` registers at once in every other program."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

from mmgvt.cli import COMMANDS

HEAVY = {'torch', 'mmengine', 'mmcv', 'mmdet', 'mmseg', 'mmpretrain', 'timm', 'matplotlib'}
MODULE = sys.executable, '-m', 'mmgvt'
SCRIPT = sys.executable, Path(sys.executable).with_name('mmgvt')  # as the installer wrote it
LISTED = 'Imported:'


def imported_by(folder, *command):
    """Runs a command to its end, and returns what it printed and the packages that it then had imported."""
    (folder / 'sitecustomize.py').write_text(
        f'import atexit, sys\natexit.register(lambda: print({LISTED!r}, *sys.modules))'
    )
    environment = dict(os.environ, PYTHONPATH=os.pathsep.join([str(folder), str(ROOT)]))
    done = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    printed, _, modules = done.stdout.rpartition(LISTED)
    return printed, {name.partition('.')[0] for name in modules.split()}


@pytest.mark.parametrize('start', [MODULE, SCRIPT, (sys.executable, '-u', '-X', 'utf8', '-m', 'mmgvt')])
def test_the_list_of_commands_imports_no_large_package(tmp_path, start):
    printed, packages = imported_by(tmp_path, *start, '--help')
    assert 'examine this installation' in printed and not packages & {*HEAVY, 'numpy'}


@pytest.mark.slow
@pytest.mark.parametrize('name', sorted(COMMANDS))
def test_a_commands_help_imports_no_torch(tmp_path, name):
    printed, packages = imported_by(tmp_path, *MODULE, name, '--help')
    assert f'usage: mmgvt {name}' in printed and not packages & HEAVY


def test_checking_and_drawing_data_imports_no_torch(tmp_path, shapes):
    printed, packages = imported_by(tmp_path, *SCRIPT, 'check', shapes[0], '--show-dir', tmp_path / 'drawn')
    assert '8 train, 3 val' in printed and any((tmp_path / 'drawn').iterdir()) and not packages & HEAVY


@pytest.mark.parametrize(
    ('file', 'arguments'),
    [('tool/__init__.py', '-m tool mmgvt'), ('tool/__init__.py', '-m tool -m mmgvt'), ('bin/mmgvt', 'bin/mmgvt')],
)
def test_no_other_program_is_taken_for_the_command(tmp_path, file, arguments):
    for path in 'tool/__main__.py', file:
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).touch()
    (tmp_path / 'torch.py').write_text('print("asked for torch"); raise ImportError')  # the real one takes seconds
    (tmp_path / file).write_text('import mmgvt')
    assert 'asked for torch' in imported_by(tmp_path, sys.executable, *arguments.split())[0]


REGISTERED = """
import timm
from mmengine.registry import HOOKS, MODELS, RUNNERS
print('GVTBackbone' in MODELS, 'GVTRunner' in RUNNERS, timm.is_model('gvt_tiny'), sorted(HOOKS.module_dict))
"""


@pytest.mark.slow
@pytest.mark.integration
def test_a_command_registers_all_that_a_plain_import_does(tmp_path):
    plain, _ = imported_by(tmp_path, sys.executable, '-c', f'import mmgvt{REGISTERED}')
    assert plain.startswith('True True True') and 'InheritHook' in plain
    (tmp_path / 'users_module.py').write_text(f'import sys; assert "timm" not in sys.modules{REGISTERED}sys.exit()')
    (tmp_path / 'config.py').write_text('custom_imports = dict(imports=["users_module"])')
    assert imported_by(tmp_path, *MODULE, 'train', 'config.py')[0] == plain
