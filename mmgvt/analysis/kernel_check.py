"""Tries the Triton kernels on a card: python -m mmgvt.analysis.kernel_check cuda:0 bfloat16

They pass if their errors against float32 are at most twice plain torch's own, and if they are faster. The last line of
the output is the verdict, in JSON. `mmgvt.ops.triton.verdict` runs this, and keeps what it says.
"""

from __future__ import annotations

import json
import sys
from typing import Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from ..fusion.triton_blocks import TritonBlocks
from ..fusion.triton_halves import TritonHalves
from ..network import GVT
from ..ops import choices
from ..ops.triton.verdict import INCONCLUSIVE, Verdict
from .speed import make_step, median_seconds

ALLOWED_ERROR = 2  # times plain torch's
_TIMED_STEPS = 5
_ARCH = dict(embed_dims=128, depths=(3, 3, 3, 3), num_heads=(2, 4, 8, 16), mlp_ratio=None)  # GVT-Tiny's widths


class Probe(NamedTuple):
    """One stage of a network, on (B, H, W) maps."""

    settings: dict
    stage: int
    size: tuple[int, int, int]


# Odd maps, maps that are smaller than a neighbourhood, and maps in which every token is near a border.
PROBES = (
    Probe(dict(arch=_ARCH), 0, (2, 37, 45)),
    Probe(dict(arch=_ARCH), 0, (3, 2, 3)),
    Probe(dict(arch=_ARCH), 1, (2, 19, 8)),
    Probe(dict(arch=_ARCH), 2, (2, 9, 13)),
    Probe(dict(arch=_ARCH), 3, (3, 7, 5)),
    Probe(dict(arch=_ARCH, block='swin'), 0, (2, 17, 23)),
    Probe(dict(arch=_ARCH, block='caformer'), 0, (2, 11, 9)),
)
TIMED = Probe(dict(arch='tiny'), 3, (2, 512, 512))  # here the size is that of images, which pass through every stage


class Error(NamedTuple):
    """Of one result against float32, each as a share of that result's length."""

    name: str
    of_kernels: float
    of_torch: float

    def ratio(self, dtype: torch.dtype) -> float:
        """No result can be asked to be closer than its type's rounding."""
        return self.of_kernels / max(self.of_torch, torch.finfo(dtype).eps)


def _network(probe: Probe, device: torch.device) -> GVT:
    """Its parameters are moved off their start, where zeros and ones would hide mistakes."""
    torch.manual_seed(0)
    network = GVT(**probe.settings, out_indices=probe.stage, drop_path_rate=0.2, init='small')
    with torch.no_grad():
        for weight in network.parameters():
            weight.add_(torch.randn_like(weight), alpha=min(0.1, 0.6 / weight.shape[1:].numel() ** 0.5))
    return network.to(device)


def _results(network: GVT, index: int, x: Tensor, backend: str, dtype: torch.dtype) -> dict[str, Tensor]:
    network.set_backend(backend)
    stage, inputs = network.stages[index], {'the input': x, **dict(network.stages[index].named_parameters())}
    autocast = torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32)
    with torch.no_grad(), autocast:
        inferred = stage.eval()(x)
    torch.manual_seed(1)  # for drop path
    with autocast:
        out = stage.train()(x)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out)
    grads = torch.autograd.grad(out, list(inputs.values()), weights)
    named = {f'the gradient of {name}': grad for name, grad in zip(inputs, grads)}
    return {'the output in inference': inferred, 'the output in training': out.detach(), **named}


def errors(probe: Probe, device: torch.device, dtype: torch.dtype) -> Iterator[Error]:
    """Of the outputs, and of every gradient."""
    network = _network(probe, device)
    x = torch.randn(*probe.size, network.out_channels[-1]).to(device).requires_grad_()
    wanted = _results(network, probe.stage, x, 'torch', torch.float32)
    plain = _results(network, probe.stage, x, 'torch', dtype)
    with choices.recording() as made:
        ours = _results(network, probe.stage, x, 'triton', dtype)
    if not any(choice.path in (TritonBlocks.name, TritonHalves.name) for choice in made):
        raise RuntimeError(f'The fused kernels did not run: {made}')
    where = f'{probe.settings.get("block", "nat")} stage {probe.stage + 1} on {probe.size}'
    for name, exact in wanted.items():
        length = exact.norm().clamp(min=torch.finfo(exact.dtype).tiny)
        yield Error(f'{name} ({where})', *(float((found[name] - exact).norm() / length) for found in (ours, plain)))


def _speed(timed: Probe, device: torch.device, dtype: torch.dtype) -> float:
    """Of a training step with the kernels, where plain torch has 1."""
    images = torch.randn(timed.size[0], 3, *timed.size[1:]).to(device)
    networks = {backend: _network(timed, device).set_backend(backend) for backend in ('torch', 'triton')}
    steps = {backend: make_step(network, images, True, dtype) for backend, network in networks.items()}
    seconds = median_seconds(steps, device, _TIMED_STEPS)
    return seconds['torch'] / seconds['triton']


def check(device: torch.device, dtype: torch.dtype, probes: Sequence[Probe] = PROBES, timed: Probe = TIMED) -> Verdict:
    """Parity, and then speed."""
    worst = 0.0
    for probe in probes:
        for error in errors(probe, device, dtype):
            if not error.ratio(dtype) <= ALLOWED_ERROR:  # NaN too
                return Verdict(
                    False, f'{error.name} is off by {error.of_kernels:.2g}, and by {error.of_torch:.2g} in torch'
                )
            worst = max(worst, error.ratio(dtype))
    speed = _speed(timed, device, dtype)
    if speed <= 1:
        return Verdict(False, f'they are slower than plain torch, at {speed:.2f} times its speed')
    return Verdict(
        True, f"in {dtype} they had {speed:.1f} times plain torch's speed, and at most {worst:.1f} times its error"
    )


def main(device: str, dtype: str) -> int:
    """Returns the exit status."""
    torch.backends.cudnn.allow_tf32 = False  # the reference must be true float32
    try:
        torch.cuda.set_device(device)
        print(json.dumps(check(torch.device(device), getattr(torch, dtype), PROBES, TIMED)))
    except RuntimeError as error:
        if 'out of memory' in str(error):  # CUDA's own, or that of torch's allocator
            return INCONCLUSIVE
        raise
    return 0


if __name__ == '__main__':
    sys.exit(main(*sys.argv[1:]))
