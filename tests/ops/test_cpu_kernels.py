"""The fused CPU paths against eager torch."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from helpers import BLOCKS, ROOT, SMALL, assert_close, counting_kernels, small, taking, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st

from mmgvt import ops
from mmgvt.ops import choices
from mmgvt.ops.cpu import library


def twins(**settings):
    native, plain = small(backend='cpu', **settings), small(backend='torch', **settings)
    plain.load_state_dict(native.state_dict())
    return native, plain


def compare(images, training='cpu fused blocks', inference='cpu fused blocks', **settings):
    native, plain = twins(**settings)
    with torch.no_grad(), taking(inference):
        assert_close(native(images), plain(images))
    results, images = [], images.requires_grad_()
    with taking(training):
        for network in native, plain:
            torch.manual_seed(0)
            results.append(with_gradients(partial(network.train(), images), [images, *network.parameters()]))
    assert_close(*results, 3e-4)


@settings(max_examples=16)
@given(data=st.data())
def test_fused_equals_plain(each_build, data):
    groups, heads = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 2))
    arch = dict(
        embed_dims=groups * heads * data.draw(st.sampled_from([6, 7, 16, 24])),
        depths=(2, 1, 1, 1),
        num_heads=(heads,) * 4,
        mlp_ratio=data.draw(st.sampled_from([1, 2.5, 4])),
        layer_scale=data.draw(st.sampled_from([None, 0.7])),
        stem=data.draw(st.sampled_from(['conv', 'patch'])),
    )
    neighborhoods = dict(
        dilations=(data.draw(st.integers(1, 3)), 1, 1, 1), kernel_size=data.draw(st.sampled_from([3, 7, 9]))
    )
    windows = dict(block='swin', window_size=data.draw(st.sampled_from([2, 5, 7, 12])))
    compare(
        torch.randn(data.draw(st.integers(1, 3)), 3, data.draw(st.integers(5, 70)), data.draw(st.integers(5, 70))),
        arch=arch,
        groups=groups,
        global_groups=data.draw(st.integers(0, groups)),
        global_grid=data.draw(st.sampled_from([None, 3, 14])),
        rescale=data.draw(st.booleans()),
        out_indices=(0, 1),
        norm_eval=True,
        drop_path_rate=data.draw(st.sampled_from([0, 0.9])),
        **data.draw(st.sampled_from([neighborhoods, windows])),
    )


@pytest.mark.parametrize('block', BLOCKS)
def test_every_block_gives_the_same_on_both_backends(each_build, block):
    training = dict(biformer='cpu fused FFN', caformer='modules', stvit='modules').get(block, 'cpu fused blocks')
    inference = 'cpu fused blocks' if block in ('nat', 'swin') else 'cpu fused halves'
    compare(torch.randn(2, 3, 71, 45), training, inference, block=block, layer_scale=0.7, norm_eval=True)


def test_groups_wider_than_a_chunk_and_maps_taller_than_a_band():
    arch = dict(embed_dims=416, depths=(1, 1, 1, 1), num_heads=(2,) * 4, mlp_ratio=1.2)
    compare(torch.randn(1, 3, 300, 40), arch=arch, groups=2, out_indices=1, global_grid=2)


def test_inference_and_training_use_the_kernels():
    network, images = small(), torch.randn(1, 3, 64, 64)
    with torch.no_grad(), counting_kernels() as calls:
        network(images)
    attention = {'neighborhood_attention', 'dense_attention'}
    assert set(calls) == {'convolution', 'norm_linear', 'pool', *attention, 'projection_ffn', 'output_norm'}
    with counting_kernels() as calls:
        network(images)[3].sum().backward()
    assert {f'{name}_backward' for name in ('ffn', 'norm_linear', *attention)} | {'convolution_weight_grad'} <= set(
        calls
    )


def in_bfloat16(monkeypatch):
    """The AVX-512 build has the processor's own instruction, and the others do the same in plain arithmetic."""
    build = library.current()
    if build.instruction_set == 'avx512' and build.bfloat16_level == library.NO_BFLOAT16:
        pytest.skip('this processor lacks the instruction')
    monkeypatch.setattr(build, 'bfloat16_level', library.FAST_BFLOAT16)
    return torch.autocast('cpu', torch.bfloat16, cache_enabled=False)


@settings(max_examples=12)
@given(tokens=st.integers(1, 150), inputs=st.integers(1, 230), outputs=st.integers(1, 230))
def test_bfloat16_products_are_those_of_rounded_factors(each_build, monkeypatch, tokens, inputs, outputs):
    def rounded(x):
        return (x.view(torch.int32) | 1).view(torch.float32).bfloat16().double()  # no tie, on which the rules differ

    x, weight, grad = torch.randn(tokens, 1, inputs), torch.randn(outputs, inputs), torch.randn(tokens, 1, outputs)
    bias, leaves = torch.randn(outputs), [x.clone().requires_grad_(), weight.clone().requires_grad_()]
    with in_bfloat16(monkeypatch):
        out = ops.grouped_linear(*leaves, bias, 1, 'cpu')
    x, weight, dout = map(rounded, (x, weight, grad))
    wanted = x @ weight.t() + bias, dout @ weight, dout[:, 0].t() @ x[:, 0]
    assert_close([out, *torch.autograd.grad(out, leaves, grad)], wanted, 1e-5)


