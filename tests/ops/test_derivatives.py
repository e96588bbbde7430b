"""Derivatives beyond the first backward pass, against finite differences in float64."""

import copy

import pytest
import torch
from helpers import BLOCKS, SMALL, assert_close, counting_kernels, small, with_gradients
from torch.autograd import forward_ad

from mmgvt.ops import BackendError, neighborhood_attention

STEP = 1e-6
ARCH = dict(SMALL, embed_dims=16, depths=(2, 1, 1, 1), num_heads=(1, 1, 1, 1))
# STViT's association is held fixed in the backward pass, as its authors hold it, so differences are not its gradient.
each_block = pytest.mark.parametrize(
    'settings', [dict(block=block) for block in BLOCKS[:4]] + [dict(block='stvit', cell_sizes=(1, 1, 1, 1))], ids=str
)
each_backend = pytest.mark.parametrize('backend', ['torch', 'auto'])


def build(backend, settings):
    network = small(arch=ARCH, groups=2, out_indices=0, backend=backend, **settings)
    return network, copy.deepcopy(network).double(), torch.randn(2, 3, 36, 32)


def penalty(network, images):
    images = images.clone().requires_grad_()
    (grad,) = torch.autograd.grad(network(images)[0].sin().sum(), images, create_graph=True)
    return grad.square().sum()


@pytest.mark.integration
@each_block
@each_backend
def test_a_gradient_penalty(backend, settings):
    network, exact, images = build(backend, settings)
    with counting_kernels() as calls:
        grads = torch.autograd.grad(penalty(network, images), list(network.parameters()))
    assert bool(calls) == (backend == 'auto')
    direction, ends = [grad.double().sign() * torch.rand_like(grad) for grad in grads], []
    for step in STEP, -2 * STEP:
        for parameter, change in zip(exact.parameters(), direction):
            parameter.data += step * change
        ends.append(penalty(exact, images.double()).item())
    found = sum((grad * change).sum() for grad, change in zip(grads, direction)).item()
    assert found == pytest.approx((ends[0] - ends[1]) / (2 * STEP), rel=1e-3)


@each_block
@each_backend
@torch.no_grad()
def test_forward_mode(backend, settings):
    network, exact, images = build(backend, settings)
    tangent = torch.randn_like(images)
    ends = [exact(images.double() + step * tangent.double())[0] for step in (STEP, -STEP)]
    wanted = (ends[0] - ends[1]) / (2 * STEP)
    assert_close(torch.func.jvp(lambda x: network(x)[0], (images,), (tangent,))[1], wanted, 1e-3)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(network(forward_ad.make_dual(images, tangent))[0]).tangent, wanted, 1e-3)


@pytest.mark.integration
@pytest.mark.parametrize('block', BLOCKS)
@each_backend
def test_per_sample_gradients_by_torch_func(backend, block):
    network, _, images = build(backend, dict(block=block, with_cp=True, norm_eval=True))
    weights = dict(network.train().named_parameters())

    def loss(weights, image):
        return torch.func.functional_call(network, weights, image[None])[0].sin().sum()

    found = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, images)
    wanted = torch.autograd.grad(loss(weights, images[1]), list(weights.values()))
    assert_close([grad[1] for grad in found.values()], wanted, 1e-3)


@pytest.mark.parametrize('recording', [True, False])
@each_backend
def test_an_exported_module_has_standard_operators_and_the_same_gradients(backend, recording):
    network, _, images = build(backend, {})
    with torch.set_grad_enabled(recording):
        program = torch.export.export(network, (images,))
    assert 'mmgvt.' not in ' '.join(str(node.target) for node in program.graph.nodes)
    exported = program.module()
    weights = [exported.get_parameter(name) for name, _ in network.named_parameters()]
    wanted = with_gradients(lambda: network(images), network.parameters())
    assert_close(with_gradients(lambda: exported(images), weights), wanted, 3e-4)


def test_a_named_backend_refuses_a_transform():
    network, _, images = build('cpu', {})
    with pytest.raises(BackendError, match='torch.func'):
        torch.func.grad(lambda x: network(x)[0].sum())(images)


def test_second_order_when_keys_and_values_derive_from_the_queries():
    q, bias = (torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((1, 4, 3, 1, 2), (1, 5, 5)))

    def attend(q, bias):
        return neighborhood_attention(q, q, q.sin(), 3, bias=bias)

    plain, again = (torch.autograd.grad(attend(q, bias).sum(), q, create_graph=graph)[0] for graph in (False, True))
    assert_close(again, plain, 1e-9)
    assert torch.autograd.gradgradcheck(attend, (q, bias))


@pytest.mark.parametrize('biased', [True, False])
def test_the_linear_layer_for_gpus(biased):
    from mmgvt.ops.eager.linear import strided_linear

    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 3, 4, 5), (6, 5), (6,)]]

    def layer(x, weight, bias):
        return strided_linear(x[:, :, 1:], weight, bias if biased else None, x.dtype)

    wanted = torch.einsum('abgi,goi->abgo', inputs[0][:, :, 1:], inputs[1].view(3, 2, 5))
    torch.testing.assert_close(layer(*inputs), wanted + biased * inputs[2].view(3, 2))
    assert torch.autograd.gradcheck(layer, inputs) and torch.autograd.gradgradcheck(layer, inputs)
