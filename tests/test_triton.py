"""test_neighborhood.py holds the attention kernels to brute force, in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, SMALL, assert_close, small

pytest.importorskip('triton')


@pytest.mark.parametrize('width', [16, 48])
@torch.no_grad()
def test_fused_ffn_and_gate_equal_plain_torch(width, monkeypatch):
    from mmgvt.ops.triton import feed_forward

    calls, forward = [], feed_forward.forward
    monkeypatch.setattr(feed_forward, 'forward', lambda *arguments: calls.append(1) or forward(*arguments))
    settings = dict(
        arch=dict(SMALL, embed_dims=width, layer_scale=0.5 if width == 48 else None), groups=2, out_indices=0
    )
    fused, plain = small(backend='triton', **settings), small(backend='torch', **settings)
    fused.load_state_dict(plain.state_dict())
    images = torch.randn(2, 3, 36, 40)
    assert_close(fused(images), plain(images))
    assert len(calls) == 2


def test_kernels_compile_for_sm_80_and_sm_90(tmp_path):
    environment = dict(os.environ, TRITON_INTERPRET='0', TRITON_CACHE_DIR=str(tmp_path))
    script = [sys.executable, ROOT / 'tests/compile_triton.py']
    runs = [subprocess.Popen([*script, sm], env=environment, stdout=subprocess.PIPE, text=True) for sm in ('80', '90')]
    for run in runs:
        assert run.communicate()[0].count('cubin') == 12
        assert run.returncode == 0
