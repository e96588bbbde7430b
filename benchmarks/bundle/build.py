"""Builds dist/bundle, which takes mmgvt to a GPU machine that has no network: `make bundle`.

The wheels are for Python 3.12 on x86-64 Linux. docs/install.md lists the packages that the machine must have.
"""

from __future__ import annotations

import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUNDLE = ROOT / 'dist' / 'bundle'
LIMIT_MB = 40
PYTHON_VERSION = '3.12'
PLATFORMS = ['manylinux2014_x86_64', *(f'manylinux_2_{glibc}_x86_64' for glibc in range(17, 29))]
# PyPI has only their sources. In an isolated build, which finds no torch, they give wheels of pure Python.
FROM_SOURCE = ('onedl-mmcv', 'onedl-mmdetection', 'onedl-mmsegmentation', 'onedl-mmpretrain')
SOURCES = ('mmgvt', 'mmcv_stand_in', 'configs', 'tools', 'setup.py', 'pyproject.toml', 'README.md', 'model-index.yml')
BUILD_PRODUCTS = shutil.ignore_patterns('__pycache__', 'build', '*.egg-info', '*.so', '.mim')


def requirements_in(path: Path) -> list[str]:
    """Returns the lines of a requirements file, without comments."""
    return list(filter(None, (line.partition('#')[0].strip() for line in path.read_text().splitlines())))


def copy_sources(destination: Path) -> None:
    """Copies what the wheels are built from. A build in the checkout would pack the leftovers of earlier builds."""
    destination.mkdir()
    for name in (*SOURCES, 'LICENSE'):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, destination / name, ignore=BUILD_PRODUCTS)
        else:
            shutil.copy(ROOT / name, destination)


def collect_wheels(wheels: Path, source: Path) -> None:
    """Downloads or builds the wheels of wheels.txt, and builds those of mmgvt and the stand-in for mmcv's operators."""

    def pip(command: str, *arguments: str | Path) -> None:
        if subprocess.run([sys.executable, '-m', 'pip', command, '--quiet', '--no-deps', *arguments]).returncode:
            sys.exit(f'pip {command} failed, so the bundle was not built.')

    pins = {line.partition('==')[0]: line for line in requirements_in(ROOT / 'requirements.txt')}
    downloads = [pins.get(name, name) for name in requirements_in(HERE / 'wheels.txt') if name not in FROM_SOURCE]
    target = [f'--python-version={PYTHON_VERSION}', *(f'--platform={name}' for name in PLATFORMS)]
    pip('download', '--dest', wheels, '--only-binary=:all:', *target, *downloads)
    pip('wheel', '--wheel-dir', wheels, *(pins[name] for name in FROM_SOURCE), source, source / 'mmcv_stand_in')


def main() -> None:
    if (sys.platform, platform.machine()) != ('linux', 'x86_64'):
        sys.exit("The bundle is for x86-64 Linux, and mmgvt's CPU kernels must be built on such a machine.")
    with tempfile.TemporaryDirectory() as temporary:
        staged, source = Path(temporary, 'bundle'), Path(temporary, 'source')
        copy_sources(source)
        collect_wheels(staged / 'wheels', source)
        shutil.copytree(HERE.parent, staged / 'benchmarks', ignore=shutil.ignore_patterns('bundle', 'study', '__py*'))
        for name in 'run.py', 'steps.py', 'machine.py', 'prepare.py':
            shutil.copy(HERE / name, staged)
        size = sum(path.stat().st_size for path in staged.rglob('*') if path.is_file()) / 1e6
        if size > LIMIT_MB:
            sys.exit(f'The bundle would take {size:.0f} MB, and its limit is {LIMIT_MB} MB.')
        for name in 'wheels', 'benchmarks':  # two versions of one wheel would stop the installation
            shutil.rmtree(BUNDLE / name, ignore_errors=True)
        shutil.copytree(staged, BUNDLE, dirs_exist_ok=True)
    count = len(list(BUNDLE.glob('wheels/*.whl')))
    print(f'{BUNDLE} has {count} wheels, and takes {size:.0f} MB. On the GPU machine: python3 bundle/run.py')


if __name__ == '__main__':
    main()
