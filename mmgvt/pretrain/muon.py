"""An optimiser that uses Muon for each group's matrix, and AdamW for the other parameters."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from ..layers import GroupedLinear

# Muon's polynomial (Jordan et al., 2024). Each use moves a matrix's singular values towards 1.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315
_ITERATIONS = 4
_ADAM_RMS = 0.2  # about the root mean square of AdamW's update, so that both can share a learning rate
_MOMENTUM = 0.9
_MIN_RATE_FACTOR, _MAX_RATE_FACTOR = 0.1, 8.0  # so that a layer of zeros can move


def orthogonalize(matrices: Tensor) -> Tensor:
    """Returns (N, rows, columns) matrices with the same singular vectors, and singular values near 1.

    The iteration runs on the Gram matrix of the shorter side, which an FFN's weights make four times as small.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    matrices = matrices / (matrices.abs().amax((1, 2), keepdim=True) + 1e-30)
    gram = matrices @ matrices.mT
    bound = torch.linalg.matrix_norm(gram, keepdim=True) + 1e-30  # on the largest singular value, squared
    gram, total = gram / bound, None
    for iteration in range(_ITERATIONS):
        factor = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        factor.diagonal(dim1=1, dim2=2).add_(_LINEAR)
        total = factor * bound.rsqrt() if total is None else factor @ total
        if iteration < _ITERATIONS - 1:
            gram = factor @ gram @ factor
    assert total is not None
    return total @ matrices


def parameter_groups(model: nn.Module, max_side: int | None = None) -> list[dict[str, Any]]:
    """Returns the trainable parameters in the groups that `Muon` takes. Only matrices and filters decay.

    Muon gets the grouped layers' matrices. With `max_side`, it gets every matrix and filter whose shorter side is at
    most that long, since its cost grows with the cube of that side.
    """
    groups_of: dict[Tensor, int] = {x.weight: x.groups for x in model.modules() if isinstance(x, GroupedLinear)}
    if max_side:
        weights = (layer.weight for layer in model.modules() if isinstance(layer, (nn.Linear, nn.Conv2d)))
        groups_of = {**dict.fromkeys(weights, 1), **groups_of}
        groups_of = {x: n for x, n in groups_of.items() if min(len(x) // n, x[0].numel()) <= max_side}
    kinds: dict[tuple[int, bool], list[Tensor]] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            decays = weight.dim() > 1 and not name.endswith('relative_position_bias_table')
            kinds.setdefault((groups_of.get(weight, 0), decays), []).append(weight)
    return [
        dict(params=weights, matrices=matrices, **({} if decays else dict(weight_decay=0.0)))
        for (matrices, decays), weights in kinds.items()
    ]


class Muon(torch.optim.Optimizer):
    """Updates each weight of a parameter group with `matrices=n` as n stacked matrices, or with 0 by AdamW.

    AdamW takes `adamw_share` of the rate. At the full rate, a few steps would undo much of a least-squares fit.

    With `reference_rms`, the rate is that of a matrix or filter with this root mean square. Each other one gets a rate
    in proportion to its own at the first step, so that one rate suits trained layers of any size and scale.
    """

    def __init__(
        self,
        params: Iterable[dict[str, Any]],
        lr: float,
        weight_decay: float = 0.0,
        adamw_share: float = 0.2,
        reference_rms: float | None = None,
    ) -> None:
        self.adamw_share, self.reference_rms = adamw_share, reference_rms
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, matrices=0, betas=(_MOMENTUM, 0.95), eps=1e-8))

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group['params'] if weight.grad is not None]
            if weights:
                (self._muon_step if group['matrices'] else self._adamw_step)(group, weights)

    def _state_of(self, weights: list[Tensor], name: str) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.tensor(0.0) if name == 'step' else torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]

    def _rate_factor(self, weight: Tensor) -> float:
        if not self.reference_rms or weight.dim() < 2:
            return 1.0
        if 'rms' not in self.state[weight]:
            self.state[weight]['rms'] = float(weight.square().mean().sqrt())
        return min(_MAX_RATE_FACTOR, max(_MIN_RATE_FACTOR, self.state[weight]['rms'] / self.reference_rms))

    def _muon_step(self, group: dict[str, Any], weights: list[Any]) -> None:
        for shape in dict.fromkeys(weight.shape for weight in weights):
            same_shape = [weight for weight in weights if weight.shape == shape]
            gradients, momenta = [weight.grad for weight in same_shape], self._state_of(same_shape, 'momentum')
            torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
            ahead = torch.stack(torch._foreach_lerp(gradients, momenta, _MOMENTUM))  # Nesterov's momentum
            updates = orthogonalize(ahead.reshape(len(same_shape) * group['matrices'], -1, shape[1:].numel()))
            scale = _ADAM_RMS * max(updates.shape[1:]) ** 0.5
            if group['weight_decay']:
                torch._foreach_mul_(same_shape, 1 - group['lr'] * group['weight_decay'])
            each = updates.reshape(-1, *shape).unbind()
            torch._foreach_mul_(each, list(map(self._rate_factor, same_shape)))
            torch._foreach_add_(same_shape, each, alpha=-group['lr'] * scale)

    def _adamw_step(self, group: dict[str, Any], weights: list[Any]) -> None:
        beta1, beta2 = group['betas']
        settings = dict(weight_decay=group['weight_decay'], eps=group['eps'], beta1=beta1, beta2=beta2)
        settings.update(amsgrad=False, maximize=False)
        by_factor: dict[float, list[Any]] = {}
        for weight in weights:
            by_factor.setdefault(self._rate_factor(weight), []).append(weight)
        for factor, same_rate in by_factor.items():
            means, squares, steps = (self._state_of(same_rate, name) for name in ('exp_avg', 'exp_avg_sq', 'step'))
            rate = factor * group['lr'] * self.adamw_share
            adamw(same_rate, [weight.grad for weight in same_rate], means, squares, [], steps, lr=rate, **settings)
