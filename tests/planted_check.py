"""The self-test's process, with the CPU for its GPU and the fault that $PLANTED names."""

import os
import sys
import time
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / 'benchmarks'))

from gpu_model import interpreter

from mmgvt.analysis import kernel_check
from mmgvt.ops.triton import launch

PLANTED = os.environ['PLANTED']
start = launch.start


def planted_start(kernel, programs, resources, arguments):
    name = kernel.__name__
    if PLANTED == 'no compiler':
        raise RuntimeError('Failed to find C compiler.\nPlease specify via CC environment variable.')
    if name == 'attention_forward':
        if PLANTED == 'killed':
            os.kill(os.getpid(), 9)
        if PLANTED == 'full':
            raise torch.cuda.OutOfMemoryError('CUDA out of memory')
        if PLANTED == 'hangs':
            time.sleep(1000)
    start(kernel, programs, resources, arguments)
    if PLANTED == 'wrong' and name == 'attention_query_grads':
        arguments['DBIAS'] *= 1.05
    if PLANTED == 'wrong scalars' and name == 'weight_grads':
        arguments['DSTAR_SCALE'] *= 1.05
    if PLANTED == 'nan' and name == 'attention_forward':
        arguments['OUT'][-1, 0] = torch.nan


with Path(os.environ['TORCH_HOME'], 'processes').open('a') as log:
    log.write(f'{sys.argv[1]}\n')
print('Some library writes this, with no end of line', end='')
interpreter.speed_up()
launch.start, torch.cuda.set_device = planted_start, lambda _: None
kernel_check.main(torch.device('cpu'))
