"""The Group Vision Transformer, in torch alone."""

from __future__ import annotations

import re
from contextlib import contextmanager, nullcontext
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from . import architecture, arguments
from .blocks import BLOCKS, BlockSpec, GroupedBlock
from .layers.stems import STEMS, OutputNorm
from .ops import backends
from .weights import stamp


@contextmanager
def _statistics_kept(norms: list[Any]) -> Iterator[None]:
    """Recomputing a block must not count its batch a second time."""
    before = [(norm.momentum, norm.num_batches_tracked.clone()) for norm in norms]
    for norm in norms:
        norm.momentum = 0.0
    try:
        yield
    finally:
        for norm, (momentum, batches) in zip(norms, before):
            norm.momentum = momentum
            norm.num_batches_tracked.copy_(batches)


def _checkpointed(block: nn.Module, x: Tensor) -> Tensor:
    norms = [module for module in block.modules() if isinstance(module, _BatchNorm)]
    if not norms:
        return checkpoint(block, x, use_reentrant=False)
    return checkpoint(block, x, use_reentrant=False, context_fn=lambda: (nullcontext(), _statistics_kept(norms)))


class Stage(nn.Module):
    def __init__(self, downsample: nn.Module, blocks: list[GroupedBlock], with_cp: bool) -> None:
        super().__init__()
        self.downsample, self.blocks, self.with_cp = downsample, nn.ModuleList(blocks), with_cp

    def forward(self, x: Tensor) -> Tensor:
        x = self.downsample(x)
        first = self.blocks[0]
        out = first.run_fused(self.blocks, x) if isinstance(first, GroupedBlock) else None
        if out is not None:
            return out
        for block in self.blocks:
            x = _checkpointed(block, x) if self.with_cp and self.training and torch.is_grad_enabled() else block(x)
        return x


