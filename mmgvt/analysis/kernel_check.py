"""Runs the probes of the kernels' self-test, which `mmgvt.ops.triton.self_test` sends as lines of JSON.

A probe builds the smallest modules that launch its kernel variants. It passes if the kernels' errors against float32,
in the output and in every gradient, are at most twice those of eager torch in the same precision.
"""

from __future__ import annotations

import json
import sys
from typing import NamedTuple, Sequence

import torch
from torch import Tensor

from ..ops.triton import operators
from ..ops.triton.probes import Probe
from ..ops.triton.self_test_process import ANSWER, FAILED, PASSED, Result
from .probe_modules import ProbeModule, Shape, probe_module

ALLOWED_ERROR = 2  # times eager torch's
MIN_VALUES = 64  # in a tensor that is compared alone
SMALL_TENSORS = 'the pool of the smallest gradients'


class Error(NamedTuple):
    """How far one result is from float32's, relative to that result's norm."""

    name: str
    of_kernels: float
    of_torch: float

    def ratio(self, dtype: torch.dtype) -> float:
        """Returns the kernels' error over torch's, or over the rounding of `dtype` if torch is closer than that."""
        return self.of_kernels / max(self.of_torch, torch.finfo(dtype).eps)


def _results(module: ProbeModule, x: Tensor, dtype: torch.dtype, fused: bool) -> dict[str, Tensor]:
    """Returns the module's output and, in training, every gradient."""
    weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    inputs = {'the input': x.detach().requires_grad_(), **weights}
    with torch.set_grad_enabled(module.training), torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
        out = module.fused(inputs['the input']) if fused else module(inputs['the input'])
    results = {'the output': out.detach()}
    if module.training:
        dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
        grads = torch.autograd.grad(out, list(inputs.values()), dout)
        results.update({f'the gradient of {name}': grad for name, grad in zip(inputs, grads)})
    return {name: tensor.float().flatten() for name, tensor in results.items()}


def errors(probe: Probe, device: torch.device, maps: Sequence[Shape] | None = None) -> list[Error]:
    """Compares the kernels and eager torch with float32, on the probe's maps or on maps of these (B, H, W).

    The error of a few values is mostly luck. So each result is compared on all the maps together, and the smallest
    gradients are compared as one.
    """
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False  # the reference is true float32
    torch.manual_seed(0)
    dtype, input_dtype = getattr(torch, probe.dtype), getattr(torch, probe.input_dtype)
    module = probe_module(probe).to(device, input_dtype)
    pools: dict[str, list[list[Tensor]]] = {}
    for size in maps or module.maps:
        x = torch.randn(*size, *module.token_shape).to(device, input_dtype)
        exact = _results(module.float(), x.float(), torch.float32, fused=False)
        fused, plain = (_results(module.to(input_dtype), x, dtype, fused) for fused in (True, False))
        for name, wanted in exact.items():
            pool = name if len(wanted) >= MIN_VALUES else SMALL_TENSORS
            pools.setdefault(pool, []).append([wanted, fused[name], plain[name]])
    return [_error(name, *map(torch.cat, zip(*results))) for name, results in pools.items()]


def _error(name: str, exact: Tensor, fused: Tensor, plain: Tensor) -> Error:
    length = exact.norm().clamp(min=torch.finfo(exact.dtype).tiny)
    return Error(name, float((fused - exact).norm() / length), float((plain - exact).norm() / length))


def check(probe: Probe, device: torch.device, maps: Sequence[Shape] | None = None) -> Result:
    """Runs one probe. An exception is no result, and is left to the caller."""
    dtype, worst = getattr(torch, probe.dtype), 0.0
    for error in errors(probe, device, maps):
        if not error.ratio(dtype) <= ALLOWED_ERROR:  # NaN too
            return Result(
                FAILED, f'{error.name} is off by {error.of_kernels:.2g}, and by {error.of_torch:.2g} in torch'
            )
        worst = max(worst, error.ratio(dtype))
    return Result(PASSED, f"at most {worst:.2f} times eager torch's error")


def _answer(result: Result) -> None:
    print(f'\n{ANSWER}{json.dumps(result)}', flush=True)


def main(device: torch.device) -> None:
    """Answers once when a first kernel has run, and then once for each probe on standard input."""
    torch.cuda.set_device(device)
    ones = torch.ones(1, 1, 1, 16, device=device)
    operators.grouped_norm(ones, ones.flatten(), ones.flatten(), 1, 1e-5, torch.float16).cpu()
    _answer(Result(PASSED, 'ready'))
    for line in sys.stdin:
        _answer(check(Probe.from_json(json.loads(line)), device))


if __name__ == '__main__':
    main(torch.device(sys.argv[1]))
