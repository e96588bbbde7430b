"""The `export` command, which writes a model as ONNX."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple, Sequence

from mmengine.config import Config
from mmengine.logging import print_log

from ..errors import InputError
from ..export.dense import DEFAULT_SIZE, Comparison, export_onnx
from ..export.toolboxes.detector import DetectionComparison, export_detector, input_dtype
from ..export.toolboxes.logits import export_logits, sliding_windows
from ..export.toolboxes.settings import image_steps, refuse
from ..export.verify import BACKBONE, WHOLE_MODEL, kind_of_export
from ..mm.config import ConfigSource, Overrides, load_config
from ..mm.config.fitting.tiles import for_one_tile
from ..mm.config_nodes import normalization_of
from ..mm.datasets import model_input_of
from ..mm.inference.pipeline import Inference
from ..mm.model import build_model
from ..mm.tasks import Detection, metainfo_from_config, toolbox_task_of
from ..mm.tasks.thresholds import default_threshold
from ..utils.files import require_kind, require_writable
from ..utils.sharing import public_metadata, public_name
from ..weights import load_weights
from ..weights.work_dir import checkpoint_for, is_remote

_CLASS_KEYS = ('classes', 'labels', 'category_ids')
_ONE_TILE = (
    'Predictor cuts an image into tiles and merges their objects. --one-tile exports the detector that sees one '
    'tile, and leaves the cutting and merging to you.'
)


class Export(NamedTuple):
    """Describes an ONNX file: what its metadata says of the input and the classes, and how it compared with torch."""

    path: Path
    metadata: dict[str, Any]
    comparisons: Sequence[Comparison | DetectionComparison]


def export(
    config: ConfigSource,
    checkpoint: str | Path | None = None,
    *,
    out: str | Path | None = None,
    backbone: bool = False,
    one_tile: bool = False,
    size: tuple[int, int] = DEFAULT_SIZE,
    cfg_options: Overrides = None,
) -> Export:
    """Writes the model, or its backbone alone, as ONNX. The file takes images of any size, and is timed at `size`.

    A detector that predicts in tiles is refused, unless `one_tile` asks for the detector that sees a single tile.
    """
    cfg, checkpoint = load_config(config, cfg_options), checkpoint_for(config, checkpoint)
    name = Path(public_name(checkpoint).replace(':', '/')).name if is_remote(checkpoint) else checkpoint
    target = Path(out or _default_target(Path(name).expanduser(), backbone)).expanduser()
    if target.suffix.lower() != '.onnx':
        raise InputError(f'--out must end in .onnx, got {target}')
    kind = BACKBONE if backbone else WHOLE_MODEL
    require_writable([target], kind)
    require_kind(target, kind_of_export(target), kind)
    tiles = None if backbone else for_one_tile(cfg)
    if tiles and not one_tile:
        raise refuse('model.tiles', tiles, _ONE_TILE)
    if one_tile and not tiles:
        raise InputError('--one-tile is for the whole of a detector that predicts in tiles')
    if backbone:
        return _export_backbone(cfg, checkpoint, target, size)
    if isinstance(toolbox_task_of(cfg), Detection):
        return _export_detector(cfg, checkpoint, target, size, tiles)
    return _export_logits(cfg, checkpoint, target, size)


def _default_target(checkpoint: Path, backbone: bool) -> Path:
    """Returns NAME.onnx. A backbone gets NAME.backbone.onnx if that exists, or if NAME.onnx holds the whole model."""
    plain, beside = checkpoint.with_suffix('.onnx'), checkpoint.with_suffix('.backbone.onnx')
    return beside if backbone and (beside.exists() or kind_of_export(plain) == WHOLE_MODEL) else plain


def _export_backbone(cfg: Config, checkpoint: str | Path, target: Path, size: tuple[int, int]) -> Export:
    network = build_model(cfg).backbone
    print_log(load_weights(network, checkpoint))
    metadata = _dense_metadata(cfg, network)
    outputs = [f'features{index}' for index in network.out_indices]
    return Export(target, metadata, export_onnx(network, target, network.in_channels, size, outputs, _json(metadata)))


def _export_logits(cfg: Config, checkpoint: str | Path, target: Path, size: tuple[int, int]) -> Export:
    model = build_model(cfg, checkpoint)
    classes = model.dataset_meta if model.dataset_meta.get('classes') else metainfo_from_config(cfg)
    metadata = {**_dense_metadata(cfg, model.backbone), 'classes': None, **_class_metadata(classes)}
    metadata.update(dict(sliding_windows=windows) if (windows := sliding_windows(model)) else {})
    return Export(target, metadata, export_logits(cfg, model, _channels(model.backbone), target, size, _json(metadata)))


def _export_detector(
    cfg: Config, checkpoint: str | Path, target: Path, size: tuple[int, int], tiles: dict | None
) -> Export:
    inference = Inference(cfg, checkpoint)
    tensor = dict(name='image', dtype=input_dtype(inference.model_input), layout='HWC', is_normalized=False)
    metadata = {
        **_common_metadata(cfg, inference.model.backbone, tensor),
        **_class_metadata(inference.meta),
        'score_thr': default_threshold(inference.model, inference.meta),
        **(dict(tiles=tiles) if tiles else {}),
    }
    return Export(target, metadata, export_detector(cfg, inference, target, size, _json(metadata)))


def _channels(backbone: object) -> int:
    return getattr(backbone, 'in_channels', 3)


def _common_metadata(cfg: Config, backbone: object, tensor: dict[str, object]) -> dict[str, object]:
    """Describes the pixels that the model was trained on, the graph's input, and the model that it was made from."""
    return dict(
        input=model_input_of(cfg).to_dict(),
        tensor=tensor,
        donor=getattr(backbone, 'donor', None),
    )


def _dense_metadata(cfg: Config, backbone: object) -> dict[str, object]:
    tensor = dict(name='images', dtype='float32', layout='NCHW', is_normalized=True)
    normalization = dict(zip(('mean', 'std', 'channel_order'), normalization_of(cfg)))
    return dict(_common_metadata(cfg, backbone, tensor), **normalization, resize=image_steps(cfg))


def _class_metadata(meta: dict[str, Any]) -> dict[str, object]:
    """Returns the classes, with each one's value in a label map if the masks' zero is left out."""
    shifted = dict(labels=list(range(1, len(meta['classes']) + 1))) if meta.get('reduce_zero_label') else {}
    return {**shifted, **{key: meta[key] for key in _CLASS_KEYS if key in meta}}


def _json(metadata: dict[str, object]) -> dict[str, str]:
    return {key: json.dumps(value) for key, value in public_metadata(metadata).items()}
