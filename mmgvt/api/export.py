"""The `export` command, which writes a model as ONNX."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple, Sequence

from mmengine.config import Config
from mmengine.logging import print_log

from ..errors import InputError
from ..export.dense import DEFAULT_SIZE, Comparison, export_onnx
from ..export.toolboxes.detector import DetectionComparison, export_detector
from ..export.toolboxes.logits import Logits
from ..export.verify import BACKBONE, WHOLE_MODEL, kind_of_export
from ..mm.config import ConfigSource, Overrides, load_config
from ..mm.config.fitting.tiles import for_one_tile
from ..mm.config_nodes import normalization_of, pipeline_of
from ..mm.inference.pipeline import Inference
from ..mm.model import build_model
from ..mm.tasks import Detection, toolbox_task_of
from ..utils.files import require_kind, require_writable
from ..utils.sharing import public_metadata
from ..weights import load_weights
from ..weights.work_dir import checkpoint_for

_CLASS_KEYS = ('classes', 'labels', 'category_ids')


class Export(NamedTuple):
    """Describes an ONNX file: what its metadata says of the input and the classes, and how it compared with torch."""

    path: Path
    metadata: dict[str, object]
    comparisons: Sequence[Comparison | DetectionComparison]


def export(
    config: ConfigSource,
    checkpoint: str | Path | None = None,
    *,
    out: str | Path | None = None,
    backbone: bool = False,
    size: tuple[int, int] = DEFAULT_SIZE,
    cfg_options: Overrides = None,
) -> Export:
    """Writes the model, or its backbone alone, as ONNX. The file takes images of any size, and is timed at `size`."""
    cfg, checkpoint = load_config(config, cfg_options), checkpoint_for(config, checkpoint)
    target = Path(out) if out else _default_target(Path(checkpoint), backbone)
    if target.suffix.lower() != '.onnx':
        raise InputError(f'--out must end in .onnx, got {target}')
    kind = BACKBONE if backbone else WHOLE_MODEL
    require_writable([target], kind)
    require_kind(target, kind_of_export(target), kind)
    if isinstance(toolbox_task_of(cfg), Detection) and not backbone:
        return _export_detector(cfg, checkpoint, target, size)
    metadata: dict[str, object] = dict(zip(('mean', 'std', 'channel_order'), normalization_of(cfg)))
    full_model = build_model(cfg, None if backbone else checkpoint)
    if backbone:
        print_log(load_weights(full_model.backbone, checkpoint))
        model, outputs = full_model.backbone, [f'features{index}' for index in full_model.backbone.out_indices]
    else:
        model, outputs = Logits(full_model), ['logits']
        metadata.update({'classes': None, **_class_metadata(full_model.dataset_meta)})
    metadata['resize'] = [
        dict(step) for step in pipeline_of(cfg.test_dataloader) if 'scale' in step or 'crop_size' in step
    ]
    channels = getattr(full_model.backbone, 'in_channels', 3)
    return Export(target, metadata, export_onnx(model, target, channels, size, outputs, _as_json(metadata)))


def _default_target(checkpoint: Path, backbone: bool) -> Path:
    """Returns NAME.onnx. A backbone gets NAME.backbone.onnx if that exists, or if NAME.onnx holds the whole model."""
    plain, beside = checkpoint.with_suffix('.onnx'), checkpoint.with_suffix('.backbone.onnx')
    return beside if backbone and (beside.exists() or kind_of_export(plain) == WHOLE_MODEL) else plain


def _export_detector(cfg: Config, checkpoint: str | Path, target: Path, size: tuple[int, int]) -> Export:
    tiles = for_one_tile(cfg)
    inference = Inference(cfg, checkpoint)
    metadata = {**_class_metadata(inference.meta), **(dict(tiles=tiles) if tiles else {})}
    return Export(target, metadata, export_detector(cfg, inference, target, size, _as_json(metadata)))


def _class_metadata(meta: dict) -> dict[str, object]:
    return {key: meta[key] for key in _CLASS_KEYS if key in meta}


def _as_json(metadata: dict[str, object]) -> dict[str, str]:
    return {key: json.dumps(value) for key, value in public_metadata(metadata).items()}
