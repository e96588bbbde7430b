"""Rewrites a detector's config for tiles."""

from __future__ import annotations

from typing import Sequence

from mmengine.config import Config

from ....data import DatasetIndex
from ....data.records import AnnotatedImage
from ....errors import InputError
from ...config_nodes import pipeline_of, replace_steps, type_name
from ...datasets import split_loading
from ...tiles.plan import TilePlan, plan_tiles
from ..size import scale_sizes
from .max_dets import max_dets_for_image

TILED = 'TiledDetector'


def _test_scale(cfg: Config) -> Sequence[int] | None:
    loader = cfg.get('test_dataloader') or cfg.get('val_dataloader')
    steps = [
        step for step in (pipeline_of(loader) if loader else ()) if 'Resize' in type_name(step) and step.get('scale')
    ]
    if len(steps) != 1:
        return None
    return [steps[0]['scale']] * 2 if isinstance(steps[0]['scale'], int) else steps[0]['scale']


def fit_tiles(cfg: Config, index: DatasetIndex[AnnotatedImage], is_allowed: bool, max_objects: int) -> int:
    """Turns tiles on if the data needs them. Returns how many of an image's `max_objects` the model sees at once."""
    if type_name(cfg.model) == TILED and not is_allowed:
        raise InputError(f'--no-tiles cannot undo a {TILED}. Give the config that its run began from.')
    if type_name(cfg.model) == TILED:
        index.note(f'The config is of a {TILED}, so it keeps its tiles of {cfg.model.tiles.window} pixels.')
    elif (scale := _test_scale(cfg)) and (plan := plan_tiles(index.splits['train'], scale)):
        loss = f'Resizing would shrink the median object from {plan.object_side:.0f} to {plan.shrunk_side:.1f} pixels.'
        if is_allowed:
            _use_tiles(cfg, plan, plan.size / min(scale))
            index.note(
                f'{loss} So the model trains, tests and predicts on tiles of {plan.window} pixels, and on the whole '
                f'image for large objects. An epoch takes {plan.per_image} tiles from each image. '
                '--no-tiles turns this off.'
            )
        else:
            index.note(f'{loss} Without tiles, few will be found.')
    if type_name(cfg.model) != TILED:
        return max_objects
    cfg.model.tiles.max_per_img = max_dets_for_image(max_objects)
    return min(max_objects, cfg.model.tiles.max_objects)


def _use_tiles(cfg: Config, plan: TilePlan, growth: float) -> None:
    """Makes training crop tiles, and multiplies its resize scales by `growth`. Testing then resizes nothing."""
    training = pipeline_of(cfg.train_dataloader)
    replace_steps(training, 'LoadImageFromFile', dict(type='LoadColourWindow'))
    scale_sizes(cfg.train_dataloader.dataset, growth)
    tiles = dict(window=plan.window, overlap=plan.overlap, size=plan.size, whole_image=True)
    training.insert(0, dict(type='RandomTile', **tiles))
    cfg.train_dataloader.dataset = dict(
        type='RepeatDataset', times=plan.per_image, dataset=cfg.train_dataloader.dataset
    )
    for loader in filter(None, (cfg.get('val_dataloader'), cfg.get('test_dataloader'))):
        load, (*_, pack) = split_loading(pipeline := pipeline_of(loader))
        identity_resize = dict(type='Resize', scale_factor=1.0, keep_ratio=True)  # only to set `scale_factor`
        pipeline[:] = [*load, identity_resize, dict(type='LoadAnnotations', with_bbox=True), pack]
    cfg.pop('tta_pipeline', None)
    tiles.update(per_image=plan.per_image, max_objects=plan.max_objects)
    cfg.model.update(type=TILED, detector=type_name(cfg.model), tiles=tiles)


def for_one_tile(cfg: Config) -> dict[str, int] | None:
    """Turns a detector with tiles into the plain one that sees each tile. Returns their `window` and `overlap`."""
    if type_name(cfg.model) != TILED:
        return None
    cfg.model.type, tiles = cfg.model.pop('detector'), cfg.model.pop('tiles')
    replace_steps(
        pipeline_of(cfg.test_dataloader), 'Resize', dict(type='Resize', scale=(tiles.size,) * 2, keep_ratio=True)
    )
    return dict(window=tiles.window, overlap=tiles.overlap)
