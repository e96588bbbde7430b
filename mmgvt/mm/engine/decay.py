"""Weight decay as the backbone asks for it, and layer-wise lr decay in every toolbox."""

from __future__ import annotations

import math

from mmengine.logging import print_log
from mmengine.optim import DefaultOptimWrapperConstructor, OptimWrapper
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn
from torch.optim import Optimizer

from ...errors import InputError
from ...network import GVT
from ...network.architecture import STAGES
from ...utils import arguments
from ..model import unwrap


def exempt_from_decay(optimizer: Optimizer, model: nn.Module, may_add_groups: bool) -> None:
    """Turns weight decay off for each GVT's `no_weight_decay()` parameters, in a new parameter group if need be."""
    networks = [module for module in model.modules() if isinstance(module, GVT)]
    exempt = {id(network.get_parameter(name)) for network in networks for name in network.no_weight_decay()}
    changed = 0
    for group in [group for group in optimizer.param_groups if group.get('weight_decay')]:
        exempted = [parameter for parameter in group['params'] if id(parameter) in exempt]
        if len(exempted) == len(group['params']):
            group['weight_decay'] = 0.0
        elif exempted and may_add_groups:
            group['params'] = [parameter for parameter in group['params'] if id(parameter) not in exempt]
            optimizer.add_param_group({**group, 'params': exempted, 'weight_decay': 0.0})
        else:
            continue
        changed += len(exempted)
    if changed:
        print_log(
            f"{changed} of the backbone's norms, bias tables and scales are exempted from weight decay", 'current'
        )


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class GVTLayerDecayConstructor(DefaultOptimWrapperConstructor):
    """Multiplies the learning rate by `decay_rate` for each level below the heads, on top of mmengine's own options.

    `paramwise_cfg` has `decay_rate`, and may have `decay_type`: with 'layer_wise' each block is a level, and with
    'stage_wise' each stage. `num_layers` spreads the blocks over that many levels instead. The stem is one level.
    """

    def __call__(self, model: nn.Module) -> OptimWrapper:
        network, settings = getattr(unwrap(model), 'backbone', None), self.paramwise_cfg
        if not isinstance(network, GVT):
            raise InputError('GVTLayerDecayConstructor needs a model whose backbone is a GVTBackbone')
        rate = settings.get('decay_rate', settings.get('layer_decay_rate'))
        rate = arguments.number('paramwise_cfg.decay_rate', rate, 0)
        kind = arguments.one_of('decay_type', settings.get('decay_type', 'layer_wise'), ('layer_wise', 'stage_wise'))
        below = {
            id(parameter): _levels_below_the_heads(network, name, kind, settings.get('num_layers'))
            for name, parameter in network.named_parameters()
        }
        wrapper = super().__call__(model)
        for group in wrapper.optimizer.param_groups:
            group['lr'] *= rate ** below.get(id(group['params'][0]), 0)
        return wrapper


def _levels_below_the_heads(network: GVT, name: str, kind: str, levels: int | None) -> int:
    depth, total = network.get_layer_depth(name)
    if depth == total - 1:
        return 0
    if kind == 'stage_wise':
        return STAGES - int(name.split('.')[1]) if depth else STAGES + 1
    blocks = total - 2
    return (levels or blocks) + 1 - math.ceil(depth * (levels or blocks) / blocks)
