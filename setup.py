"""Build steps that pyproject.toml cannot state: the optional CPU kernels and the packaged configs."""

from __future__ import annotations

import os
import platform
import shutil
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.command.editable_wheel import editable_wheel

try:
    from setuptools.command.bdist_wheel import bdist_wheel
except ImportError:  # a setuptools before 70.1, with build isolation turned off
    from wheel.bdist_wheel import bdist_wheel

SOURCES = 'mmgvt/ops/cpu/csrc'
FLAGS = ['-std=c++17', '-O3', '-g0', '-ffp-contract=fast', '-fno-math-errno', '-fvisibility=hidden', '-pthread']
INSTRUCTION_SETS = {'portable': []}
if platform.machine() == 'x86_64':
    INSTRUCTION_SETS.update(avx2=['-mavx2', '-mfma'], avx512=['-mavx512f', '-mavx2', '-mfma'])


class BuildKernels(build_ext):
    """The kernels are plain shared libraries for ctypes: one build serves every Python and torch."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split('.')) + '.so'

    def build_extensions(self) -> None:
        """The libraries are compiled side by side, each as one file that includes all sources, which saves time."""
        os.makedirs(self.build_temp, exist_ok=True)
        for extension in self.extensions:
            whole = Path(self.build_temp, f'{extension.name}.cpp')
            whole.write_text(''.join(f'#include "{Path(source).name}"\n' for source in extension.sources))
            extension.sources, extension.include_dirs = [str(whole)], [SOURCES]
        self.parallel = True
        super().build_extensions()


class BuildWithConfigs(build_py):
    """Put the configs, tools and model index where mim and our own commands look for them."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return self._link()
        target = os.path.join(self.build_lib, 'mmgvt', '.mim')
        shutil.rmtree(target, ignore_errors=True)
        for folder in ('configs', 'tools'):
            shutil.copytree(folder, os.path.join(target, folder), ignore=shutil.ignore_patterns('__pycache__'))
        shutil.copy('model-index.yml', target)

    def _link(self) -> None:
        os.makedirs('mmgvt/.mim', exist_ok=True)
        for name in ('configs', 'tools', 'model-index.yml'):
            if not os.path.lexists(f'mmgvt/.mim/{name}'):
                os.symlink(f'../../{name}', f'mmgvt/.mim/{name}')


class EditableForMim(editable_wheel):
    """mim joins site-packages with the first line of top_level.txt, so only an absolute path leads it to a checkout."""

    def _ensure_dist_info(self) -> None:
        super()._ensure_dist_info()
        Path(self.dist_info_dir, 'top_level.txt').write_text(f'{Path("mmgvt").resolve()}\nmmgvt\n', encoding='utf-8')


class WheelForEveryPython(bdist_wheel):
    """Tags the wheel py3-none-PLATFORM, since the kernels do not use Python's C interface."""

    def get_tag(self) -> tuple[str, str, str]:
        return 'py3', 'none', super().get_tag()[2]


setup(
    cmdclass={
        'bdist_wheel': WheelForEveryPython,
        'build_ext': BuildKernels,
        'build_py': BuildWithConfigs,
        'editable_wheel': EditableForMim,
    },
    ext_modules=[
        Extension(
            f'mmgvt.ops.cpu.libkernels_{name}',
            sources=sorted(glob(f'{SOURCES}/*.cpp')),
            depends=sorted(glob(f'{SOURCES}/*.h')),
            extra_compile_args=FLAGS + flags,
            extra_link_args=['-pthread'],
            language='c++',
            optional=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
)
