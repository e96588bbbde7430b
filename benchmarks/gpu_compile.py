"""Compiles the presets' kernels, with no GPU, and checks the machine code: python benchmarks/gpu_compile.py

It fails if a kernel spills, uses atomics, outgrows a GPU's shared memory, multiplies matrices without tensor cores,
or would be compiled again for another size of image.
"""

from __future__ import annotations

import argparse
import sys

import torch
from gpu_model import machine_code
from gpu_model.counting import CountingGPU
from gpu_model.pretend import pretending
from gpu_model.runtime import Runtime
from gpu_model.self_test import assume_self_test_passed
from gpu_model.triton_costs import Launch

from mmgvt import GVT
from mmgvt.network import presets

# Between them, every width of a group and every head size that a preset has, and each base block.
PRESETS = ['nat:tiny', 'swin:swin-tiny', 'swin:tiny', 'nat:tiny-2x48', 'nat:tiny-8x24', 'nat:nat-small', 'nat:nat-base']
PRESETS += ['caformer:mini-matched', 'caformer:tiny-matched', 'caformer:small-matched', 'biformer:tiny-matched']
PRESETS += ['stvit:tiny-matched']
_SIZE_NAMES = dict(WIDTH='width', D='head', OUTPUTS='outputs')
SHAPE, OTHER_SHAPES = (2, 3, 480, 640), [(1, 3, 97, 131), (16, 3, 224, 224), (3, 3, 20, 16)]


def launches_of(
    preset: str, dtype: torch.dtype, gpu: CountingGPU, stages: list[int], shape: tuple[int, ...] = SHAPE
) -> dict[str, tuple[Launch, int]]:
    """Returns one launch of each variant, with its FLOPs. Three blocks to a stage launch all that more would."""
    block, name = preset.split(':')
    fixed = dict(presets.for_block(block)[name], depths=(3, 3, 3, 3))
    fixed.pop('paper', None)
    arch = {key: fixed.pop(key) for key in list(fixed) if key not in ('block', 'groups', 'global_groups', 'rescale')}
    network, calls = GVT(arch, **{'block': block, **fixed}, out_indices=max(stages)).cuda(), []
    for train in True, False:
        calls += gpu.step(network, torch.empty(shape, device='cuda'), train, dtype).calls
    widths = [network.architecture.channels(stage) // network.architecture.grouping.groups for stage in stages]
    wanted = [call for call in calls if call.triton and call.triton.arguments.get('WIDTH', widths[0]) in widths]
    return {machine_code.variant(call.triton): (call.triton, call.flops) for call in wanted}


def check(architecture: int, names: list[str], dtypes: list[str], stages: list[int], kernels: str) -> list[str]:
    """Prints each kernel, and returns the faults."""
    launches: dict[str, tuple[Launch, int]] = {}
    faults = []
    with pretending(CountingGPU(Runtime(capability=divmod(architecture, 10)))) as gpu:
        assume_self_test_passed()
        for dtype in (getattr(torch, name) for name in dtypes):
            for preset in names:
                launches.update(launches_of(preset, dtype, gpu, stages))
                for shape in OTHER_SHAPES:
                    again = launches_of(preset, dtype, gpu, stages, shape).keys() - launches.keys()
                    faults += [f'{preset} at {shape} compiles again: {variant}' for variant in again]
    for launch, flops in (found for found in launches.values() if kernels in found[0].kernel.__name__):
        code, given = machine_code.compiled(launch, architecture), launch.arguments
        size = next(f'{name} {given[key]}' for key, name in _SIZE_NAMES.items() if key in given)
        print(
            f'sm_{architecture} {launch.kernel.__name__}, {size}: {code.registers} registers, {code.spilled_bytes} '
            f'spilled, {code.shared_bytes >> 10} KB shared, {code.whole.instructions} instructions, loops of '
            f'{[loop.instructions for loop in code.loops if loop.flops]}',
            flush=True,
        )
        faults += [f'{fault} ({size})' for fault in machine_code.faults(launch, code, architecture, flops > 0)]
    return faults


def main(names: list[str], architectures: list[int], dtypes: list[str], stages: list[int], kernels: str) -> int:
    faults = [fault for architecture in architectures for fault in check(architecture, names, dtypes, stages, kernels)]
    print('\n'.join([*faults, f'There are {len(faults)} faults']))
    return 1 if faults else 0


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--presets', dest='names', nargs='+', default=PRESETS, metavar='BLOCK:ARCH')
    parser.add_argument('--architectures', nargs='+', type=int, default=list(machine_code.SHARED_MEMORY))
    parser.add_argument('--dtypes', nargs='+', default=['bfloat16', 'float16'])
    parser.add_argument('--stages', nargs='+', type=int, default=[0, 1, 2, 3])
    parser.add_argument('--kernels', default='', help='only those with this in their names')
    sys.exit(main(**vars(parser.parse_args())))
