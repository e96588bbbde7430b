"""The re-scaling gate, the only place where the groups of a block meet (the paper's Eq. 9-12)."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The gate scales the shortcut too, so it must start open: sigmoid(4) = 0.98. `Gate.bias` stores b - 4, so that
# weight decay in a config that knows nothing of GVT pulls the gate towards open, not towards one half.
GATE_OFFSET = 4.0


class Gate(nn.Module):
    """Scales each channel by sigmoid(W mean(x) + b), where the mean is over the whole map."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(channels, channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def scale(self, mean: Tensor) -> Tensor:
        """Returns (B, C) factors for (B, C) means. The float32 bias keeps the sigmoid in float32 under autocast."""
        return torch.sigmoid(F.linear(mean, self.weight) + (self.bias + GATE_OFFSET))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale(x.mean((1, 2)))[:, None, None]

    def extra_macs(self, x: Tensor) -> int:
        return len(x) * self.weight.numel()
