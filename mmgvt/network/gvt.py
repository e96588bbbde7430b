"""The network."""

from __future__ import annotations

import re
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .. import fusion, layers
from ..blocks import BLOCKS
from ..blocks.caformer import StarReLU
from ..blocks.nat import NATBlock, NeighborhoodMixer
from ..blocks.swin import WindowMixer
from ..layers.stems import STEMS, OutputNorm
from ..ops import backends
from ..utils import arguments
from . import dilation, presets, stamp
from .architecture import STAGES, Arch, Architecture
from .stage import Stage

MAX_IN_CHANNELS = 4096
INITS = ('unit-gain', 'small')
SMALL_MAPS = ('fit', 'pad')
_FIRST_DILATED_STAGE = {32: 4, 16: 3, 8: 2}  # by output stride
_RESNETS_DILATIONS = {(1, 1, 1, 2): 16, (1, 1, 2, 4): 8}  # with the output stride that each stands for
_NEVER_DECAYED = re.compile(r'norm|relative_position_bias_table|gate\.bias|shortcut_scale')


class GVT(layers.HasBackend, nn.Module):
    """Maps (B, in_channels, H, W) images to a tuple of NCHW maps, at strides 4, 8, 16 and 32 by default.

    Args:
        arch: A preset's name, or dict(embed_dims=, depths=, num_heads=[, mlp_ratio=, layer_scale=, stem=]).
        block: The local groups' base block; 'nat' unless the preset says otherwise.
        backend: 'auto', 'torch', 'cpu', 'triton' or 'natten'.
        in_channels: The images' channels.
        out_indices: The stages to return. Later stages are not built.
        output_stride: 32, or 16 or 8 to dilate the last stages. The weights are the same.
        drop_path_rate: The last block's. It rises evenly from 0 in the first.
        frozen_stages: -1 freezes nothing, 0 the stem, n the stem and the first n stages.
        norm_eval: Keeps batch norms in evaluation mode.
        with_cp: Recomputes each block in the backward pass, to save memory.
        init: How the blocks' linear layers are drawn: 'unit-gain' (deviation 1 / sqrt(inputs)) or 'small' (0.02).
            The default is 'unit-gain', but the ungrouped originals keep their authors' 'small'.
        small_maps: For a map that is smaller than a neighbourhood or a window: 'fit' these to it, or 'pad' it as the
            detectors and segmentors of NAT's and Swin's authors do. By default as in the checkpoint, or else 'fit'.
        settings: The fields of `mmgvt.blocks.Grouping`, such as `groups`; the base block's `Options`, such as
            `kernel_size`; and `layer_scale`, in place of the preset's.

    Example:
        >>> maps = GVT('mini', groups=2)(torch.randn(1, 3, 64, 64))
        >>> [x.shape[1] for x in maps]
        [128, 256, 512, 1024]
    """

    donor: str | None = None  # the pretrained model that the weights come from. Every checkpoint records it.

    def __init__(
        self,
        arch: Arch = 'tiny',
        block: str | None = None,
        *,
        backend: str = 'auto',
        in_channels: int = 3,
        out_indices: int | Sequence[int] = (0, 1, 2, 3),
        output_stride: int | None = None,
        drop_path_rate: float = 0.2,
        frozen_stages: int = -1,
        norm_eval: bool = False,
        with_cp: bool = False,
        init: str | None = None,
        small_maps: str | None = None,
        **settings: object,
    ) -> None:
        super().__init__()
        plan = self.architecture = Architecture.resolve(arch, block, settings)
        self._check_backend(backend)
        self.in_channels = arguments.integer('in_channels', in_channels, 1, MAX_IN_CHANNELS)
        self.out_indices = _stage_indices(out_indices)
        self.out_channels = [plan.channels(stage) for stage in self.out_indices]
        self.output_stride = _output_stride(output_stride, settings.get('dilations'))
        self.frozen_stages = arguments.integer('frozen_stages', frozen_stages, -1, STAGES)
        self.norm_eval = arguments.flag('norm_eval', norm_eval)
        arguments.number('drop_path_rate', drop_path_rate, 0, 1)
        arguments.flag('with_cp', with_cp)
        default_init = 'small' if isinstance(arch, str) and arch.lower() in presets.ORIGINALS else 'unit-gain'
        init = arguments.one_of('init', default_init if init is None else init, INITS)

        tokenizer, downsampler = STEMS[plan.stem]
        self.stem = tokenizer(in_channels, plan.embed_dims)
        self.stages = nn.ModuleList()
        for stage in range(self.out_indices[-1] + 1):
            downsample = downsampler(plan.channels(stage - 1)) if stage else nn.Identity()
            blocks = [BLOCKS[plan.block](spec, plan.options) for spec in plan.block_specs(stage, drop_path_rate)]
            self.stages.append(Stage(downsample, blocks, with_cp))
        for index, channels in zip(self.out_indices, self.out_channels):
            self.add_module(f'norm{index}', OutputNorm(channels))
        if init == 'unit-gain':
            layers.init_unit_gain(self.stages)
        self._chosen_small_maps = small_maps and arguments.one_of('small_maps', small_maps, SMALL_MAPS)
        self.adopt_small_maps('fit')
        self._register_state_dict_hook(_write_stamp)
        self.set_backend(backend)
        self.train()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Returns one contiguous NCHW map for each of `out_indices`."""
        if not torch.jit.is_tracing() and (images.dim() != 4 or images.shape[1] != self.in_channels):
            raise ValueError(f'Expected (B, in_channels={self.in_channels}, H, W) images, got {tuple(images.shape)}')
        maps = enumerate(self.stage_outputs(images))
        return tuple(getattr(self, f'norm{index}')(x) for index, x in maps if index in self.out_indices)

    def stage_outputs(self, images: Tensor) -> Iterator[Tensor]:
        """Yields each stage's NHWC map in turn, before its output norm."""
        x, dilated_sizes = self.tokenize(images), []
        for index, stage in enumerate(self.stages):
            if index >= _FIRST_DILATED_STAGE[self.output_stride]:
                dilated_sizes.append(x.shape[1:3])
                x = dilation.shifted_copies(x)
            x = stage(x)
            yield dilation.interleaved(x, dilated_sizes)

    def tokenize(self, images: Tensor) -> Tensor:
        """Runs the stem, from NCHW images to NHWC tokens at stride 4."""
        return fusion.run_stem(self.stem, images, self.backend)

    def set_backend(self, name: str) -> GVT:
        """Switches every layer to another backend, and returns the network. The weights stay as they are."""
        self._check_backend(name)
        layers.set_backend(self, name)
        return self

    def _check_backend(self, name: str) -> None:
        options = self.architecture.options
        allowed = [
            backend for backend in backends.BACKENDS if backend != 'natten' or isinstance(options, NATBlock.Options)
        ]
        arguments.one_of(f'backend (for block={self.architecture.block!r})', name, allowed)
        if name == 'natten' and isinstance(options, NATBlock.Options) and options.position == 'bias':
            backends.require(name, backends.NATTEN_HAS_NO_BIAS)
        backends.require(name, backends.missing_reason(name))

    def train(self, mode: bool = True) -> GVT:
        """Sets the mode, but leaves frozen stages and, with `norm_eval`, batch norms in evaluation mode."""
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

    def adopt_small_maps(self, rule: str) -> None:
        """Takes the `small_maps` that some weights were trained with, unless the constructor was given a value."""
        self.small_maps = self._chosen_small_maps or rule
        for module in self.modules():
            if isinstance(module, (NeighborhoodMixer, WindowMixer)):
                module.pads_small_maps = self.small_maps == 'pad'

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: stamp.Metadata, *rest: Any) -> None:
        if rule := stamp.small_maps_of(metadata):
            self.adopt_small_maps(rule)
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def no_weight_decay(self) -> set[str]:
        """Returns the names of the norms, bias tables, gates' biases, shortcuts' scales and StarReLU's scalars."""
        activations = tuple(f'{name}.' for name, module in self.named_modules() if isinstance(module, StarReLU))
        names = (name for name, _ in self.named_parameters())
        return {name for name in names if _NEVER_DECAYED.search(name) or name.startswith(activations)}

    def get_layer_depth(self, param_name: str, prefix: str = '') -> tuple[int, int]:
        """Returns (depth, number of depths) for layer-wise lr decay. The stem is 0; output norms and heads are last."""
        depths = self.architecture.depths
        total = sum(depths) + 2
        if param_name.startswith(f'{prefix}stem.'):
            return 0, total
        match = re.match(rf'{re.escape(prefix)}stages\.(\d+)\.(?:blocks\.(\d+))?', param_name)
        if match is None:
            return total - 1, total
        return sum(depths[: int(match[1])]) + int(match[2] or 0) + 1, total


def _write_stamp(network: GVT, state: object, prefix: str, metadata: dict[str, object]) -> None:
    stamp.write(network.architecture, network.donor, network.small_maps, metadata)


def _output_stride(given: int | None, dilations: object) -> int:
    if given is not None:
        return arguments.one_of('output_stride', given, _FIRST_DILATED_STAGE)
    for resnets, stride in _RESNETS_DILATIONS.items():
        if dilations in (resnets, list(resnets)):
            raise ValueError(
                f"dilations={resnets} is how a ResNet gets a stride of {stride}, but here it would only dilate NAT's "
                f'neighbourhoods. Give output_stride={stride} instead, or keep them and add output_stride=32.'
            )
    return 32


def _stage_indices(given: object) -> tuple[int, ...]:
    listed = given if isinstance(given, (list, tuple, range)) else [given]
    indices = tuple(arguments.integer('each of out_indices', index, -STAGES, STAGES - 1) % STAGES for index in listed)
    if not indices or list(indices) != sorted(set(indices)):
        raise ValueError(f'out_indices must name at least one stage, in increasing order; got {given!r}')
    return indices
