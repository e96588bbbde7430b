"""Parity, then timings, on a GPU: PYTHONPATH=. python benchmarks/gpu_check.py

It needs torch, Triton and timm, and no OpenMMLab. Once it passes, set TRITON_PASSED_ON_GPU in
mmgvt/ops/backends.py. With TRITON_INTERPRET=1 and no GPU it rehearses the parity checks alone.
"""

from __future__ import annotations

import sys

import torch

from mmgvt import GVT, cli
from mmgvt.ops import neighborhood_attention

DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
SHAPES = [((2, 19, 23, 3, 16), 1), ((1, 5, 30, 2, 24), 2), ((1, 26, 9, 2, 32), 3)]


def report(name: str, found: list, wanted: list, tolerance: float) -> bool:
    errors = torch.stack([(a.double() - b).abs().max() / b.abs().max() for a, b in zip(found, wanted)])
    passed = bool(errors.max() < tolerance)
    print(f'{"ok  " if passed else "FAIL"} {name}: relative error {errors.max():.1e}', flush=True)
    return passed


def attention_results(inputs: list, dilation: int, backend: str) -> list:
    q, k, v, bias = (x.detach().requires_grad_() for x in inputs[:4])
    out = neighborhood_attention(q, k, v, 7, dilation, bias, backend)
    return [out.detach(), *torch.autograd.grad(out, (q, k, v, bias), inputs[4])]


def check_attention(backend: str, dtype: torch.dtype, shape: tuple, dilation: int) -> bool:
    """Against the plain backend in float64 on the CPU, which the tests hold to a brute-force formula."""
    inputs = [torch.randn(size).to(dtype) for size in (shape, shape, shape, (shape[3], 13, 13), shape)]
    found = [x.cpu() for x in attention_results([x.to(DEVICE) for x in inputs], dilation, backend)]
    wanted = attention_results([x.double() for x in inputs], dilation, 'torch')
    return report(f'{backend} {dtype} {shape} dilation {dilation}', found, wanted, TOLERANCES[dtype])


def check_large_offsets() -> bool:
    """The last image lies beyond element 2**31. It must get the result that it gets alone. Takes about 30 GB."""
    x = torch.randn(130, 256, 256, 8, 32, device=DEVICE, dtype=torch.float16)
    bias = torch.randn(8, 13, 13, device=DEVICE)
    found = [result[-1:].clone() for result in attention_results([x, x, x, bias, x], 1, 'triton')[:4]]
    alone = x[-1:].clone()
    return report('64-bit offsets', found, attention_results([alone, alone, alone, bias, alone], 1, 'triton')[:4], 1e-3)


def check_network(backend: str, dtype: torch.dtype) -> bool:
    arch = dict(embed_dims=128, depths=(1, 1, 1, 1), num_heads=(2, 4, 8, 16))
    reference, network = GVT(arch, backend='torch').double().eval(), GVT(arch, backend=backend).to(DEVICE).eval()
    images = torch.randn(1, 3, *((250, 330) if DEVICE == 'cuda' else (36, 40)))
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter += 0.03 * torch.randn_like(parameter)
        network.load_state_dict(reference.state_dict())
        with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
            found = [feature.cpu() for feature in network(images.to(DEVICE))]
        return report(f'network, {backend} {dtype}', found, reference(images.double()), 2 * TOLERANCES[dtype])


def main() -> int:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    passed = []
    for backend in 'torch', 'triton':
        for dtype in TOLERANCES:
            passed += [check_attention(backend, dtype, *case) for case in SHAPES]
            passed.append(check_network(backend, dtype))
    if DEVICE == 'cuda' and torch.cuda.mem_get_info()[0] > 36 << 30:
        passed.append(check_large_offsets())
    else:
        print('skip 64-bit offsets: they need a GPU with 36 GB free')
    if not all(passed) or DEVICE != 'cuda':
        return int(not all(passed))
    cases = 'infer:64x224x224', 'infer:2x800x1344', 'train:64x224x224', 'train:2x800x1344'
    return cli.main(['benchmark', '--no-compile', '--dtype', 'bfloat16', '--rounds', '20', '--cases', *cases])


if __name__ == '__main__':
    sys.exit(main())
