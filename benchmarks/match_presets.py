"""Searches for structures with the sizes that the paper lists, and prints `MATCHED` for mmgvt/network/presets.py.

First, parameters within 3%, or as near as they get; then MACs as near as they get (a miss under 2% counts as 2%);
then the structure nearest to Table 1's.
"""

from functools import lru_cache
from itertools import product

import numpy as np

from mmgvt.analysis.cost import classifier_cost
from mmgvt.network import presets

DEPTHS = np.array(list(product(range(2, 5), range(2, 13), range(4, 65), range(1, 9))))


def heads_for(width: int) -> int:
    return width // next(size for size in (16, 24, 20) if width % size == 0)


@lru_cache(maxsize=None)
def costs(block: str, groups: int, width: int, ratio: int) -> np.ndarray:
    """Returns (millions of parameters, GMACs) for each row of DEPTHS. Both are linear in the depths."""

    def measure(depths: np.ndarray) -> np.ndarray:
        heads = [heads_for(width) << stage for stage in range(4)]
        arch = dict(embed_dims=groups * width, depths=depths.tolist(), num_heads=heads, mlp_ratio=ratio)
        return np.array(classifier_cost(arch=arch, block=block, groups=groups)[:2]) / (1e6, 1e9)

    base_cost = measure(np.ones(4, int))
    return base_cost + (DEPTHS - 1) @ np.array([measure(row + 1) - base_cost for row in np.eye(4, dtype=int)])


def search(block: str, name: str, target: tuple) -> str:
    size, shape = name.split('-')
    groups, width = (4, 32) if shape == 'matched' else map(int, shape.split('x'))
    # Table 9 fixes the width for NAT and Swin. The other blocks keep their own FFN ratio, and vary the width.
    if block in ('nat', 'swin'):
        choices = [(width, ratio) for ratio in (1, 2, 3, 4, 5, 6)]
    else:
        ratio = 3 if block == 'biformer' else 4
        choices = [(each, ratio) for each in ((16, 20, 24, 32, 40, 48) if shape == 'matched' else (width,))]
    found = []
    for width, ratio in choices:
        error = np.abs(costs(block, groups, width, ratio) / target - 1)
        stated = np.array(presets.STATED[size]['depths'])
        distance = np.abs(np.log(DEPTHS / stated)).sum(1) + abs(np.log(ratio / 4)) + error.sum(1)
        score = 1e6 * np.maximum(error[:, 0] - 0.0295, 0) + 100 * np.maximum(error[:, 1], 0.02) + distance / 10
        found.append((score.min(), width, ratio, tuple(DEPTHS[score.argmin()].tolist())))
    _, width, ratio, depths = min(found)
    return f'_structure({groups * width}, {depths}, {heads_for(width)}, {ratio}, groups={groups}, paper={target})'


if __name__ == '__main__':
    print('MATCHED = {')
    for block, targets in presets.PAPER_COSTS.items():
        print(f'    {block!r}: {{')
        for name, target in targets.items():
            print(f'        {name!r}: {search(block, name, target)},')
        print('    },')
    print('}')
