"""Finding and editing entries in a config's nested dicts."""

from __future__ import annotations

from typing import Iterator, Sequence

from mmengine.config import Config

TOOLBOXES = ('mmdet', 'mmseg', 'mmpretrain')


def dicts_in(node: object) -> Iterator[dict]:
    """Every dict nested in a piece of config, outermost first."""
    if isinstance(node, dict):
        yield node
    if isinstance(node, (dict, list, tuple)):
        for child in list(node.values() if isinstance(node, dict) else node):
            yield from dicts_in(child)


def type_name(node: object) -> str:
    """A config entry's type, without its scope."""
    kind = node.get('type', '') if isinstance(node, dict) else ''
    return getattr(kind, '__name__', str(kind)).rpartition('.')[2]


def backbones_in(model: object) -> list[dict]:
    """The settings of each GVTBackbone in a model's."""
    return [node for node in dicts_in(model) if type_name(node) == 'GVTBackbone']


def pipeline_of(dataloader: dict) -> list:
    """The pipeline of a dataloader's dataset, looking through wrappers such as RepeatDataset."""
    return next(node['pipeline'] for node in dicts_in(dataloader['dataset']) if 'pipeline' in node)


def preprocessor_of(cfg: Config) -> dict:
    """The data preprocessor's settings, which a config keeps in the model or beside it."""
    return cfg.model.get('data_preprocessor') or cfg.get('data_preprocessor') or {}


def takes_rgb(preprocessor: dict) -> bool:
    """Whether the model sees RGB. The toolboxes load images as BGR."""
    return bool(preprocessor.get('bgr_to_rgb') or preprocessor.get('to_rgb'))


def normalisation_of(cfg: Config) -> tuple[Sequence[float], Sequence[float], str]:
    """The mean and the deviation by which the model's input is normalised, and the order of its channels."""
    preprocessor, loader = preprocessor_of(cfg), pipeline_of(cfg.test_dataloader)[0]
    if 'mean' in loader:
        return loader['mean'], loader['std'], 'as in the files'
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