@pytest.mark.parametrize('block', BLOCKS)
def test_a_network_in_bfloat16_is_as_near_as_torchs_autocast(monkeypatch, block):
    (native, plain), images = (
        twins(block=block, **dict(regions=1) if block == 'biformer' else {}),
        torch.randn(2, 3, 56, 56),
    )

    def results(network):
        with torch.no_grad():
            inferred = network(images)
        return [*inferred, *with_gradients(lambda: network(images), [network.stem.conv1.weight])]

    wanted = results(plain)
    with in_bfloat16(monkeypatch), counting_kernels() as calls:
        errors, torch_errors = (
            [(a - b).norm() / b.norm() for a, b in zip(results(network), wanted)] for network in (native, plain)
        )
    assert calls['projection_ffn'] and min(errors) > 1e-4 and sum(errors) < 1.2 * sum(torch_errors)


@pytest.mark.parametrize('block', ['nat', 'stvit'])
@pytest.mark.parametrize('level', [library.NO_BFLOAT16, library.SLOW_BFLOAT16])
def test_without_fast_bfloat16_autocast_changes_nothing(monkeypatch, block, level):
    monkeypatch.setattr(library.current(), 'bfloat16_level', level)
    network, images = small(block=block), torch.randn(1, 3, 50, 50)
    for gradients in False, True:
        with torch.set_grad_enabled(gradients):
            wanted = network(images)
            with torch.autocast('cpu', torch.bfloat16), counting_kernels() as calls:
                assert all(map(torch.equal, network(images), wanted)) and calls


@pytest.mark.parametrize('block', ['nat', 'swin', 'caformer'])
@torch.no_grad()
def test_a_nan_stays_in_its_image(block):
    network, images = small(block=block), torch.randn(3, 3, 36, 44)
    images[1, :, 30, 30] = float('nan')
    assert [not x.isfinite().all() for x in network(images)[3]] == [False, True, False]


@torch.no_grad()
def test_the_torch_backend_uses_no_kernel_and_no_fusion():
    with counting_kernels() as calls, choices.recording() as made:
        small(backend='torch')(torch.randn(1, 3, 64, 64))
    assert not calls and {choice.path for choice in made} == {'modules', 'torch'}


@torch.no_grad()
def test_fused_inference_follows_every_change_to_the_weights():
    (native, plain), images = twins(), torch.randn(1, 3, 48, 48)
    before = native(images)
    for parameter in native.parameters():
        parameter.data.mul_(0.9)  # as mmengine's EMA hook writes
    plain.load_state_dict(native.state_dict())
    with taking('cpu fused blocks', 'merged convolutions'):
        assert_close(native(images), plain(images))
    assert not torch.allclose(before[3], native(images)[3], atol=1e-2)


@pytest.mark.parametrize('block', ['nat', 'swin'])
def test_gradients_repeat_exactly(block):
    network, images = small(block=block), torch.randn(2, 3, 96, 96)
    with taking('cpu fused blocks'):
        first, second = (with_gradients(lambda: network(images), network.parameters()) for _ in range(2))
    assert all(map(torch.equal, first, second))


@torch.no_grad()
def test_nan_is_not_swallowed():
    network = small(arch=dict(SMALL, depths=(1, 1, 1, 1)))
    for name in 'local_mixer.qkv.weight', 'global_mixer.q.weight', 'ffn.fc1.bias':
        parameter = network.stages[0].blocks[0].get_parameter(name)
        saved = parameter.clone()
        parameter[0] = float('nan')
        with taking('cpu fused blocks'):
            assert network(torch.randn(1, 3, 32, 32))[0].isnan().any(), name
        parameter.copy_(saved)


@pytest.mark.slow
def test_clean_under_address_sanitizer(tmp_path):
    """Builds the widest instruction set that runs here, and repeats random shapes and strides on it."""
    runtimes = [
        subprocess.check_output(['c++', f'-print-file-name={name}'], text=True).strip()
        for name in ('libasan.so', 'libstdc++.so')
    ]
    if not os.path.isabs(runtimes[0]):
        pytest.skip('this compiler has no AddressSanitizer')
    built = tmp_path / 'libkernels_asan.so'
    flags = ['-std=c++17', '-O0', '-march=native', '-fsanitize=address', '-shared', '-fPIC', '-pthread']
    whole = ''.join(f'#include "{path}"\n' for path in (ROOT / 'mmgvt/ops/cpu/csrc').glob('*.cpp'))
    subprocess.run(['c++', *flags, '-x', 'c++', '-', '-o', built], input=whole, text=True, check=True)
    environment = dict(os.environ, LD_PRELOAD=runtimes[0], ASAN_OPTIONS='detect_leaks=0')
    done = subprocess.run([sys.executable, ROOT / 'tests/fuzz_kernels.py', built], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]


@pytest.mark.parametrize('tokens', [1, 4, 5, 33, 49, 68])
@pytest.mark.parametrize('inputs', [3, 96, 1601])
def test_the_tokens_after_the_last_whole_vector(each_build, tokens, inputs):
    x, weight, bias = torch.randn(tokens, 1, inputs), torch.randn(103, inputs), torch.randn(103)
    found = torch.ops.mmgvt.linear(x, weight, bias, 0)
    assert_close(found, x.double() @ weight.double().T + bias, 1e-5)
