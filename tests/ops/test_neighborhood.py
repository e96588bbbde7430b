from unittest import mock

import pytest
import reference
import torch
from helpers import KERNEL_DEVICE, assert_close, small, taking, with_gradients
from hypothesis import given
from hypothesis import strategies as st

from mmgvt import GVT
from mmgvt.ops import BackendError, backends, neighborhood_attention
from mmgvt.ops.cpu import library
from mmgvt.ops.eager import neighborhood_cpu, neighborhood_formula, neighborhood_gpu

# (height, width, heads, d, kernel, dilation): odd, tiny, dilated, and wider than a tile
CASES = [(13, 19, 2, 16, 7, 1), (1, 1, 1, 16, 7, 1), (3, 25, 2, 24, 7, 2), (17, 10, 1, 32, 3, 3), (2, 9, 1, 8, 5, 4)]


def inputs(height, width, heads, d, kernel, batch=2, biased=True):
    tensors = [torch.randn(batch, height, width, heads, d) for _ in range(3)]
    return [x.requires_grad_() for x in tensors + [torch.randn(heads, 2 * kernel - 1, 2 * kernel - 1)] * biased]


def check(backend, tensors, kernel, dilation, dtype=torch.float32, tolerance=1e-4):
    q, k, v, bias = [*tensors, None][:4]
    device = KERNEL_DEVICE if backend == 'triton' else 'cpu'
    rounded = lambda: (x.to(dtype) for x in (q, k, v))  # noqa: E731

    def attend():
        table = None if bias is None else bias.to(device)
        return neighborhood_attention(*(x.to(device) for x in rounded()), kernel, dilation, table, backend).cpu()

    with taking(backend):
        found = with_gradients(attend, tensors)
    wanted = with_gradients(
        lambda: reference.neighborhood_attention(*(x.float() for x in rounded()), kernel, dilation, bias), tensors
    )
    assert found[0].dtype == dtype
    assert_close(found, wanted, tolerance)


def require_natten(monkeypatch):
    """On a CPU, NATTEN calls torch's uncompiled FlexAttention. That has gradients, which torch 2.11 refuses to give."""
    pytest.importorskip('natten')
    monkeypatch.setattr('torch.nn.attention.flex_attention._validate_device', lambda *_: None)


@pytest.mark.parametrize('case', CASES)
@pytest.mark.parametrize('backend', ['torch', 'cpu', pytest.param('triton', marks=pytest.mark.slow), 'natten'])
def test_every_backend_equals_brute_force(backend, case, monkeypatch):
    if backend == 'triton':
        pytest.importorskip(backend)
    elif backend == 'natten':
        require_natten(monkeypatch)
    batch = 1 if backend == 'triton' and case[5] > 1 else 2
    check(backend, inputs(*case[:5], batch, biased=backend != 'natten'), *case[4:])


@pytest.mark.parametrize('backend', ['torch', 'cpu'])
@given(
    size=st.tuples(st.integers(1, 26), st.integers(1, 26), st.integers(1, 3), st.integers(1, 35)),
    kernel=st.sampled_from([1, 3, 5, 7, 13, 21]),
    dilation=st.integers(1, 5),
    biased=st.booleans(),
)
def test_any_shape(backend, size, kernel, dilation, biased):
    check(backend, inputs(*size, kernel, biased=biased), kernel, dilation)


@given(
    size=st.tuples(st.integers(1, 30), st.integers(1, 30), st.integers(1, 3), st.integers(1, 9)),
    kernel=st.sampled_from([1, 3, 7, 13, 21]),
    dilation=st.integers(1, 5),
    biased=st.booleans(),
    limits=st.sampled_from([dict(_SCORES=1 << 27), dict(_SCORES=1, _MAX_TILES=3)]),
)
def test_the_plain_form_for_gpus(size, kernel, dilation, biased, limits):
    tensors = inputs(*size, kernel, biased=biased)
    q, k, v, bias = [*tensors, None][:4]
    wanted = reference.neighborhood_attention(q, k, v, kernel, dilation, bias)
    grad = torch.randn_like(wanted)
    grouped = [x.detach().unsqueeze(3).to(KERNEL_DEVICE) for x in (grad, q, k, v)]
    settings = bias.detach().to(KERNEL_DEVICE) if biased else None, kernel, dilation
    with mock.patch.multiple(neighborhood_gpu, **limits):
        out = neighborhood_gpu.forward(*grouped[1:], *settings)
        dqkv, dbias = neighborhood_gpu.backward(*grouped, *settings)
    found = [out[:, :, :, 0], *dqkv[:, :, :, 0].unbind(3), *[dbias] * biased]
    assert_close([x.cpu() for x in found], [wanted, *torch.autograd.grad(wanted, tensors, grad)], 3e-4)


