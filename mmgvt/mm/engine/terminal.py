"""What a run shows in the terminal. The log file has everything."""

from __future__ import annotations

import logging
import shlex
from collections import Counter
from contextlib import ExitStack
from typing import TYPE_CHECKING, Callable, Mapping, Sequence

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ...network import GVT
from ...ops import choices
from ...utils.sharing import public_credit, public_name
from ..coco_metric import SUMMARY
from ..config_nodes import backbones_in, dicts_in, type_name
from ..model import unwrap

if TYPE_CHECKING:
    from .runner import GVTRunner

# How the messages begin that only the log file gets.
_DETAILS = (
    f'\n{"-" * 60}\nSystem environment',
    'Config:\n',
    'Hooks will be executed',
    'paramwise_options --',
    'Exp name:',
    'Distributed training is not used',
    'The prefix is not set in metric class',
    '"FileClient" will be deprecated',
    '"HardDiskBackend" is the alias',
    'GVT has no init_cfg',
    'Checkpoints will be saved to',
    'Evaluating ',
    'bbox_mAP_copypaste',
    'segm_mAP_copypaste',
)


def keep_details_off_the_terminal(runner: GVTRunner, logger: logging.Logger) -> None:
    """With log_level='DEBUG', they are shown too."""

    def is_shown(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith((*_DETAILS, *[SUMMARY] * runner.is_training))

    for handler in logger.handlers:
        if type(handler) is logging.StreamHandler and handler.level > logging.DEBUG:
            handler.addFilter(is_shown)


def table(rows: Mapping[str, str]) -> str:
    """Lines of a title and a text, for one message of the log."""
    return ''.join(f'\n  {title:9}{text}' for title, text in rows.items())


def scores_in_a_line(scores: Mapping[str, float]) -> str:
    """Such as 'box AP 41.2, mask AP 37.0'."""
    return ', '.join(f'{title} {value:.1f}' for title, value in scores.items())


def next_commands(work_dir: str) -> str:
    """What can be done with a trained model."""
    folder = shlex.quote(work_dir if not work_dir.startswith('-') else f'./{work_dir}')
    commands = f'predict {folder} IMAGES_OR_VIDEOS', f'test {folder} --data DIR --split test', f'export {folder}'
    return f'\n{"":11}'.join(f'mmgvt {command}' for command in commands)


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


def _weights(runner: GVTRunner, name: Callable[[str], str]) -> str:
    if runner.has_loaded:
        return f'{"resumed" if runner.iter else "loaded"} from {name(str(runner.loaded_from))}'
    starts = [backbone.get('init_cfg') for backbone in backbones_in(runner.cfg.get('model'))]
    if not starts:
        return 'as the config has them'
    if type_name(starts[0]) == 'Inherit':
        donors = [module.donor for module in runner.model.modules() if isinstance(module, GVT)]
        return f'inherited from {public_credit(donors[0])}' if donors[0] else 'as they were loaded'
    sources = [str(node['checkpoint']) for node in dicts_in(starts) if 'checkpoint' in node]
    return f'backbone from {name(sources[0])}' if sources else 'random'


def _facts(runner: GVTRunner, name: Callable[[str], str]) -> dict[str, str]:
    """Describes the run's data, model and weights. `name` gives the text for each path or URL."""
    return dict(Data=_data(runner, name), Model=_model(runner), Weights=_weights(runner, name))


def _backend(runner: Runner, made: Sequence[choices.Choice]) -> str:
    device = next(runner.model.parameters()).device.type
    is_mixed = 'Amp' in type(runner.optim_wrapper).__name__
    text = f'{runner.world_size} x {device}, {"mixed precision" if is_mixed else "float32"}'
    paths = Counter(choice.path for choice in made if choice.subject.startswith('block '))
    return text + ''.join(
        f'; {path} in {100 * count // sum(paths.values())}% of the blocks' for path, count in paths.items()
    )


class IntroduceHook(Hook):
    """Says what is trained, on what and from where; and after the first step, which path the blocks took."""

    priority = 'LOWEST'

    def __init__(self) -> None:
        self._recording = ExitStack()
        self._made: list[choices.Choice] | None = None

    def before_train(self, runner: GVTRunner) -> None:
        """The report repeats these facts. It is made to be shared, so it gets no whole path or URL."""
        runner.facts.update(_facts(runner, public_name))
        runner.logger.info(f'Training for {runner.max_iters:,} iterations{table(_facts(runner, str))}')
        self._made = self._recording.enter_context(choices.recording())
        runner.at_the_end.callback(self._recording.close)

    def after_train_iter(
        self, runner: GVTRunner, batch_idx: int, data_batch: object = None, outputs: object = None
    ) -> None:
        """Only after the first."""
        if self._made is not None:
            self._recording.close()
            runner.facts['Backend'], self._made = _backend(runner, self._made), None
            runner.logger.info(f'Backend: {runner.facts["Backend"]}')
