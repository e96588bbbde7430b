"""Times the host's share of a GPU training step, with no GPU: python benchmarks/gpu_host_time.py [--json FILE]

GVT-Tiny and mmdet's Swin-T keep their depths, and so all of their Python and autograd work, but are so narrow that
little arithmetic is left. torch's operators run on the CPU. GVT's Triton kernels take the real way to the driver, which
is a stub. So neither model is charged for a CUDA launch, of which Swin-T makes more.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections import Counter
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
from mmgvt.files import require_writable, write_text
from mmgvt.fusion.triton_blocks import TritonBlocks
from mmgvt.network import presets
from mmgvt.ops import backends

TOY = dict(embed_dims=16, num_heads=(1, 1, 1, 1), mlp_ratio=1)
IMAGES = (2, 3, 16, 16)
DROP_PATH = 0.1
WARM_UP_ROUNDS, ROUNDS = 5, 100


class StubKernel(CompiledKernel):
    """A compiled kernel that is loaded already, and whose launcher does nothing."""

    def __init__(self) -> None:
        self.name, self.src, self.function, self.packed_metadata = 'stub', None, 0, None
        self.module, self._run = object(), lambda *arguments: None


def use_stub_driver() -> None:
    """Lets CPU tensors reach Triton's launcher, and stubs out its compiler and the CUDA driver."""
    backends._INTERPRETED = True
    target = GPUTarget('cuda', 90, 32)
    answers = dict(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    triton.runtime.driver.set_active(SimpleNamespace(**answers))
    triton.compiler.compile = lambda *_, **__: StubKernel()


def step_seconds(model: nn.Module, images: Tensor) -> tuple[float, float]:
    """This thread's processor time for a forward pass, and for a backward pass."""
    start = time.thread_time()
    maps = model(images)
    forward = time.thread_time() - start
    grads = [torch.ones_like(x) for x in maps]
    start = time.thread_time()
    torch.autograd.backward(maps, grads)
    backward = time.thread_time() - start
    model.zero_grad()
    return forward, backward


def measure() -> dict[str, tuple[float, float]]:
    """Each model's median milliseconds in a whole step, and in its forward pass. The models take turns."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # the stub leaves the kernels' outputs uninitialised
    use_stub_driver()
    gvt = GVT({**presets.STATED['tiny'], **TOY}, drop_path_rate=DROP_PATH, backend='triton')
    models, images = {'gvt': gvt, 'mmdet-swin': SwinTransformer(drop_path_rate=DROP_PATH, **TOY)}, torch.randn(IMAGES)
    paths = Counter(path for stage in explain(gvt, images).block_paths() for path in stage)
    if set(paths) != {TritonBlocks.name}:
        raise RuntimeError(f'Not every block took the fused kernels: {paths}')
    rounds = [[step_seconds(model, images) for model in models.values()] for _ in range(WARM_UP_ROUNDS + ROUNDS)]
    return {
        name: (1e3 * statistics.median(map(sum, steps)), 1e3 * statistics.median(forward for forward, _ in steps))
        for name, steps in zip(models, zip(*rounds[WARM_UP_ROUNDS:]))
    }


def main(json_file: Path | None) -> None:
    require_writable([json_file] if json_file else [])
    times = measure()
    print(f'{hardware(torch.device("cpu"))}\n\n| Model | Step, ms | Its forward pass, ms |\n|---|--:|--:|')
    for name, (step, forward) in times.items():
        print(f'| {name} | {step:.1f} | {forward:.1f} |')
    print(f"\nGVT-Tiny takes {times['gvt'][0] / times['mmdet-swin'][0]:.2f} of Swin-T's time.")
    if json_file:
        write_text(json_file, json.dumps({name: step for name, (step, _) in times.items()}))


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--json', dest='json_file', type=Path, metavar='FILE')
    main(**vars(parser.parse_args()))