@given(
    size=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    kernel=st.sampled_from([1, 3, 7]),
    dilation=st.integers(1, 5),
)
def test_the_exported_form(size, kernel, dilation):
    q, k, v, bias = inputs(*size, 2, 4, kernel)
    wanted = reference.neighborhood_attention(q, k, v, kernel, dilation, bias)
    assert_close(neighborhood_formula.attend(q, k, v, bias, kernel, dilation), wanted)


@pytest.mark.parametrize(('dtype', 'tolerance'), [(torch.bfloat16, 3e-2), (torch.float16, 4e-3)])
@pytest.mark.parametrize('backend', ['torch', 'cpu', 'triton'])
def test_half_precision(backend, dtype, tolerance):
    if backend == 'triton':
        pytest.importorskip(backend)
    check(backend, inputs(9, 11, 1, 16, 7, batch=1), 7, 1, dtype, tolerance)


@pytest.mark.parametrize('backend', ['torch', 'cpu'])
def test_strided_inputs_and_large_scores(backend):
    q, k = (30 * torch.randn(2, 8, 9, 2, 11).permute(0, 4, 2, 3, 1) for _ in range(2))
    v = torch.randn(1, 11, 9, 2, 8).expand(2, -1, -1, -1, -1)
    wanted = reference.neighborhood_attention(q.double(), k.double(), v.double(), 5)
    assert_close(neighborhood_attention(q, k, v, 5, backend=backend), wanted, 1e-3)


@pytest.mark.parametrize('backend', ['torch', 'cpu'])
def test_training_stores_only_the_inputs(backend):
    tensors, saved = inputs(20, 20, 2, 16, 7), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        neighborhood_attention(*tensors[:3], 7, bias=tensors[3], backend=backend)
    assert sum(saved) == sum(x.numel() for x in tensors)


def test_the_cache_of_sizes_is_bounded():
    for width in range(1, 600):
        neighborhood_cpu._runs(width, 1, 1, torch.device('cpu'))
    assert neighborhood_cpu._runs.cache_info().currsize <= 512


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (dict(kernel_size=4), 'kernel_size'),
        (dict(dilation=0), 'dilation'),
        (dict(bias=torch.zeros(2, 7, 7)), r'bias must have shape \(2, 5, 5\)'),
        (dict(k=torch.zeros(1, 4, 5, 2, 8)), 'share one'),
        (dict(backend='cuda'), 'backend must be one of'),
    ],
)
def test_bad_arguments(change, message):
    x = torch.zeros(1, 4, 4, 2, 8)
    with pytest.raises(ValueError, match=message):
        neighborhood_attention(**{'q': x, 'k': x, 'v': x, 'kernel_size': 3, **change})


def test_a_named_backend_that_cannot_says_why(monkeypatch):
    q, k, v, bias = inputs(4, 4, 1, 8, 3)
    with pytest.raises(BackendError, match="position='rope'"):
        neighborhood_attention(q, k, v, 3, bias=bias, backend='natten')
    with pytest.raises(BackendError, match='float64'):
        neighborhood_attention(q.double(), k.double(), v.double(), 3, backend='cpu')
    monkeypatch.setattr(backends, '_INTERPRETED', False)
    with pytest.raises(BackendError, match='not on a GPU'):
        neighborhood_attention(q, k, v, 3, backend='triton')


def test_auto_takes_the_kernels_where_they_are_built(monkeypatch):
    q, k, v, _ = inputs(4, 4, 1, 8, 3)
    with taking('cpu'):
        neighborhood_attention(q, k, v, 3)
    monkeypatch.setattr(library, 'usable_builds', list)
    monkeypatch.setattr(library, 'MISSING', library._load()[1])
    with taking('torch'):
        neighborhood_attention(q, k, v, 3)
    with pytest.raises(BackendError, match='compiler'):
        GVT(backend='cpu')


def test_natten_serves_a_rope_network_and_never_drops_a_bias(monkeypatch):
    require_natten(monkeypatch)
    eager, natten = small(position='rope', backend='torch'), small(position='rope', backend='natten')
    natten.load_state_dict(eager.state_dict())
    images = torch.randn(1, 3, 40, 52)
    with taking('natten'):
        assert_close(*(with_gradients(lambda m=m: m(images), m.parameters()) for m in (natten, eager)))
    with pytest.raises(BackendError, match="position='rope'"):
        small(backend='natten')


def test_rope_scores_depend_on_offsets_alone():
    from mmgvt.blocks.nat import rotate

    q, k = (rotate(torch.randn(8).expand(1, 6, 6, 1, 1, 8))[0, :, :, 0, 0] for _ in range(2))
    assert_close(q[0, 1] @ k[2, 0], q[3, 5] @ k[5, 4])
    assert len({round(float(q[0, 0] @ k[token]), 3) for token in [(0, 0), (0, 1), (1, 0)]}) == 3
