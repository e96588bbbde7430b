from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from mmgvt import GVT
from mmgvt.ops import choices
from mmgvt.ops.cpu import library

ROOT = Path(__file__).parents[1]
KERNEL_DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'  # where the Triton kernels are tested
BLOCKS = ('nat', 'swin', 'caformer', 'biformer', 'stvit')
SMALL = dict(embed_dims=32, depths=(2, 1, 2, 1), num_heads=(1, 2, 2, 4), mlp_ratio=2)


def shaken(module, amount=0.1):
    """Moves every parameter off its start, where zeros and ones would hide mistakes."""
    with torch.no_grad():
        for parameter in module.parameters():
            fan_in = parameter.shape[1:].numel()
            parameter += torch.randn_like(parameter) * amount * min(1, 6 / fan_in**0.5)
    return module


def small(kind=GVT, **settings):
    if settings.get('block') == 'biformer':  # among many regions, rounding would now and then choose another
        settings.setdefault('regions', 3)
    return shaken(kind(**{'arch': SMALL, 'drop_path_rate': 0.0, **settings})).eval()


@contextmanager
def taking(*paths, never=()):
    """Fails unless the code in the block takes each of `paths`, and none of `never`."""
    with choices.recording() as made:
        yield
    taken = {choice.path for choice in made}
    assert taken >= set(paths) and not taken & set(never), made


@contextmanager
def counting_kernels():
    """Yields a counter of the C++ kernels that run in the block, in compiled code too."""
    calls, build = Counter(), library.current()
    call = build.call
    with mock.patch.object(build, 'call', lambda name, *arguments: calls.update([name]) or call(name, *arguments)):
        yield calls


def assert_close(found, wanted, tolerance=1e-4):
    """Relative to the size of each wanted tensor."""
    found, wanted = ([x] if torch.is_tensor(x) else list(x) for x in (found, wanted))
    assert len(found) == len(wanted)
    for a, b in zip(found, wanted):
        assert a.shape == b.shape
        assert (a.double() - b.double()).abs().max() <= tolerance * max(b.abs().max(), 0.01)


def with_gradients(function, inputs):
    """The outputs, then their gradients for `inputs` under a fixed random weighting."""
    outputs = function()
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    random = torch.Generator().manual_seed(1)
    weights = [torch.randn(out.shape, generator=random).to(out) for out in outputs]
    return [*(out.detach() for out in outputs), *torch.autograd.grad(outputs, list(inputs), weights)]
