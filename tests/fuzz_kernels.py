"""Runs the kernels in the library given on random shapes and strides. test_cpu_kernels.py starts it under ASan."""

import random
import sys
from pathlib import Path

sys.modules.update(mmengine=None, timm=None)  # slow to import under the sanitiser, and not needed

import torch  # noqa: E402

from mmgvt import GVT  # noqa: E402
from mmgvt.ops import neighborhood_attention  # noqa: E402
from mmgvt.ops.cpu import heads as heads_ops  # noqa: E402
from mmgvt.ops.cpu import library, resize  # noqa: E402

library._current = library.Library(Path(sys.argv[1]))
has_bfloat16 = library._current.bfloat16_level or library._current.instruction_level() < 2
random.seed(0)
between = random.randint


def strided(*size):
    """A view that ends where its storage ends, so that a read past the end is a read past the allocation."""
    steps = [between(1, 2) for _ in size[:-1]] + [1]
    whole = torch.randn(*(length * step for length, step in zip(size, steps)))
    return whole[tuple(slice(step - 1, None, step) for step in steps)].requires_grad_()


for _ in range(30):
    shape, kernel = (
        (between(1, 2), between(1, 22), between(1, 22), between(1, 2), between(1, 40)),
        2 * between(0, 6) + 1,
    )
    bias = strided(shape[3], 2 * kernel - 1, 2 * kernel - 1)
    out = neighborhood_attention(*(strided(*shape) for _ in range(3)), kernel, between(1, 4), bias, 'cpu')
    out.backward(strided(*shape))

for block in ['nat', 'swin'] * 5 + ['caformer', 'biformer', 'stvit'] * 2:
    groups, heads = between(1, 3), between(1, 2)
    arch = dict(embed_dims=groups * heads * between(2, 25), depths=(2, 1, 1, 1), num_heads=(heads,) * 4, layer_scale=1)
    settings = dict(groups=groups, global_groups=between(0, groups), global_grid=random.choice([None, 3]))
    settings.update(dict(swin=dict(window_size=between(1, 9)), biformer=dict(regions=between(1, 3))).get(block, {}))
    network = GVT(
        dict(arch, stem=random.choice(['conv', 'patch'])), block, backend='cpu', out_indices=(0, 1), **settings
    )
    images = torch.randn(between(2, 3), 3, between(1, 44), between(1, 44))
    library._current.bfloat16_level = library.FAST_BFLOAT16
    with torch.autocast('cpu', torch.bfloat16, enabled=has_bfloat16 and random.random() < 0.4):
        loss = network(images)[1].sum()
        with torch.no_grad():
            network.eval()(images)
    loss.backward()

with torch.no_grad():  # an FFN so wide that it is computed in parts
    arch = dict(embed_dims=between(40, 60), depths=(1, 1, 1, 1), num_heads=(1,) * 4, mlp_ratio=between(40, 60))
    GVT(arch, groups=1, backend='cpu', out_indices=0).eval()(torch.randn(1, 3, between(1, 44), between(1, 44)))

for _ in range(10):
    x, outputs = strided(between(1, 2), between(1, 13), between(1, 13), between(1, 110)), between(1, 70)
    weight = torch.randn(outputs, x.shape[3], 3, 3, requires_grad=True)
    out = heads_ops.convolve_3x3(x.requires_grad_(), weight, torch.randn(outputs)).sum()
    corners = 20 * torch.rand(6, 2) - 5
    boxes = torch.cat([torch.zeros(6, 1), corners, corners + 9 * torch.rand(6, 2)], 1)
    (out + heads_ops.roi_align(x, boxes, between(1, 7), between(1, 7), between(0, 2)).sum()).backward()

with torch.no_grad():
    for _ in range(10):
        x, aligns = strided(between(1, 2), between(1, 13), between(1, 70), between(1, 20)), random.random() < 0.5
        size, outputs = (x.shape[1] + between(0, 20), between(1, 90)), between(1, 70)
        filters = resize.tap_filters(torch.randn(outputs, x.shape[3], 3, 3))
        resize.add_resized_convolution(x, filters, torch.zeros(len(x), *size, outputs), aligns, True)
        resize.add_resized(x, torch.zeros(len(x), *size, x.shape[3]), aligns)
        resize.argmax(resize.resize_planes(x, size, aligns)[0])
        corners = 120 * torch.rand(6, 2) - 30
        boxes = torch.cat([corners, corners + 0.01 + 90 * torch.rand(6, 2)], 1)
        heads_ops.paste_masks(torch.rand(6, between(1, 9), between(1, 9)), boxes, size, 0.5)
        boxes, levels = torch.cat([torch.zeros(6, 1), boxes], 1), torch.randint(2, (6,))
        heads_ops.roi_align_levels([x, x[:, ::2]], boxes, levels, (between(1, 7), between(1, 7)), 0, aligns)
