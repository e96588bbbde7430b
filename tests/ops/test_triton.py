"""The Triton kernels against eager torch: on a GPU if there is one, and else in Triton's interpreter.

test_neighborhood.py holds the attention alone to brute force.
"""

import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import KERNEL_DEVICE, ROOT, assert_close, small, taking, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from toolbox import script

launch = pytest.importorskip('mmgvt.ops.triton.launch', exc_type=ModuleNotFoundError)
BLOCKS, HALVES = 'triton fused blocks', 'triton fused halves'
# The interpreter runs the kernels in float32 too, which shows far smaller mistakes.
EXACT = torch.float16 if KERNEL_DEVICE == 'cuda' else torch.float32


def arch(width, depth=2, heads=1, **more):
    return dict(embed_dims=width, depths=(depth, 1, 1, 1), num_heads=(heads,) * 4, **{'mlp_ratio': 2, **more})


def results(stage, x, backend, dtype, network):
    network.set_backend(backend)
    torch.manual_seed(1)

    def forward():
        with torch.autocast(KERNEL_DEVICE, dtype, enabled=dtype != torch.float32):
            return stage(x)

    return with_gradients(forward, [x, *(weight for weight in stage.parameters() if weight.requires_grad)])


def compare(size, path, dtype=EXACT, edit=lambda stage: None, **settings):
    """The first stage's output and every gradient, in training; and its output in inference."""
    network = small(**{'groups': 2, 'out_indices': 0, **settings}).to(KERNEL_DEVICE).train()
    stage, x = network.stages[0], torch.randn(*size, network.out_channels[0], device=KERNEL_DEVICE, requires_grad=True)
    edit(stage)
    tolerance = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}[dtype]
    wanted = results(stage, x, 'torch', torch.float32, network)
    with taking(path):
        assert_close(results(stage, x, 'triton', dtype, network), wanted, tolerance)
    with torch.no_grad(), torch.autocast(KERNEL_DEVICE, dtype, enabled=dtype != torch.float32), taking(path):
        found = stage.eval()(x)
    network.set_backend('torch')
    assert_close(found, stage(x), tolerance)


def case(name, size, slow=True, **settings):
    return pytest.param(size, settings, id=name, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ('size', 'settings'),
    [
        case('odd', (2, 9, 6), arch=arch(32), global_grid=4, drop_path_rate=0.9),
        case('tiny', (1, 1, 1), slow=False, arch=arch(32)),
        case('dilated', (1, 3, 18), arch=arch(48, layer_scale=0.5), dilations=(2, 1, 1, 1)),
        case('two global groups', (1, 13, 5), arch=arch(120, 1, heads=2), groups=3, global_groups=2, global_grid=None),
        case('no gate', (1, 5, 6), slow=False, arch=arch(32), global_groups=0, rescale=False, kernel_size=3),
        case('global alone', (1, 10, 14), slow=False, arch=arch(16, 1), groups=1, global_groups=1, global_grid=9),
        case('windows', (2, 9, 5), arch=arch(64), block='swin', drop_path_rate=0.5),
        case('widest', (1, 4, 5), arch=arch(256, 1, heads=8, mlp_ratio=0.5), groups=1),
    ],
)
def test_whole_blocks(size, settings):
    compare(size, BLOCKS, **settings)


@pytest.mark.slow
@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    compare((2, 5, 6), BLOCKS, dtype, arch=arch(32), global_grid=4)


@pytest.mark.slow
@settings(max_examples=3)
@given(
    size=st.tuples(st.just(1), st.integers(1, 9), st.integers(1, 9)),
    width=st.sampled_from([12, 20]),
    grid=st.integers(1, 8),
    local=st.sampled_from([dict(kernel_size=5), dict(dilations=(2, 1, 1, 1)), dict(block='swin', window_size=3)]),
)
def test_any_shape(size, width, grid, local):
    compare(size, BLOCKS, arch=arch(2 * width, mlp_ratio=1.5), global_grid=grid, **local)


@pytest.mark.parametrize('block', ['caformer', 'biformer', 'stvit'])
def test_the_halves_around_every_other_base_block(block):
    def scale_the_shortcut(stage):  # as CAFormer's later stages do
        stage.blocks[1].shortcut_scale2 = torch.nn.Parameter(torch.rand(32, device=KERNEL_DEVICE) + 0.5)

    options = dict(regions=1) if block == 'biformer' else {}  # half precision may choose other regions
    settings = dict(arch=arch(32, layer_scale=0.7), block=block, drop_path_rate=0.9, **options)
    compare((2, 7, 9), HALVES, edit=scale_the_shortcut, **settings)


@pytest.mark.slow
@pytest.mark.parametrize('block', ['nat', 'swin'])
def test_groups_too_wide_to_fuse_keep_the_attention_kernel(block):
    options = dict(window_size=3) if block == 'swin' else {}
    compare((1, 4, 2), HALVES, arch=arch(320, heads=5, mlp_ratio=0.25), block=block, groups=1, **options)


def test_edits_freezing_and_with_cp():
    def edit(stage):
        stage.blocks[0].requires_grad_(False)
        stage.blocks[1].local_mixer.qkv.register_forward_hook(lambda _, x, out: 2 * out)
        stage.blocks[2].gate.register_forward_hook(lambda _, x, out: out + 1)

    compare((1, 5, 4), HALVES, edit=edit, arch=arch(32, 3), with_cp=True, drop_path_rate=0.3)


