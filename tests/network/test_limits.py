"""What would fill the memory is refused at once."""

import subprocess
import sys
import zipfile

import pytest
import torch

CHECKS = """
import resource, sys
import torch
from mmgvt import GVT
from mmgvt.weights import read_checkpoint

used = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
arch = dict(embed_dims=32, depths=(1, 1, 1, 1), num_heads=(1, 1, 1, 1))
changes = [dict(embed_dims=6400000), dict(depths=(1, 1, 10**6, 1)), dict(mlp_ratio=1e9)]
changes.append(dict(embed_dims=1024, depths=(256,) * 4))
attempts = [lambda change=change: GVT({**arch, **change}) for change in changes]
attempts.append(lambda: GVT(arch, in_channels=10**9))
for attempt in attempts + [lambda path=path: read_checkpoint(path) for path in sys.argv[1:]]:
    try:
        attempt()
    except ValueError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != 'linux', reason='it reads /proc')
def test_each_is_named_under_a_memory_cap(tmp_path):
    torch.save(dict(state_dict=dict(weight=torch.zeros(1).expand(150_000, 150_000))), tmp_path / 'view.pth')
    with zipfile.ZipFile(tmp_path / 'packed.pth', 'w', zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr('archive/data.pkl', b'')
        archive.writestr('archive/data/0', bytes(2**28 + 1))
    done = subprocess.run(
        [sys.executable, '-c', CHECKS, *tmp_path.glob('*.pth')], capture_output=True, text=True, check=True
    )
    wanted = [
        'from 2 to 1024',
        'from 1 to 256',
        'mlp_ratio',
        'the limit is 3,000,000,000',
        'in_channels',
        'claims',
        'claims',
    ]
    assert len(done.stdout.splitlines()) == len(wanted) and all(map(str.__contains__, done.stdout.splitlines(), wanted))
