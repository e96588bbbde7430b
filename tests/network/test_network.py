import pickle
import subprocess
import sys

import pytest
import torch
from helpers import SMALL, assert_close, small, taking
from hypothesis import given
from hypothesis import strategies as st

from mmgvt import GVT
from mmgvt.ops.eager.linear import by_batched_product


@pytest.mark.parametrize(
    ('settings', 'name'),
    [
        (dict(arch='huge'), 'arch'),
        (dict(arch='mini-matched', block='stvit'), 'tiny-matched'),
        (dict(arch=dict(embed_dims=32)), 'depths'),
        (dict(arch=dict(SMALL, depths=(1, 1))), 'depths'),
        (dict(arch=dict(SMALL, num_heads=(3, 2, 2, 2))), r'num_heads\[0\]'),
        (dict(arch=dict(SMALL, mlp_ratio=0)), 'mlp_ratio'),
        (dict(arch='swin-tiny', groups=4), 'groups=1'),
        (dict(arch='swin-tiny', block='nat'), "block='swin'"),
        (dict(block='vit'), 'block'),
        (dict(groups=3), 'groups=3'),
        (dict(global_groups=5), 'global_groups'),
        (dict(global_grid=0), 'global_grid'),
        (dict(kernel_size=8), 'kernel_size'),
        (dict(dilations=([1], 1, 1, 1)), r'dilations\[0\]'),
        (dict(position='learned'), 'position'),
        (dict(window_size=7), 'window_size'),
        (dict(depth=50), '_delete_=True'),
        (dict(block='swin', backend='natten'), 'backend'),
        (dict(out_indices=(4,)), 'out_indices'),
        (dict(out_indices=(2, 1)), 'out_indices'),
        (dict(out_indices=()), 'out_indices'),
        (dict(frozen_stages=5), 'frozen_stages'),
        (dict(drop_path_rate=1), 'drop_path_rate'),
        (dict(in_channels=0), 'in_channels'),
        (dict(with_cp='False'), 'with_cp'),
    ],
)
def test_a_bad_argument_is_refused_by_name(settings, name):
    with pytest.raises((ValueError, TypeError), match=name):
        GVT(**{'arch': SMALL, **settings})


def test_other_channel_counts_and_large_kernels():
    network = small(in_channels=5, out_indices=(1, -1), kernel_size=15, dilations=(8, 4, 2, 1))
    assert [x.shape[1] for x in network(torch.randn(1, 5, 32, 32))] == network.out_channels == [64, 256]
    with pytest.raises(ValueError, match='in_channels=5'):
        network(torch.randn(1, 3, 32, 32))


def test_drop_path_rises_evenly_and_dilation_alternates():
    network = GVT(SMALL, drop_path_rate=0.5, dilations=(3, 1, [2, 4], 1))
    blocks = [block for stage in network.stages for block in stage.blocks]
    assert [block.spec.drop_path for block in blocks] == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.5])
    assert [block.local_mixer.dilation for block in blocks] == [1, 3, 1, 2, 4, 1]


def test_norm_eval_keeps_batch_statistics():
    network = small(block='stvit', norm_eval=True).train()
    network(torch.randn(2, 3, 32, 32))
    assert network.stages[0].training and not network.stages[0].blocks[0].norm2.bn.running_mean.any()


def test_layer_depths():
    names = ['stem.conv1.bias', 'stages.0.blocks.1.gate.bias', 'stages.2.downsample.norm.bias', 'stages.3.blocks.0.x']
    depths = [small().get_layer_depth(name, 'backbone.') for name in [*(f'backbone.{n}' for n in names), 'head.fc']]
    assert depths == [(0, 8), (2, 8), (4, 8), (6, 8), (7, 8)]


def test_it_can_be_pickled_and_saves_no_caches():
    network, images = small(block='swin'), torch.randn(1, 3, 40, 40)
    assert_close(pickle.loads(pickle.dumps(network))(images), network(images))
    assert list(network.state_dict()) == [name for name, _ in network.named_parameters()]


def test_the_batched_product_for_other_devices():
    layer, x = small().stages[0].blocks[0].local_mixer.qkv, torch.randn(2, 3, 5, 4, 8)[..., :3, :]
    assert_close(by_batched_product(x, layer.weight, layer.bias, 3), layer(x))


@pytest.mark.slow
def test_it_needs_only_torch_and_imports_no_toolbox():
    absent = 'import sys; sys.modules.update(dict.fromkeys(["mmengine", "mmdet", "timm", "triton", "natten"])); '
    benchmark = '["benchmark", "--no-compile", "--models", "gvt", "--rounds", "1", "--cases", "infer:1x32x32"]'
    subprocess.run(
        [sys.executable, '-c', f'{absent}from mmgvt.cli import main; sys.exit(main({benchmark}))'], check=True
    )
    loaded = 'import sys, mmgvt; sys.exit(any(name in sys.modules for name in ("mmdet", "mmseg", "mmpretrain")))'
    subprocess.run([sys.executable, '-c', loaded], check=True)


IMPORT_ALONE = """
import sys
import torch

def settings():
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    flags = cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32, torch.are_deterministic_algorithms_enabled()
    return *flags, torch.get_num_threads(), torch.get_default_dtype(), torch.get_rng_state().tolist()

sys.modules.update(mmengine=None, timm=None)  # which import the compiler themselves
before = settings()
import mmgvt
assert settings() == before and hasattr(mmgvt, 'GVT')
assert not {'torch._dynamo', 'triton'} & set(sys.modules)
"""


@pytest.mark.slow
def test_importing_it_loads_no_compiler_and_changes_no_setting_of_torch():
    subprocess.run([sys.executable, '-c', IMPORT_ALONE], check=True)


@given(st.integers(1, 20), st.integers(1, 20))
def test_the_merged_tokenizer_equals_its_two_convolutions(height, width):
    network, images = small(), torch.randn(2, 3, height, width)
    with torch.no_grad(), taking('cpu fused convolution' if 2 in (height % 4, width % 4) else 'merged convolutions'):
        merged = network.tokenize(images)
    assert_close(merged, network.stem(images))


@pytest.mark.parametrize('stride', [8, 16])
@torch.no_grad()
def test_a_dilated_network_holds_the_plain_ones_maps(stride):
    plain, dilated, images = small(), small(output_stride=stride), torch.randn(2, 3, 90, 75)
    dilated.load_state_dict(plain.state_dict())
    for index, (dense, wanted) in enumerate(zip(dilated(images), plain(images))):
        reduction = min(4 << index, stride)
        assert dense.shape[2:] == (-(-90 // reduction), -(-75 // reduction))
        assert_close(dense[..., :: (4 << index) // reduction, :: (4 << index) // reduction], wanted)
    shifted = plain.stages[3](list(plain.stage_outputs(images))[2][:, :, [1, 2, 3, 4, 4]])
    assert_close(dilated(images)[3][..., :: 32 // stride, 16 // stride :: 32 // stride], plain.norm3(shifted)[..., :2])


def test_a_resnets_dilations_are_not_taken_for_nats():
    with pytest.raises(ValueError, match='Give output_stride=8'):
        small(dilations=(1, 1, 2, 4))
    assert small(dilations=(1, 1, 2, 4), output_stride=32).output_stride == 32
