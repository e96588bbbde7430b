"""Everything about a call, but for the weights, that decides whether a fast path may serve it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from . import torch_state


class Mode(NamedTuple):
    """The circumstances of one call."""

    backend: str  # as it was asked for
    device: str  # 'cpu', 'cuda', ...
    device_index: int
    dtype: torch.dtype  # the input's
    compute_dtype: torch.dtype  # that of matrix products, which autocast may lower
    gradients: bool  # whether autograd is recording
    compiling: bool
    exporting: bool
    transformed: bool  # by torch.func, or by forward-mode differentiation
    empty: bool  # the input has no values: its batch is empty, or it is on the meta device

    @staticmethod
    def of(backend: str, x: Tensor) -> Mode:
        """Returns the mode of a call on `x` that is made now."""
        exporting = torch_state.is_exporting()
        lowered = None if x.dtype == torch.float64 else torch_state.autocast_dtype(x.device.type)
        return Mode(
            backend=backend,
            device=x.device.type,
            device_index=x.device.index or 0,
            dtype=x.dtype,
            compute_dtype=x.dtype if lowered is None else lowered,
            gradients=torch.is_grad_enabled(),
            compiling=torch_state.is_compiling(),
            exporting=exporting,
            transformed=torch_state.is_transformed(),
            empty=not exporting and (x.is_meta or x.numel() == 0),
        )

    def formula_reason(self) -> str | None:
        """Returns why only a formula of torch's standard operators can serve this call, or None."""
        if self.exporting:
            return 'the model is being exported'
        if self.transformed:
            return 'a torch.func transform or forward-mode differentiation is active'
        return 'the input holds no values' if self.empty else None

    def inference_unsupported_reason(self) -> str | None:
        """Returns why a path with no backward pass cannot serve this call, or None."""
        return self.formula_reason() or ('gradients are being recorded' if self.gradients else None)
