"""Finding and editing entries in a config's nested dicts."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator, Sequence

from mmengine.config import Config

from ..weights.work_dir import INDEX_FOLDER

TOOLBOXES = ('mmdet', 'mmseg', 'mmpretrain')
LOADERS = {'train_dataloader': 'train', 'val_dataloader': 'val', 'test_dataloader': 'val'}  # with the split of each


def dicts_in(node: object) -> Iterator[dict]:
    """Yields every dict nested in a config or a piece of one, outermost first."""
    if isinstance(node, Config):
        node = list(node.values())
    if isinstance(node, dict):
        yield node
    if isinstance(node, (dict, list, tuple)):
        for child in list(node.values() if isinstance(node, dict) else node):
            yield from dicts_in(child)


def type_name(node: object) -> str:
    """Returns a config entry's type, without its scope."""
    kind = node.get('type', '') if isinstance(node, dict) else ''
    return getattr(kind, '__name__', str(kind)).rpartition('.')[2]


def is_standard(node: object, name: str, scopes: Sequence[str] = ('mmengine', *TOOLBOXES)) -> bool:
    """Whether a config entry names the class `name` of one of `scopes`, and not another package's class."""
    if not isinstance(node, dict) or type_name(node) != name:
        return False
    kind = node['type']
    path = kind if isinstance(kind, str) else f'{kind.__module__}.{name}'
    return (path.partition('.')[0] if '.' in path else node.get('_scope_', scopes[0])) in scopes


def loaders_of(cfg: Config) -> dict[str, str]:
    """Returns the names of the dataloaders that a config has, with the split that each reads."""
    return {loader: split for loader, split in LOADERS.items() if cfg.get(loader)}


def has_index(cfg: Config) -> bool:
    """Whether --data has fitted the config, which then reads annotation files from a work folder."""
    paths = [Path(inner_dataset(cfg[loader].dataset).get('ann_file') or '') for loader in loaders_of(cfg)]
    return any(path.is_absolute() and path.parent.name == INDEX_FOLDER for path in paths)


def is_wrapper(dataset: object) -> bool:
    """Whether a dataset's settings wrap other datasets, as RepeatDataset and ConcatDataset do."""
    return isinstance(dataset, dict) and bool(type_name(dataset.get('dataset')) or dataset.get('datasets'))


def inner_dataset(dataset: dict) -> dict:
    """Returns the settings of the first dataset that reads files, looking through any wrappers."""
    return inner_dataset(dataset.get('dataset') or dataset['datasets'][0]) if is_wrapper(dataset) else dataset


def backbones_in(model: object) -> list[dict]:
    """Returns the settings of each GVTBackbone within a model's settings."""
    return [node for node in dicts_in(model) if type_name(node) == 'GVTBackbone']


def drop_starting_weights(settings: object) -> None:
    """Removes, in place, each setting that names pretrained or inherited weights to start from."""
    for node in dicts_in(settings):
        node.pop('pretrained', None)
        if any(type_name(start) in ('Pretrained', 'Inherit') for start in dicts_in(node.get('init_cfg'))):
            node['init_cfg'] = None


def pipeline_of(dataloader: dict) -> list:
    """Returns the pipeline of a dataloader's dataset, looking through any wrappers."""
    return inner_dataset(dataloader['dataset'])['pipeline']


def preprocessor_of(cfg: Config) -> dict:
    """Returns the data preprocessor's settings, which a config keeps in the model or beside it."""
    return cfg.model.get('data_preprocessor') or cfg.get('data_preprocessor') or {}


def takes_rgb(preprocessor: dict) -> bool:
    """Whether the model sees RGB. The toolboxes load images as BGR."""
    return any(map(preprocessor.get, ('bgr_to_rgb', 'rgb_to_bgr', 'to_rgb')))  # each reverses the channels


def normalization_of(cfg: Config) -> tuple[Sequence[float], Sequence[float], str]:
    """Returns the mean and the deviation by which the model's input is normalised, and the order of its channels."""
    preprocessor = preprocessor_of(cfg)
    for step in pipeline_of(cfg.test_dataloader):
        if type_name(step) == 'LoadNormalizedImage':
            return step['mean'], step['std'], 'as in the files'
    order = 'RGB' if takes_rgb(preprocessor) else 'BGR'
    return preprocessor.get('mean') or [0.0], preprocessor.get('std') or [1.0], order


def loads_labels(step: dict) -> bool:
    """Whether a pipeline's step reads the ground truth."""
    return type_name(step).startswith(('LoadAnnotations', 'LoadLabelMap'))


def replace_steps(steps: Sequence[dict], kind: str, replacement: dict) -> None:
    """Rewrites, in place, each of `steps` whose type is `kind`."""
    for step in steps:
        if type_name(step) == kind:
            step.clear()
            step.update(replacement)
