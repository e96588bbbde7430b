"""Refuses, by its name, a setting that `Predictor` obeys and an export would not."""

from __future__ import annotations

from typing import Any, Collection

from mmengine.config import Config

from ...errors import InputError
from ...mm.config_nodes import loads_labels, pipeline_of, preprocessor_of, type_name
from ...mm.datasets import split_loading

_PREPROCESSORS = ('', 'DetDataPreprocessor', 'SegDataPreProcessor', 'ClsDataPreprocessor')  # '' is the model's default


def refuse(name: str, value: object, remedy: str = '--backbone exports the backbone.') -> InputError:
    """Returns the error for a setting that cannot be exported."""
    return InputError(f'An ONNX file would not compute what Predictor does with {name}={value!r}. {remedy}')


def require(name: str, value: object, supported: Collection[object]) -> None:
    """Refuses a setting whose value is not one of those that are `supported`."""
    if value not in supported:
        choices = ' or '.join(repr(each) for each in supported if each != '')
        raise refuse(name, value, f'It can be exported with {choices}, and --backbone exports the backbone.')


def require_type(name: str, part: object, supported: Collection[str]) -> None:
    """Refuses a part of the model whose class is not one of those that are `supported`."""
    require(f'{name}.type', None if part is None else type(part).__name__, supported)


def require_plain_preprocessor(cfg: Config) -> None:
    """Refuses a data preprocessor of another kind than the toolboxes' usual ones."""
    require('data_preprocessor.type', type_name(preprocessor_of(cfg)), _PREPROCESSORS)


def image_steps(cfg: Config) -> list[dict[str, Any]]:
    """Returns the steps of the test pipeline that change an image, between loading and packing it."""
    _, steps = split_loading(pipeline_of(cfg.test_dataloader))
    return [dict(step) for step in steps[:-1] if not loads_labels(step)]
