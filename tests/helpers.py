from pathlib import Path

import torch

from mmgvt import GVT

ROOT = Path(__file__).parents[1]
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
    return shaken(kind(**{'arch': SMALL, 'drop_path_rate': 0.0, **settings})).eval()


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
    weights = [torch.randn(out.shape, generator=random).to(out.dtype) for out in outputs]
    return [*(out.detach() for out in outputs), *torch.autograd.grad(outputs, list(inputs), weights)]
