"""Checks that each direct launch hands the driver what Triton's own launcher would. The interpreter must be off."""

import sys
from pathlib import Path

import torch
import triton

sys.path.append(str(Path(__file__).parents[1] / 'benchmarks'))

from gpu_host_time import StubKernel, use_stub_driver

from mmgvt import GVT
from mmgvt.ops.triton import launch

received, compared = [], set()
bind, variants = launch.Kernel.bind, set()


def compile_stub(source, target, options):
    kernel = StubKernel()
    kernel.function = source.fn.__name__, source.signature, source.constants, source.attrs, options
    kernel._run = lambda *arguments: received.append(arguments)
    return kernel


def bind_both_ways(kernel, buffers, programs, **sizes):
    direct = bind(kernel, buffers, programs, **sizes)
    any_address = width % 8 != 0

    def compare(block):
        direct(block)
        kernel.start(buffers, programs, sizes, block)
        found, wanted = received[-2:]
        assert found[:4] == wanted[:4] and found[4][:3] == wanted[4][:3] and found[4][4] == wanted[4][4]
        assert list(found[9:]) == [x.data_ptr() if torch.is_tensor(x) else x for x in wanted[9:]]
        aligned, truly_aligned = ({index for index, hints in each[4][3].items() if hints} for each in (found, wanted))
        assert aligned <= truly_aligned if any_address else aligned == truly_aligned
        compared.add(kernel.function.__name__)
        variants.add(repr(found[4]))

    return compare


use_stub_driver()
triton.compiler.compile = compile_stub
launch.Kernel.bind = bind_both_ways
for width, settings in (
    (32, dict(layer_scale=0.5, dilations=(2, 1, 1, 1))),
    (18, dict(groups=3, global_groups=2)),
    (32, dict(block='swin', groups=1, rescale=False)),
    (32, dict(block='caformer')),
    (320, dict(block='swin', groups=1)),
):
    arch = dict(embed_dims=width, depths=(3, 1, 1, 1), num_heads=(5 if width > 256 else 1,) * 4, mlp_ratio=1.5)
    network = GVT(arch, **{'groups': 2, 'out_indices': 0, 'backend': 'triton', **settings})
    for dtype, size in (torch.float16, (1, 3, 20, 28)), (torch.bfloat16, (2, 3, 64, 64)), (torch.float16, (3, 3, 4, 4)):
        known = len(variants)
        with torch.autocast('cpu', dtype):
            network.train()(torch.randn(size))[0].sum().backward()
            with torch.no_grad():
                network.eval()(torch.randn(size))
    assert len(variants) == known, 'a new size of image needed a new variant'
print(*sorted(compared))
