"""The kernels that resize a segmentor's maps give what torch's operators give."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close
from hypothesis import example, given
from hypothesis import strategies as st

from mmgvt.ops.cpu import resize

sides = st.tuples(st.integers(1, 40), st.integers(1, 40))


@pytest.fixture(params=[1, 5])
def any_threads(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(request.param)


def resized(x, size, aligns):
    return F.interpolate(x.double(), size, mode='bilinear', align_corners=aligns)


@given(before=sides, after=sides, channels=st.integers(1, 19), aligns=st.booleans())
def test_resizing(each_build, any_threads, before, after, channels, aligns):
    x = torch.randn(2, channels, before[0] + 1, before[1] + 2)[:, :, 1:, :-2]  # as mmseg crops its padding
    wanted, summed = resized(x, after, aligns), torch.ones(2, *after, channels)
    resize.add_resized(x.permute(0, 2, 3, 1), summed, aligns)
    assert_close([resize.resize_planes(x, after, aligns), summed.permute(0, 3, 1, 2)], [wanted, wanted + 1])


@given(before=sides, growth=sides, channels=st.integers(1, 150), aligns=st.booleans(), relu=st.booleans())
@example(before=(30, 140), growth=(1, 1), channels=70, aligns=False, relu=False)  # one row at a time
@example(before=(40, 50), growth=(2, 30), channels=3, aligns=True, relu=True)
def test_convolving_a_resized_map(each_build, any_threads, before, growth, channels, aligns, relu):
    after = [side + more - 1 for side, more in zip(before, growth)]
    x, weight, start = torch.randn(2, 7, *before), torch.randn(channels, 7, 3, 3), torch.randn(2, channels, *after)
    wanted, out = start + F.conv2d(resized(x, after, aligns), weight.double(), padding=1), start.permute(0, 2, 3, 1)
    out = out.contiguous()
    resize.add_resized_convolution(x.permute(0, 2, 3, 1), resize.tap_filters(weight), out, aligns, relu)
    assert_close(out.permute(0, 3, 1, 2), wanted.relu() if relu else wanted)


@given(classes=st.integers(1, 9), size=st.tuples(st.integers(1, 99), st.integers(1, 99)))
def test_argmax_with_ties_and_values_that_are_not_finite(each_build, classes, size):
    values = torch.tensor([0, 0, 1, 1, -2, -torch.inf, -torch.inf, torch.inf, torch.nan])
    logits = values[torch.randint(len(values), (classes, *size))]
    assert torch.equal(resize.argmax(logits), logits.argmax(0, keepdim=True))


def test_maps_that_do_not_fit_are_refused():
    x, filters = torch.zeros(1, 4, 4, 2), resize.tap_filters(torch.zeros(3, 2, 3, 3))
    for out in torch.zeros(2, 4, 4, 3), torch.zeros(1, 3, 4, 3), torch.zeros(1, 4, 4, 65), torch.zeros(1, 4, 3, 4).mT:
        with pytest.raises(ValueError, match=r'\(1, 4, 4, 2\)'):
            resize.add_resized_convolution(x, filters, out, False, False)
    with pytest.raises(ValueError, match='2 channels'):
        resize.add_resized(x, torch.zeros(1, 4, 4, 3), False)
