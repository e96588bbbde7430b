"""The stand-in for mmcv's compiled module, called through mmcv's own Python wrappers."""

import importlib.machinery
import importlib.util
import itertools
import math
import shutil
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import mmcv._ext
import pytest
import torch
from helpers import KERNEL_DEVICE, ROOT, assert_close, with_gradients
from mmcv import ops
from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss
from toolbox import script

pytestmark = pytest.mark.integration
SOURCE = ROOT / 'mmcv_stand_in/mmcv/_ext.py'
needs_compiled_mmcv = pytest.mark.skipif(mmcv._ext.__file__.endswith('.py'), reason='the upstream stack runs this')


@contextmanager
def stand_in():
    """Makes mmcv call the stand-in of this checkout, whichever module the environment has."""
    spec = importlib.util.spec_from_file_location('stand_in', SOURCE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    wrappers = [sys.modules[name] for name in list(sys.modules) if name.startswith('mmcv.ops.')]
    with ExitStack() as patches:
        for wrapper in wrappers:
            patches.enter_context(mock.patch.object(wrapper, 'ext_module', module, create=True))
        yield


def random_boxes(count, side=30):
    """A view that is not contiguous, as a detector's boxes often are."""
    corners = torch.rand(count, 2) * side
    return torch.cat([corners, corners + 1 + torch.rand(count, 2) * side / 2, torch.ones(count, 1)], 1)[:, :4]


def random_rois(count):
    return torch.cat([torch.randint(2, (count, 1)).float(), random_boxes(count) - 4], 1)  # some cross the border


def overlap(a, b, offset, mode='iou'):
    width, height = (max(min(a[i + 2], b[i + 2]) - max(a[i], b[i]) + offset, 0) for i in (0, 1))
    area_a, area_b = ((box[2] - box[0] + offset) * (box[3] - box[1] + offset) for box in (a, b))
    return width * height / (area_a + area_b - width * height if mode == 'iou' else area_a)


def bilinear(image, y, x):
    """Samples a (C, H, W) image whose pixel centres are at whole numbers, and which is zero outside."""
    rows, columns = ((1 - (torch.arange(size) - at).abs()).clamp(min=0) for size, at in zip(image.shape[1:], (y, x)))
    return (image * rows[:, None] * columns).sum((1, 2))


@needs_compiled_mmcv
@pytest.mark.parametrize('offset', [0, 1])
@pytest.mark.parametrize('count', [0, 300])
def test_nms_and_overlaps_match_compiled_mmcv(offset, count):
    boxes, others, scores, classes = (
        random_boxes(count),
        random_boxes(count),
        torch.rand(count),
        torch.arange(count) % 3,
    )

    def results():
        yield from ops.nms(boxes, scores, 0.4, offset)
        yield from ops.nms(boxes, scores, 0.4, offset, score_threshold=0.3, max_num=9)
        if count:
            yield from ops.batched_nms(boxes, scores, classes, dict(iou_threshold=0.5, offset=offset))
        for mode, aligned in itertools.product(['iou', 'iof'], [False, True]):
            yield ops.bbox_overlaps(boxes, others, mode, aligned, offset)

    wanted = list(results())
    with stand_in():
        torch.testing.assert_close(list(results()), wanted)


@needs_compiled_mmcv
@pytest.mark.parametrize('aligned', [False, True])
@pytest.mark.parametrize('sampling_ratio', [0, 2])
@pytest.mark.parametrize('count', [0, 20])
def test_roi_align_and_its_gradient_match_compiled_mmcv(aligned, sampling_ratio, count):
    features, rois = torch.randn(2, 5, 13, 17, requires_grad=True), random_rois(count)
    layer = ops.RoIAlign((3, 4), 0.5, sampling_ratio, aligned=aligned)
    wanted = with_gradients(lambda: layer(features, rois), [features])
    with stand_in():
        found = with_gradients(lambda: layer(features.to(memory_format=torch.channels_last), rois), [features])
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize('offset', [0, 1])
def test_nms_and_overlaps_follow_their_definitions(offset):
    boxes, scores, kept = random_boxes(60), torch.rand(60), []
    rows = boxes.tolist()
    for index in scores.argsort(descending=True).tolist():
        if all(overlap(rows[index], rows[better], offset) <= 0.3 for better in kept):
            kept.append(index)
    boxes, scores = boxes.to(KERNEL_DEVICE), scores.to(KERNEL_DEVICE)
    with stand_in():
        assert ops.nms(boxes, scores, 0.3, offset)[1].tolist() == kept
        assert ops.nms(boxes[:0], scores[:0], 0.3, offset)[0].shape == (0, 5)
        for mode in 'iou', 'iof':
            wanted = torch.tensor([[overlap(a, b, offset, mode) for b in rows[30:]] for a in rows[:30]])
            assert_close(ops.bbox_overlaps(boxes[:30], boxes[30:], mode, False, offset).cpu(), wanted)
            assert_close(ops.bbox_overlaps(boxes[:30], boxes[30:], mode, True, offset).cpu(), wanted.diagonal())


def test_roi_align_averages_bilinear_samples():
    features, (left, top, right, bottom) = torch.randn(2, 3, 9, 11, requires_grad=True), (3.0, 2.5, 17.0, 14.0)
    rois = torch.tensor([[1, left, top, right, bottom]], device=KERNEL_DEVICE)

    def formula():  # 2 x 3 bins of 2 x 2 samples, on a map of half the image's size
        ys = [(top + (bottom - top) * (index + 0.5) / 4) / 2 - 0.5 for index in range(4)]
        xs = [(left + (right - left) * (index + 0.5) / 6) / 2 - 0.5 for index in range(6)]
        samples = torch.stack([bilinear(features[1], y, x) for y in ys for x in xs], 1)
        return samples.view(1, 3, 2, 2, 3, 2).mean((3, 5))

    with stand_in():
        found = with_gradients(lambda: ops.roi_align(features.to(rois), rois, (2, 3), 0.5, 2).cpu(), [features])
    assert_close(found, with_gradients(formula, [features]))


def test_roi_align_trains_in_a_deterministic_run(request):
    """On a GPU, torchvision's gradient raises unless torch is told only to warn."""
    modes, gradient = [], torch.ops.torchvision._roi_align_backward
    features = torch.randn(1, 2, 9, 11, device=KERNEL_DEVICE, requires_grad=True)

    def noting_the_mode(*arguments):
        modes.append(torch.get_deterministic_debug_mode())
        return gradient(*arguments)

    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    with stand_in(), mock.patch.object(torch.ops.torchvision, '_roi_align_backward', noting_the_mode):
        ops.roi_align(features, features.new_tensor([[0, 1, 1, 7, 6]]), 2).sum().backward()
    assert modes == [1] and torch.get_deterministic_debug_mode() == 2 and features.grad.any()


@pytest.mark.parametrize('gamma', [2.0, 0.5, 0.0])
@pytest.mark.parametrize('weighted', [False, True])
def test_focal_loss_and_its_gradient_match_mmdets_plain_form(gamma, weighted):
    """Compiled mmcv has this operator only on a GPU."""
    logits, labels = (3 * torch.randn(4, 40)).T.requires_grad_(), torch.arange(40) % 5  # 4 is the background
    weights = torch.tensor([0.5, 2, 3, 0.1, 1])
    row_weights, one_hot = weights[labels] if weighted else None, torch.eye(5)[labels, :4]
    wanted = with_gradients(lambda: py_sigmoid_focal_loss(logits, one_hot, row_weights, gamma, 0.3, 'none'), [logits])
    layer = ops.SigmoidFocalLoss(gamma, 0.3, weights[:4] if weighted else None, 'none').to(KERNEL_DEVICE)
    with stand_in():
        found = with_gradients(lambda: layer(logits.to(KERNEL_DEVICE), labels.to(KERNEL_DEVICE)).cpu(), [logits])
    assert_close(found, wanted)


def test_focal_loss_has_finite_gradients_where_the_model_is_certain():
    logits = torch.tensor([[200.0, -200.0], [-200.0, 200.0]], requires_grad=True)
    with stand_in():
        ops.sigmoid_focal_loss(logits, torch.tensor([0, 0]), 0.5, 0.25, None, 'sum').backward()
    assert logits.grad.tolist() == [[0, 0], [-0.25, 0.75]]


def deformable_inputs():
    """Values, sampling locations and weights, for two heads on a 3 x 4 and a 2 x 2 map."""
    return torch.randn(1, 16, 2, 3), torch.rand(1, 3, 2, 2, 2, 2) * 1.2 - 0.1, torch.rand(1, 3, 2, 2, 2)


def deformable_attention(value, locations, weights):
    shapes, starts = (torch.tensor(numbers, device=value.device) for numbers in ([[3, 4], [2, 2]], [0, 12]))
    return MultiScaleDeformableAttnFunction.apply(value, shapes, starts, locations, weights, 64)


def test_deformable_attention_and_its_gradients_follow_their_definition():
    """Compiled mmcv has this operator only on a GPU."""
    value, locations, weights = inputs = [tensor.requires_grad_() for tensor in deformable_inputs()]

    def formula():
        output = torch.zeros(1, 3, 2, 3)
        for query, head, level, point in itertools.product(range(3), range(2), range(2), range(2)):
            start, size = [(0, (3, 4)), (12, (2, 2))][level]
            image = value[0, start : start + math.prod(size), head].T.reshape(3, *size)
            x, y = locations[0, query, head, level, point]
            sample = bilinear(image, y * size[0] - 0.5, x * size[1] - 0.5)
            output[0, query, head] += weights[0, query, head, level, point] * sample
        return output.flatten(2)

    with stand_in():
        found = with_gradients(lambda: deformable_attention(*(x.to(KERNEL_DEVICE) for x in inputs)).cpu(), inputs)
    assert_close(found, with_gradients(formula, inputs))


@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize('autocast', [False, True])
def test_half_precision_is_float32_rounded_once(dtype, autocast):
    def rounded(tensor):
        return tensor.to(KERNEL_DEVICE, dtype)

    rois, boxes = random_rois(9).to(KERNEL_DEVICE), rounded(random_boxes(50, side=900))  # areas overflow float16
    labels, scores = torch.arange(6, device=KERNEL_DEVICE), torch.rand(50, device=KERNEL_DEVICE)
    cases = [
        (lambda features: ops.roi_align(features, rois, 3, 0.5), [torch.randn(2, 4, 13, 17)]),
        (lambda logits: ops.sigmoid_focal_loss(logits, labels, 2.0, 0.25, None, 'none'), [4 * torch.randn(6, 5)]),
        (deformable_attention, deformable_inputs()),
    ]

    def run(operator, inputs, use_autocast):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        with torch.autocast(KERNEL_DEVICE, dtype if KERNEL_DEVICE == 'cuda' else torch.bfloat16, use_autocast):
            output = operator(*inputs)
        return [output, *torch.autograd.grad(output, inputs, torch.ones_like(output))]

    with stand_in():
        for operator, inputs in cases:
            wanted = run(operator, [rounded(tensor).float() for tensor in inputs], False)
            torch.testing.assert_close(run(operator, map(rounded, inputs), autocast), list(map(rounded, wanted)))
        assert torch.equal(ops.nms(boxes, scores, 0.2)[1], ops.nms(boxes.float(), scores, 0.2)[1])
        assert torch.equal(ops.bbox_overlaps(boxes, boxes), rounded(ops.bbox_overlaps(boxes.float(), boxes.float())))


@pytest.mark.parametrize(
    ('call', 'name'),
    [
        (lambda: ops.soft_nms(random_boxes(3), torch.rand(3)), 'softnms'),
        (lambda: ops.DeformConv2d(1, 1, 1)(torch.ones(1, 1, 2, 2), torch.ones(1, 2, 2, 2)), 'deform_conv_forward'),
        (lambda: ops.RoIAlign(2, pool_mode='max')(torch.ones(2, 1, 8, 8), random_rois(1)), "pool_mode='max'"),
    ],
)
def test_a_missing_operator_is_named(call, name):
    with stand_in(), pytest.raises(NotImplementedError, match=f'{name} needs a compiled mmcv'):
        call()


def test_mmcv_can_describe_its_environment():
    with stand_in():
        assert 'stand-in' in mmcv.utils.collect_env()['MMCV Compiler']


def test_a_compiled_module_wins_over_the_installed_stand_in(tmp_path):
    source = shutil.copytree(ROOT / 'mmcv_stand_in', tmp_path / 'source', ignore=shutil.ignore_patterns('build'))
    site = tmp_path / 'site'
    script(sys.executable, '-m', 'pip', 'install', '--no-build-isolation', '--no-index', '--target', site, source)
    assert [path.name for path in (site / 'mmcv').glob('*.py')] == ['_ext.py']  # none of mmcv's own files

    def module_file():
        importlib.invalidate_caches()
        return importlib.machinery.PathFinder.find_spec('mmcv._ext', [str(site / 'mmcv')]).origin

    assert module_file() == str(site / 'mmcv/_ext.py')
    compiled = site / f'mmcv/_ext{importlib.machinery.EXTENSION_SUFFIXES[0]}'
    compiled.touch()
    assert module_file() == str(compiled)
