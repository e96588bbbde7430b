"""Times the host's share of a GPU training step, with no GPU: python benchmarks/gpu_host_time.py [--json FILE]

GVT-Tiny and mmdet's Swin-T keep their depths, and so all of their Python and autograd work, but are so narrow that
little arithmetic is left. torch's operators run on the CPU. GVT's Triton kernels take the real way to the driver, which
is a stub. So neither model is charged for a CUDA launch, of which Swin-T makes more. The target for
GVT-Tiny's training step is at most 0.7 of Swin-T's.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import statistics
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from mmdet.models.backbones import SwinTransformer
from torch import Tensor, nn
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from mmgvt import GVT, explain
from mmgvt.analysis.speed import hardware
from mmgvt.fusion.triton_blocks import TritonBlocks
from mmgvt.network import presets
from mmgvt.ops import backends
from mmgvt.utils.files import require_writable, write_text

PEER = 'mmdet-swin'
TOY = dict(embed_dims=16, num_heads=(1, 1, 1, 1), mlp_ratio=1)
IMAGES = (2, 3, 16, 16)
DROP_PATH = 0.1
WARM_UP_STEPS, STEPS_IN_A_TURN, TURNS = 2, 10, 15
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's options


class StubKernel(CompiledKernel):
    """A compiled kernel that is loaded already, and whose launcher does nothing."""

    def __init__(self) -> None:
        self.name, self.src, self.function, self.packed_metadata = 'stub', None, 0, None
        self.module, self._run = object(), lambda *arguments: None

    run = property(lambda self: self._run)  # as from Triton 3.5 on


def use_stub_driver() -> None:
    """Lets CPU tensors reach Triton's launcher, and stubs out its compiler and the CUDA driver."""
    backends._INTERPRETED = True
    target = GPUTarget('cuda', 90, 32)
    answers = dict(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    triton.runtime.driver.set_active(SimpleNamespace(**answers))
    triton.compiler.compile = lambda *_, **__: StubKernel()


def keep_freed_memory() -> None:
    """Keeps glibc from handing memory back, as CUDA's caching allocator does. A step would else pay for page faults."""
    for option in _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD:
        ctypes.CDLL(None).mallopt(option, 32 << 20)


def step_seconds(model: nn.Module, images: Tensor) -> float:
    """Measures this thread's processor time for a forward pass and, if the model is training, a backward pass."""
    start = time.thread_time()
    with torch.set_grad_enabled(model.training):
        maps = model(images)
    seconds = time.thread_time() - start
    if model.training:
        grads = [torch.ones_like(x) for x in maps]
        start = time.thread_time()
        torch.autograd.backward(maps, grads)
        seconds += time.thread_time() - start
        model.zero_grad()
    return seconds


def toy_models() -> dict[str, nn.Module]:
    """Builds GVT-Tiny and its peer, at their real depths and the toy's widths."""
    gvt = GVT({**presets.STATED['tiny'], **TOY}, drop_path_rate=DROP_PATH, backend='triton')
    paths = {path for stage in explain(gvt, torch.randn(IMAGES)).block_paths() for path in stage}
    if paths != {TritonBlocks.name}:
        raise RuntimeError(f'Not every block took the fused kernels: {paths}')
    return {'gvt': gvt, PEER: SwinTransformer(drop_path_rate=DROP_PATH, **TOY)}


def measure(training: bool) -> dict[str, float]:
    """Returns each model's median milliseconds. The models take turns, so that a slow spell affects all alike."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # the stub leaves the kernels' outputs uninitialised
    use_stub_driver()
    keep_freed_memory()
    models, images = toy_models(), torch.randn(IMAGES)
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(TURNS):
        for name, model in models.items():
            model.train(training)
            turn = [step_seconds(model, images) for _ in range(WARM_UP_STEPS + STEPS_IN_A_TURN)]
            seconds[name] += turn[WARM_UP_STEPS:]
    return {name: 1e3 * statistics.median(seconds[name]) for name in models}


def main(inference: bool, json_file: Path | None) -> None:
    require_writable([json_file] if json_file else [])
    times = measure(training=not inference)
    print(f'{hardware(torch.device("cpu"))}\n\n| Model | Host ms | Share of {PEER} |\n|---|--:|--:|')
    for name, ms in times.items():
        print(f'| {name} | {ms:.1f} | {ms / times[PEER]:.2f} |')
    if json_file:
        write_text(json_file, json.dumps(times))


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--inference', action='store_true', help='in place of a training step')
    parser.add_argument('--json', dest='json_file', type=Path, metavar='FILE')
    main(**vars(parser.parse_args()))
