"""Slow, direct transcriptions of the formulas. They share no code with the package."""

import itertools

import torch
import torch.nn.functional as F


def axis_neighbours(i, length, kernel, dilation):
    same_class = list(range(i % dilation, length, dilation))
    if len(same_class) <= kernel:
        return same_class
    start = min(max(i // dilation - kernel // 2, 0), len(same_class) - kernel)
    return same_class[start : start + kernel]


def neighborhood_attention(q, k, v, kernel, dilation=1, bias=None):
    """Dense attention over all pairs of tokens, with every pair outside a neighbourhood removed."""
    _, height, width, heads, d = q.shape
    seen = torch.zeros(height * width, height * width, dtype=torch.bool)
    cell = torch.zeros(seen.shape, dtype=torch.long)
    for y, x in itertools.product(range(height), range(width)):
        rows = torch.tensor(axis_neighbours(y, height, kernel, dilation))[:, None]
        columns = torch.tensor(axis_neighbours(x, width, kernel, dilation))
        seen[y * width + x, rows * width + columns] = True
        offsets = ((rows - y) // dilation + kernel - 1) * (2 * kernel - 1) + (columns - x) // dilation + kernel - 1
        cell[y * width + x, rows * width + columns] = offsets
    scores = torch.einsum('bihd,bjhd->bhij', q.flatten(1, 2), k.flatten(1, 2)) / d**0.5
    if bias is not None:
        scores = scores + bias.flatten(1)[:, cell]
    weights = scores.masked_fill(~seen, float('-inf')).softmax(-1)
    return torch.einsum('bhij,bjhd->bihd', weights, v.flatten(1, 2)).reshape(q.shape)


def attention(q, k, v, heads, scale=None):
    """On (..., tokens, channels)."""
    q, k, v = (x.unflatten(-1, (heads, -1)) for x in (q, k, v))
    weights = (torch.einsum('...ihd,...jhd->...hij', q, k) * (scale or q.shape[-1] ** -0.5)).softmax(-1)
    return torch.einsum('...hij,...jhd->...ihd', weights, v).flatten(-2)


def linear(layer, x, group=0, groups=1):
    bias = None if layer.bias is None else layer.bias.chunk(groups)[group]
    return F.linear(x, layer.weight.chunk(groups)[group], bias)


def norm(layer, x, group=0, groups=1, eps=1e-5):
    centred = x - x.mean(-1, keepdim=True)
    unit = centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt()
    return unit * layer.weight.chunk(groups)[group] + layer.bias.chunk(groups)[group]


def depthwise(conv, x):
    side = conv.weight.shape[-1]
    return F.conv2d(x.permute(0, 3, 1, 2), conv.weight, conv.bias, 1, side // 2, 1, x.shape[3]).permute(0, 2, 3, 1)


def vit_attention(mixer, x, heads, grid=None, group=0, groups=1):
    """Before the output projection."""
    cells = [min(length, grid or length) for length in x.shape[1:3]]
    pooled = F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), cells).flatten(2).mT
    k, v = linear(mixer.kv, pooled, group, groups).chunk(2, -1)
    return attention(linear(mixer.q, x.flatten(1, 2), group, groups), k, v, heads).reshape(x.shape)


def gvt_block(block, x, kernel, dilation):
    """The paper's Eq. 5 to 12, one group at a time."""
    spec, heads, results = block.spec.grouping, block.spec.heads, []
    local = spec.groups - spec.global_groups
    for group, part in enumerate(x.chunk(spec.groups, 3)):
        normed = norm(block.norm1, part, group, spec.groups)
        if group < local:
            mixer, among = block.local_mixer, (group, local)
            q, k, v = linear(mixer.qkv, normed, *among).unflatten(3, (3, heads, -1)).unbind(3)
            bias = mixer.relative_position_bias_table.chunk(local)[group]
            mixed = neighborhood_attention(q, k, v, kernel, dilation, bias).flatten(3)
        else:
            mixer, among = block.global_mixer, (group - local, spec.global_groups)
            mixed = vit_attention(mixer, normed, heads, spec.global_grid, *among)
        gamma1, gamma2 = (1 if g is None else g.chunk(spec.groups)[group] for g in (block.gamma1, block.gamma2))
        part = part + gamma1 * linear(mixer.proj, mixed, *among)
        hidden = F.gelu(linear(block.ffn.fc1, norm(block.norm2, part, group, spec.groups), group, spec.groups))
        out = linear(block.ffn.fc2, hidden, group, spec.groups)
        results.append(part + gamma2 * (F.gelu(out) if spec.ffn_output_act else out))
    x = torch.cat(results, 3)
    if not spec.rescale:
        return x
    return x * torch.sigmoid(x.mean((1, 2)) @ block.gate.weight.T + block.gate.bias + 4)[:, None, None]


def padded(x, step):
    return F.pad(x, (0, 0, 0, -x.shape[2] % step, 0, -x.shape[1] % step))


def routing_attention(mixer, x, heads, regions, routes):
    full = padded(x, regions)
    q, k, v = linear(mixer.qkv, full).chunk(3, -1)
    down, across = full.shape[1] // regions, full.shape[2] // regions
    areas = [
        (slice(y * down, (y + 1) * down), slice(z * across, (z + 1) * across))
        for y, z in itertools.product(range(regions), repeat=2)
    ]
    out = torch.zeros_like(full)
    for image in range(len(x)):
        qs, ks, vs = ([t[image][area].flatten(0, 1) for area in areas] for t in (q, k, v))
        for area, queries in zip(areas, qs):
            chosen = torch.stack([queries.mean(0) @ other.mean(0) for other in ks]).topk(routes).indices
            keys, values = (torch.cat([t[index] for index in chosen]) for t in (ks, vs))
            out[(image, *area)] = attention(queries, keys, values, heads, x.shape[3] ** -0.5).view(down, across, -1)
    return linear(mixer.proj, out + depthwise(mixer.conv, v))[:, : x.shape[1], : x.shape[2]]


def biformer_block(block, x, regions):
    x = x + depthwise(block.position_conv, x)
    normed, mixer = norm(block.norm1, x, eps=1e-6), block.local_mixer
    if block.spec.stage == 3:
        x = x + linear(mixer.proj, vit_attention(mixer, normed, 8) + depthwise(mixer.conv, normed))
    else:
        x = x + routing_attention(mixer, normed, block.spec.heads, regions, (1, 4, 16)[block.spec.stage])
    return x + linear(block.ffn.fc2, F.gelu(linear(block.ffn.fc1, norm(block.norm2, x, eps=1e-6))))


def super_token_attention(mixer, x, heads, cell):
    full = padded(x, cell)
    _, height, width, channels = full.shape
    means = F.avg_pool2d(full.permute(0, 3, 1, 2), cell).flatten(2).mT
    tokens = full.flatten(1, 2)
    cell_of_token = torch.cartesian_prod(torch.arange(height), torch.arange(width)) // cell
    cells = torch.cartesian_prod(torch.arange(height // cell), torch.arange(width // cell))
    near = (cell_of_token[:, None] - cells).abs().amax(2) <= 1
    weights = (tokens @ means.mT / channels**0.5).exp() * near
    association = (weights / (weights.sum(2, keepdim=True) + 9 - near.sum(1, keepdim=True))).detach()
    supers = association.mT @ tokens / (association.sum(1)[..., None] + 1e-12)
    mixed = linear(mixer.proj, vit_attention(mixer, supers[:, None], heads))[:, 0]
    return (association @ mixed).view(full.shape)[:, : x.shape[1], : x.shape[2]]


def stvit_block(block, x, cell):
    x = x + depthwise(block.position_conv, x)
    normed, mixer, heads = norm(block.norm1, x, eps=1e-6), block.local_mixer, block.spec.heads
    if cell == 1:
        x = x + block.gamma1 * linear(mixer.proj, vit_attention(mixer, normed, heads))
    else:
        x = x + block.gamma1 * super_token_attention(mixer.attention, normed, heads, cell)
    unit = (x - x.mean((0, 1, 2))) / (x.var((0, 1, 2), unbiased=False) + 1e-5).sqrt()
    z = F.gelu(linear(block.ffn.fc1, unit * block.norm2.bn.weight + block.norm2.bn.bias))
    return x + block.gamma2 * linear(block.ffn.fc2, z + depthwise(block.ffn.conv, z))


def window_attention(q, k, v, heads, window, shift, table):
    """On whole windows. Dense attention over all pairs, with those in different windows of the rolled map removed."""
    _, height, width, _ = q.shape
    same, apart, offsets = [], [], []
    for length in height, width:
        roll = shift if length > window else 0
        rolled = (torch.arange(length) - roll) % length
        same.append(rolled[:, None] // window == rolled // window)
        apart.append((torch.arange(length)[:, None] < roll) != (torch.arange(length) < roll))
        offsets.append((rolled[:, None] - rolled + window - 1).clamp(0, 2 * window - 2))

    def pairs(combine, rows, columns):
        return combine(rows[:, None, :, None], columns[None, :, None, :]).reshape(height * width, -1)

    bias = table[pairs(lambda y, x: y * (2 * window - 1) + x, *offsets)].permute(2, 0, 1)
    bias = (bias - 100 * pairs(torch.logical_or, *apart)).masked_fill(~pairs(torch.logical_and, *same), float('-inf'))
    q, k, v = (x.flatten(1, 2).unflatten(2, (heads, -1)) for x in (q, k, v))
    weights = (torch.einsum('bihd,bjhd->bhij', q, k) / q.shape[3] ** 0.5 + bias).softmax(-1)
    return torch.einsum('bhij,bjhd->bihd', weights, v).reshape(len(q), height, width, -1)
