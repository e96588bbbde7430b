"""Launches through Triton's real compiler and C launcher, onto a CUDA library that only counts the launches."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

FOLDER = Path(sys.argv[1])
CUDA = """
int launches;
int cuLaunchKernelEx() { return ++launches, 0; }
int cuCtxGetCurrent(void **context) { return *context = &launches, 0; }
"""
UNUSED = (
    'cuGetErrorString cuDeviceGet cuDevicePrimaryCtxRetain cuCtxSetCurrent cuFuncSetAttribute cuPointerGetAttribute'
)
source = CUDA + ''.join(f'int {name}() {{ return 1; }}\n' for name in UNUSED.split())
library = FOLDER / 'libcuda.so.1'
compiler = ['cc', '-shared', '-fPIC', '-Wl,-soname,libcuda.so.1', '-x', 'c', '-', '-o', library]
subprocess.run(compiler, input=source, text=True, check=True)
(FOLDER / 'libcuda.so').symlink_to(library)
os.environ.update(TRITON_LIBCUDA_PATH=str(FOLDER), TRITON_CACHE_DIR=str(FOLDER / 'cache'))

import torch  # noqa: E402
import triton  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.backends.nvidia.driver import CudaLauncher  # noqa: E402

from mmgvt import GVT  # noqa: E402
from mmgvt.ops import backends  # noqa: E402

cuda = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget('cuda', 90, 32),
        launcher_cls=CudaLauncher,
        utils=SimpleNamespace(
            load_binary=lambda *_: (1, 2, 0, 0, 1024), get_device_properties=lambda _: dict(max_shared_mem=227 << 10)
        ),
    )
)
backends._INTERPRETED = True  # which lets CPU tensors reach the launcher
stage = GVT(dict(embed_dims=64, depths=(1,) * 4, num_heads=(1,) * 4), out_indices=0, backend='triton').stages[0]
with torch.autocast('cpu', torch.float16):
    stage(torch.randn(2, 9, 11, 64)).sum().backward()
print(ctypes.c_int.in_dll(cuda, 'launches').value, 'launches')
