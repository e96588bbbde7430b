"""The grouped feed-forward network."""

from __future__ import annotations

from typing import Callable

from torch import Tensor, nn

from .grouped import GroupedLinear


class FFN(nn.Module):
    """Computes fc2(act(fc1(x))) in each group. `output_act` adds the second activation of the paper's Eq. 8."""

    def __init__(
        self,
        groups: int,
        width: int,
        hidden: int,
        output_act: bool = False,
        act: Callable[[], nn.Module] = nn.GELU,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.fc1 = GroupedLinear(groups, width, hidden, bias)
        self.act = act()
        self.fc2 = GroupedLinear(groups, hidden, width, bias)
        self.output_act = act() if output_act else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.output_act(self.fc2(self.act(self.fc1(x))))
