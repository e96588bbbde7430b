"""Compiles every kernel for the compute capability given, with the arguments that its real caller passes."""

import sys

sys.modules.update(mmengine=None, timm=None)  # not needed

import torch  # noqa: E402
import triton  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402
from triton.runtime.jit import mangle_type  # noqa: E402

from mmgvt.ops.triton import feed_forward, launch, neighborhood  # noqa: E402

SHARED_MEMORY = 99 << 10  # the least among the sm_8x cards


def compile_only(kernel, programs, *arguments, **constants):
    signature = {**dict(zip(kernel.arg_names, map(mangle_type, arguments))), **dict.fromkeys(constants, 'constexpr')}
    source, target = ASTSource(kernel, signature, constants), GPUTarget('cuda', int(sys.argv[1]), 32)
    built = triton.compile(source, target=target, options=launch.OPTIONS)
    assert built.metadata.shared <= SHARED_MEMORY, built.metadata.shared
    print(kernel.__name__, arguments[0].dtype, 'cubin of', len(built.asm['cubin']), 'bytes')


launch.launch = compile_only
for dtype, d, width in (torch.float16, 24, 256), (torch.bfloat16, 32, 128), (torch.float32, 16, 32):
    q = torch.empty(2, 20, 20, 3, 2, d, dtype=dtype, device='meta')
    neighborhood.forward(q, q, q, None, 7, 2)
    neighborhood.backward(q, q, q, q, None, 7, 2)
    sizes = (width,), (width,), (4 * width, width), (4 * width,), (width, 4 * width), (width,)
    weights = [q.new_empty(size) for size in sizes]
    feed_forward.forward(q.new_empty(2, 9, 9, width), weights, weights[0], 1e-5)