@pytest.mark.slow
def test_gradients_repeat_exactly_and_a_second_order_is_refused():
    network = small(arch=arch(32, 1), groups=2, out_indices=0).to(KERNEL_DEVICE)
    stage, x = network.stages[0], torch.randn(1, 6, 5, 32, device=KERNEL_DEVICE, requires_grad=True)
    with taking(BLOCKS):
        first, second = (results(stage, x, 'triton', torch.float16, network) for _ in range(2))
    assert all(map(torch.equal, first, second))
    with torch.autocast(KERNEL_DEVICE, torch.float16), pytest.raises(RuntimeError, match="set_backend\\('torch'\\)"):
        torch.autograd.grad(stage(x).sum(), x, create_graph=True)


@pytest.mark.slow
def test_a_small_model_trains_to_the_same_loss():
    images, losses = torch.randn(4, 3, 16, 16, device=KERNEL_DEVICE), {}
    for backend in 'torch', 'triton':
        torch.manual_seed(0)
        network = small(arch=arch(32, 1), groups=2, out_indices=0, backend=backend).to(KERNEL_DEVICE).train()
        optimiser, losses[backend] = torch.optim.AdamW(network.parameters(), 5e-3), []
        for _ in range(6):
            with torch.autocast(KERNEL_DEVICE, torch.float16), taking(BLOCKS if backend == 'triton' else 'modules'):
                logits = network(images)[0].mean((2, 3))
            loss = F.cross_entropy(logits, torch.arange(4, device=KERNEL_DEVICE))
            optimiser.zero_grad(), loss.backward(), optimiser.step()
            losses[backend].append(loss.item())
    assert losses['triton'] == pytest.approx(losses['torch'], rel=5e-3)
    assert losses['triton'][-1] < 0.7 * losses['triton'][0]


@pytest.mark.slow
def test_a_wide_neighbourhood_takes_several_passes():
    compare((1, 14, 5), BLOCKS, arch=arch(24, 1), groups=1, global_groups=0, kernel_size=13)


@pytest.mark.slow
def test_torch_compile_takes_the_whole_graph():
    network = small(arch=arch(32, 1), groups=2, out_indices=0, backend='triton').to(KERNEL_DEVICE).train()
    compiled = torch.compile(network, fullgraph=True, backend='aot_eager')
    for size in (12, 16), (20, 12):
        images, found = torch.randn(1, 3, *size, device=KERNEL_DEVICE), []
        for model in compiled, network:
            with mock.patch.object(launch.Kernel, 'bind', autospec=True, side_effect=launch.Kernel.bind) as started:
                with torch.autocast(KERNEL_DEVICE, torch.float16):
                    maps = model(images)
                found.append(with_gradients(lambda maps=maps: maps, network.parameters()))
            assert any(call.args[0].function.__name__ == 'weight_grads' for call in started.call_args_list)
        assert_close(*found, 1e-2)


@pytest.mark.slow
def test_a_direct_launch_is_what_triton_s_own_launcher_would_make():
    printed = script('env', '-u', 'TRITON_INTERPRET', sys.executable, ROOT / 'tests/direct_launches.py')
    assert len(printed.splitlines()[-1].split()) == 12  # every kernel


@pytest.mark.slow
def test_triton_s_compiled_launcher_takes_our_arguments(tmp_path):
    printed = script('env', '-u', 'TRITON_INTERPRET', sys.executable, ROOT / 'tests/real_launcher.py', tmp_path)
    assert printed.endswith('15 launches\n')  # a block's 6 forward and 9 backward


def _rank(rank, store):
    torch.distributed.init_process_group('gloo', f'file://{store}', rank=rank, world_size=2)
    torch.manual_seed(0)
    images = torch.randn(2, 1, 3, 12, 12).to(KERNEL_DEVICE)
    settings = dict(arch=arch(32, 1), groups=2, out_indices=0, frozen_stages=0, with_cp=True)
    network = small(**settings).to(KERNEL_DEVICE).train()
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    wanted = torch.autograd.grad(network.set_backend('torch')(images.flatten(0, 1))[0].sin().mean(), weights)
    shared = torch.nn.parallel.DistributedDataParallel(network.set_backend('triton'))
    for _ in range(2):  # DDP finds an unused parameter only in the step after
        with torch.autocast(KERNEL_DEVICE, torch.float16), taking(BLOCKS):
            loss = shared(images[rank])[0].sin().mean()
        loss.backward()
    assert_close([weight.grad / 2 for weight in weights], wanted, 2e-2)


@pytest.mark.slow
def test_two_ranks_with_a_frozen_stem_and_with_cp(tmp_path):
    torch.multiprocessing.spawn(_rank, (tmp_path / 'store',), nprocs=2)


def _block_results():
    torch.manual_seed(0)
    network = small(arch=arch(32, 1), groups=2, global_grid=4, out_indices=0).train()
    with taking(BLOCKS):
        return results(network.stages[0], torch.randn(1, 9, 6, 32, requires_grad=True), 'triton', torch.half, network)


def _save_block_results(rank, path):
    assert 'gpu_model.interpreter' not in sys.modules
    torch.save(_block_results(), path)


@pytest.mark.slow
@pytest.mark.skipif(KERNEL_DEVICE == 'cuda', reason='the interpreter is not used')
def test_the_faster_interpreter_of_these_tests_gives_the_bits_of_triton_s_own(tmp_path):
    torch.multiprocessing.spawn(_save_block_results, (tmp_path / 'plain.pth',))
    assert 'gpu_model.interpreter' in sys.modules
    for _ in range(2):  # the first call of an operation is recorded, and later ones are replayed
        assert_close(_block_results(), torch.load(tmp_path / 'plain.pth'), tolerance=0)
