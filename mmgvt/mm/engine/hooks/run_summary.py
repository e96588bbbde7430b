"""Telling the user what is trained, on what, from which weights and by which kernels."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from typing import Any, Callable, Sequence

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ....network import GVT
from ....ops import choices
from ....utils.sharing import public_credit, public_name
from ...config_nodes import backbones_in, dicts_in, type_name
from ...model import unwrap
from ...terminal import table
from ..state import state_of


@HOOKS.register_module()
class RunSummaryHook(Hook):
    """Logs the data, the model and the weights before the first step, and the blocks' backend after it."""

    priority = 97

    def __init__(self) -> None:
        self._recording = ExitStack()
        self._choices: list[choices.Choice] | None = None

    def before_train(self, runner: Runner) -> None:
        state_of(runner).facts.update(_facts(runner, public_name))  # the report is shared, so it gets no whole path
        runner.logger.info(f'Training for {runner.max_iters:,} iterations{table(_facts(runner, str))}')
        self._choices = self._recording.enter_context(choices.recording())
        state_of(runner).cleanup.callback(self._recording.close)

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        if self._choices is not None:
            self._recording.close()
            backend = state_of(runner).facts['Backend'] = _backend(runner, self._choices)
            self._choices = None
            runner.logger.info(f'Backend: {backend}')


def _data(runner: Runner, name: Callable[[str], str]) -> str:
    dataset = runner.train_dataloader.dataset
    counts = [f'{len(dataset):,} training samples']
    counts += [f'{len(runner.val_dataloader.dataset):,} for validation'] if runner.val_loop else []
    classes = getattr(dataset, 'metainfo', {}).get('classes')
    roots = [node['data_root'] for node in dicts_in(runner.cfg.get('train_dataloader')) if node.get('data_root')]
    return ', '.join(
        [*counts, *([f'{len(classes)} classes'] if classes else []), *(f'in {name(root)}' for root in roots[:1])]
    )


def _model(runner: Runner) -> str:
    model = unwrap(runner.model)
    text = f'{type(model).__name__}, {sum(each.numel() for each in model.parameters()) / 1e6:.1f}M parameters'
    for network in (module for module in model.modules() if isinstance(module, GVT)):
        plan = network.architecture
        text += (
            f'; {plan.block} blocks in {plan.grouping.groups} group(s), width {plan.embed_dims}, depths {plan.depths}'
        )
    return text


def _weights(runner: Runner, name: Callable[[str], str]) -> str:
    if source := state_of(runner).loaded_from:
        return f'{"resumed" if runner.iter else "loaded"} from {name(source)}'
    init_cfgs = [backbone.get('init_cfg') for backbone in backbones_in(runner.cfg.get('model'))]
    if not init_cfgs:
        return 'as the config has them'
    if type_name(init_cfgs[0]) == 'Inherit':
        donors = [module.donor for module in runner.model.modules() if isinstance(module, GVT)]
        return f'inherited from {public_credit(donors[0])}' if donors[0] else 'as they were loaded'
    sources = [str(node['checkpoint']) for node in dicts_in(init_cfgs) if 'checkpoint' in node]
    return f'backbone from {name(sources[0])}' if sources else 'random'


def _facts(runner: Runner, name: Callable[[str], str]) -> dict[str, str]:
    """Describes the run's data, model and weights. `name` gives the text for each path or URL."""
    return dict(Data=_data(runner, name), Model=_model(runner), Weights=_weights(runner, name))


def _backend(runner: Runner, paths_taken: Sequence[choices.Choice]) -> str:
    device = next(runner.model.parameters()).device.type
    is_mixed = 'Amp' in type(runner.optim_wrapper).__name__
    text = f'{runner.world_size} x {device}, {"mixed precision" if is_mixed else "float32"}'
    paths = Counter(choice.path for choice in paths_taken if choice.subject.startswith('block '))
    return text + ''.join(
        f'; {path} in {100 * count // sum(paths.values())}% of the blocks' for path, count in paths.items()
    )
