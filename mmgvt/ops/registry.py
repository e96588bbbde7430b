"""Registers operators with torch.library, so that torch.compile sees each as one node for every input size."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

Operator = Callable[..., Any]  # its arguments and results are those of its schema
Gradients = Sequence[Optional[Tensor]]

NO_SECOND_DERIVATIVE = "The GPU kernels have no second derivative: call set_backend('torch') for that"

_LIBRARY = torch.library.Library('mmgvt', 'DEF')


class Derivative(NamedTuple):
    """How to differentiate an operator with one output, whose tensors are its first arguments."""

    backward: Callable[..., Gradients]  # from the output's gradient and the arguments to each tensor's gradient
    formula: Callable[..., Tensor]  # the operator in standard operators, for derivatives of higher order


class SavingDerivative(NamedTuple):
    """How to differentiate an operator that returns a list: its outputs, then what it saves for its backward pass."""

    backward: Callable[..., Gradients]  # from each output's gradient or None, that list, and the needed arguments
    unneeded: int = 0  # how many of the first arguments `backward` does not need, which are not saved
    outputs: int = 1
    formula: Callable[..., Sequence[Tensor]] | None = None  # without one, it has no derivatives of higher order


def _fresh_view(x: Tensor) -> Tensor:
    """Returns a view whose gradient is contiguous. torch 2.1's GELU turns any other layout into garbage."""
    view = x.view_as(x)
    if view.requires_grad:
        view.register_hook(lambda grad: None if grad is None else grad.contiguous())
    return view


def formula_gradients(formula: Operator, arguments: Sequence[object], *grads: Tensor | None) -> Gradients:
    """Returns each argument's gradient through `formula`, in a form that can itself be differentiated."""
    # Fresh views, or an argument that derives from another would be counted in both.
    views = [_fresh_view(x) if isinstance(x, Tensor) else x for x in arguments]
    wanted = {index: x for index, x in enumerate(views) if isinstance(x, Tensor) and x.requires_grad}
    results = formula(*views)
    pairs = zip([results] if isinstance(results, Tensor) else results, grads)
    outputs, weights = zip(*((out, _fresh_view(grad).to(out.dtype)) for out, grad in pairs if grad is not None))
    found = dict(zip(wanted, torch.autograd.grad(outputs, list(wanted.values()), weights, create_graph=True)))
    return [found.get(index) for index in range(len(arguments))]


class _Differentiated(torch.autograd.Function):
    """Does what torch.library.register_autograd does from torch 2.4 on, and supports higher orders too."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, derivative: Derivative, *arguments: object) -> Tensor:
        count = sum(x is None or isinstance(x, Tensor) for x in arguments)
        ctx.save_for_backward(*arguments[:count])
        ctx.derivative, ctx.settings = derivative, arguments[count:]
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arguments = (*ctx.saved_tensors, *ctx.settings)
        if torch.is_grad_enabled():  # create_graph=True
            return (None, None, *formula_gradients(ctx.derivative.formula, arguments, grad))
        return (None, None, *ctx.derivative.backward(grad, *arguments), *(None for _ in ctx.settings))


class _Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Operator, derivative: SavingDerivative, *arguments: object) -> tuple[Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            results = operator(*arguments)
        count = sum(x is None or isinstance(x, Tensor) for x in arguments)
        ctx.save_for_backward(*results, *arguments[derivative.unneeded : count])
        ctx.mark_non_differentiable(*results[derivative.outputs :])
        ctx.set_materialize_grads(False)
        ctx.derivative, ctx.settings, ctx.results = derivative, arguments[count:], len(results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        derivative, saved = ctx.derivative, ctx.saved_tensors
        grads, arguments = grads[: derivative.outputs], (*saved[ctx.results :], *ctx.settings)
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        if not torch.is_grad_enabled():
            found = derivative.backward(*grads, saved[: ctx.results], *arguments)
            return (None, None, *found, *(None for _ in ctx.settings))
        if derivative.formula is None:
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        return (None, None, *formula_gradients(derivative.formula, arguments, *grads))


def _needs_gradient(argument: object) -> bool:
    if isinstance(argument, (list, tuple)):
        return any(map(_needs_gradient, argument))
    return isinstance(argument, Tensor) and argument.requires_grad


def define(
    schema: str, run: Operator, allocate: Operator, derivative: Derivative | SavingDerivative | None = None
) -> Operator:
    """Registers an operator and returns it. One with no `derivative` raises if it is asked for gradients.

    `allocate` returns empty outputs of the shapes, types and strides that `run` returns.
    """
    name = _LIBRARY.define(schema)
    operator = getattr(torch.ops.mmgvt, name).default

    def with_autograd(*arguments: object) -> object:
        if isinstance(derivative, SavingDerivative):
            return list(_Saving.apply(operator, derivative, *arguments))
        if derivative is not None:
            return _Differentiated.apply(operator, derivative, *arguments)
        if torch.is_grad_enabled() and _needs_gradient(arguments):
            raise RuntimeError(f'mmgvt::{name} has no derivative: call it under torch.no_grad()')
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    _LIBRARY.impl(name, run, 'CompositeExplicitAutograd')
    _LIBRARY.impl(name, allocate, 'Meta')
    _LIBRARY.impl(name, with_autograd, 'Autograd')
    return operator