class GVT(nn.Module):
    """Maps (B, in_channels, H, W) images to a tuple of NCHW maps, at strides 4, 8, 16 and 32 by default.

    Args:
        arch: A preset's name, or dict(embed_dims=, depths=, num_heads=[, mlp_ratio=, layer_scale=, stem=]).
        block: The local groups' base block; 'nat' unless the preset says otherwise.
        groups: Groups of channels; 4 unless the preset says otherwise.
        global_groups: How many of them use ViT attention; 1, or 0 if there is only one group.
        global_grid: Global attention sees at most this many keys per side. None keeps every key.
        rescale: Whether blocks end with the gate; True unless the preset says otherwise.
        group_attention, group_ffn: False runs that half of each block ungrouped (the paper's Table 7).
        ffn_output_act: Adds an activation after the FFN's second layer (the paper's Eq. 8).
        backend: 'auto', 'torch', 'cpu', 'triton' or 'natten'.
        out_indices: The stages to return. Later stages are not built.
        frozen_stages: -1 freezes nothing, 0 the stem, n the stem and the first n stages.
        norm_eval: Keeps batch norms in evaluation mode.
        with_cp: Recomputes each block in the backward pass, to save memory.
        options: The base block's own arguments, such as `kernel_size`.
    """

    def __init__(
        self,
        arch: str | Mapping = 'tiny',
        block: str | None = None,
        groups: int | None = None,
        global_groups: int | None = None,
        global_grid: int | None = 14,
        rescale: bool | None = None,
        group_attention: bool = True,
        group_ffn: bool = True,
        ffn_output_act: bool = False,
        backend: str = 'auto',
        in_channels: int = 3,
        out_indices: int | Sequence[int] = (0, 1, 2, 3),
        drop_path_rate: float = 0.2,
        frozen_stages: int = -1,
        norm_eval: bool = False,
        with_cp: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        plan = self.architecture = architecture.resolve(
            arch,
            block,
            groups,
            global_groups,
            global_grid,
            rescale,
            group_attention,
            group_ffn,
            ffn_output_act,
            options,
        )
        arguments.one_of(f'backend (for block={plan.block!r})', backend, BLOCKS[plan.block].backends)
        reason = backends.missing(backend, has_bias=False)
        if reason:
            raise backends.BackendError(f'backend={backend!r} cannot run: {reason}')
        self.in_channels = arguments.integer('in_channels', in_channels)
        self.out_indices = _stage_indices(out_indices)
        self.out_channels = [plan.embed_dims << index for index in self.out_indices]
        self.frozen_stages = arguments.integer('frozen_stages', frozen_stages, -1, architecture.STAGES)
        self.norm_eval = arguments.flag('norm_eval', norm_eval)
        arguments.number('drop_path_rate', drop_path_rate, 0, 1)
        arguments.flag('with_cp', with_cp)

        tokenizer, downsampler = STEMS[plan.stem]
        self.stem = tokenizer(in_channels, plan.embed_dims)
        self.stages = nn.ModuleList()
        for stage in range(self.out_indices[-1] + 1):
            downsample = downsampler(plan.embed_dims << stage - 1) if stage else nn.Identity()
            blocks = [self._block(stage, index, drop_path_rate, backend) for index in range(plan.depths[stage])]
            self.stages.append(Stage(downsample, blocks, with_cp))
        for index, channels in zip(self.out_indices, self.out_channels):
            self.add_module(f'norm{index}', OutputNorm(channels, backend))
        self._register_state_dict_hook(stamp.write)
        self.train()

    def _block(self, stage: int, index: int, drop_path_rate: float, backend: str) -> GroupedBlock:
        plan = self.architecture
        spec = BlockSpec(
            channels=plan.embed_dims << stage,
            heads=plan.num_heads[stage],
            stage=stage,
            index=index,
            groups=plan.groups,
            global_groups=plan.global_groups,
            global_grid=plan.global_grid,
            mlp_ratio=plan.mlp_ratio,
            layer_scale=plan.layer_scale[stage],
            drop_path=drop_path_rate * (sum(plan.depths[:stage]) + index) / (sum(plan.depths) - 1),
            rescale=plan.rescale,
            group_attention=plan.group_attention,
            group_ffn=plan.group_ffn,
            ffn_output_act=plan.ffn_output_act,
            backend=backend,
        )
        return BLOCKS[plan.block](spec, plan.options)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if not torch.jit.is_tracing() and (images.dim() != 4 or images.shape[1] != self.in_channels):
            raise ValueError(f'Expected (B, in_channels={self.in_channels}, H, W) images, got {tuple(images.shape)}')
        x, maps = self.stem(images), []
        for index, stage in enumerate(self.stages):
            x = stage(x)
            if index in self.out_indices:
                maps.append(getattr(self, f'norm{index}')(x))
        return tuple(maps)

    def train(self, mode: bool = True) -> Any:
        super().train(mode)
        if self.frozen_stages >= 0:
            norms = [getattr(self, f'norm{index}') for index in self.out_indices if index < self.frozen_stages]
            for module in (self.stem, *self.stages[: self.frozen_stages], *norms):
                module.eval().requires_grad_(False)
        if self.norm_eval:
            for module in self.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        return self

    def get_layer_depth(self, param_name: str, prefix: str = '') -> tuple[int, int]:
        """(depth, number of depths) for layer-wise lr decay: the stem is 0, and output norms and heads come last."""
        depths = self.architecture.depths
        total = sum(depths) + 2
        if param_name.startswith(f'{prefix}stem.'):
            return 0, total
        match = re.match(rf'{re.escape(prefix)}stages\.(\d+)\.(?:blocks\.(\d+))?', param_name)
        if match is None:
            return total - 1, total
        return sum(depths[: int(match[1])]) + int(match[2] or 0) + 1, total


def _stage_indices(given: Any) -> tuple[int, ...]:
    count = architecture.STAGES
    listed = given if isinstance(given, (list, tuple, range)) else [given]
    indices = tuple(arguments.integer('each of out_indices', index, -count, count - 1) % count for index in listed)
    if not indices or list(indices) != sorted(set(indices)):
        raise ValueError(f'out_indices must name at least one stage, in increasing order; got {given!r}')
    return indices
