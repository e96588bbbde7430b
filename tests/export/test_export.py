import itertools

import onnx
import onnxruntime
import pytest
import torch
from helpers import SMALL, assert_close, small
from hypothesis import given, settings
from hypothesis import strategies as st

from mmgvt.analysis import runtimes
from mmgvt.errors import InputError
from mmgvt.export.blocks import blocks_as_placeholders
from mmgvt.export.dense import export_onnx, record_dense, save_if_equal
from mmgvt.export.graph import Graph, Value
from mmgvt.export.verify import session_of
from mmgvt.export.windows import record_sliding

SHALLOW = dict(SMALL, depths=(2, 1, 1, 1))
ONE_BLOCK = dict(arch=dict(SMALL, depths=(1, 1, 1, 1)), out_indices=0)  # for those that torch's exporter must follow
VARIANTS = [
    dict(dilations=(3, 2, 1, 1), layer_scale=0.5, output_stride=16),
    dict(block='swin', small_maps='pad', arch=dict(SHALLOW, stem='patch')),
    dict(ONE_BLOCK, dilations=(3, 1, 1, 1), position='rope'),
    *(dict(ONE_BLOCK, block=block) for block in ('caformer', 'biformer', 'stvit')),
]


class Scaled(torch.nn.Module):
    def __init__(self, factor, function=torch.tanh):
        super().__init__()
        self.factor, self.function = factor, function

    def forward(self, images):
        return (self.factor * self.function(images),)


@pytest.mark.parametrize(
    'variant', [VARIANTS[0], *(pytest.param(variant, marks=pytest.mark.slow) for variant in VARIANTS[1:])], ids=str
)
def test_standard_operators_and_dynamic_sizes(tmp_path, variant):
    network, path = small(**{'arch': SHALLOW, **variant}), tmp_path / 'gvt.onnx'
    export_onnx(network, path, size=(112, 112))
    assert {node.domain for node in onnx.load(path).graph.node} == {''}
    session = onnxruntime.InferenceSession(path)
    for shape in (3, 3, 32, 32), (1, 3, 224, 224), (2, 3, 61, 250):
        images = torch.randn(shape)
        assert_close(map(torch.from_numpy, session.run(None, {'images': images.numpy()})), network(images), 1e-3)


def test_a_graph_that_differs_is_not_written(tmp_path):
    class Fickle(torch.nn.Module):
        def forward(self, images):
            return (images * 2 if torch.onnx.is_in_onnx_export() else images,)

    with pytest.raises(InputError, match='differs from torch'):
        export_onnx(Fickle(), tmp_path / 'fickle.onnx')
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(('factor', 'message'), [(1e-6, 'differs from torch'), (0.0, 'only zeros')])
def test_tiny_outputs_do_not_pass_for_equal(tmp_path, factor, message):
    recorded = record_dense(Scaled(2 * factor), 3)
    with pytest.raises(InputError, match=message):
        save_if_equal(recorded, Scaled(factor), tmp_path / 'tiny.onnx', 3, [], {})


@pytest.mark.parametrize(('crop', 'stride'), [((8, 6), (5, 6)), ((7, 9), (2, 4))])
def test_sliding_windows_equal_a_loop_over_them(crop, stride):
    model = Scaled(1.0, lambda x: x.cumsum(2) + x.cumsum(3))  # which tells where in its window a pixel lies
    session, rng = session_of(record_sliding(model, 2, crop, stride)), torch.Generator().manual_seed(0)
    for height, width in [crop, (1, 1), *torch.randint(2, 30, (25, 2), generator=rng).tolist()]:
        images = torch.randn(2, 2, height, width)
        total, count = torch.zeros_like(images), torch.zeros(height, width)
        tops, lefts = (
            {max(0, min(start, side - window)) for start in range(0, side, step)}
            for side, window, step in zip((height, width), crop, stride)
        )
        for top, left in itertools.product(tops, lefts):
            window = ..., slice(top, top + crop[0]), slice(left, left + crop[1])
            total[window] += model(images[window])[0]
            count[window] += 1
        assert_close(torch.from_numpy(session.run(None, dict(images=images.numpy()))[0]), total / count)


@pytest.mark.slow
@settings(max_examples=12)
@given(
    block=st.sampled_from(['nat', 'swin']),
    side=st.sampled_from([3, 5, 7]),
    dilation=st.integers(1, 3),
    small_maps=st.sampled_from(['fit', 'pad']),
    sizes=st.lists(st.tuples(st.integers(1, 26), st.integers(1, 26)), min_size=6, max_size=6),
)
@torch.no_grad()
def test_written_blocks_equal_the_modules_at_any_size(block, side, dilation, small_maps, sizes):
    options = dict(kernel_size=side, dilations=(dilation, 1, 1, 1)) if block == 'nat' else dict(window_size=side)
    network = small(block=block, out_indices=0, small_maps=small_maps, global_grid=5, backend='torch', **options)
    stage, graph = network.stages[0], Graph()
    with blocks_as_placeholders(network):
        graph.name(*stage.blocks[0].write(graph, Value(graph, 'x')), 'y')
    x, y = ([onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * 4)] for name in 'xy')
    written = onnx.helper.make_graph(graph.nodes, 'blocks', x, y, graph.constants)
    session = session_of(
        onnx.helper.make_model(written, opset_imports=[onnx.helper.make_opsetid('', 17)], ir_version=8)
    )
    for size in sizes:
        tokens = torch.randn(2, *size, 32)
        assert_close(torch.from_numpy(session.run(None, dict(x=tokens.numpy()))[0]), stage(tokens))


def test_the_benchmark_runs_a_peer_in_onnxruntime():
    peer, images = torch.nn.Conv2d(3, 4, 3), torch.randn(1, 3, 8, 8)
    step = runtimes.make_step('onnxruntime', runtimes.graph_of(peer, images), images, torch.float32)
    assert_close(torch.from_numpy(step()[0]), peer(images))
    assert 'onnxruntime' in set(runtimes.installed(torch.float32)) - set(runtimes.installed(torch.bfloat16))
