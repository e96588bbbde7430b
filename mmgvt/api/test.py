"""`test`."""

from __future__ import annotations

import json
import shutil
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Sequence, cast

from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.structures import BaseDataElement
from PIL import Image

from ..data.io.names import VAL
from ..data.splits.evaluation import CHOICES
from ..errors import InputError
from ..mm.config import ConfigSource, Overrides
from ..mm.config.precision import set_precision
from ..mm.config_nodes import backbones_in, dicts_in, type_name
from ..mm.engine.hooks.outputs import SavePerImageHook, label_map_names
from ..mm.engine.runner import GVTRunner
from ..mm.engine.terminal import scores_in_a_line, table
from ..mm.inference.pipeline import meta_of_the_config
from ..mm.inference.tta import enable_tta
from ..mm.tasks import ToolboxTask, task_of, toolbox_task_of
from ..results import SegmentationResult
from ..utils import files
from ..utils.files import below_common_folder
from ..viz.drawing import SCORE_THRESHOLD
from ..weights.read import dataset_meta_of, read_checkpoint
from ..weights.work_dir import checkpoint_for
from . import own_data
from .launching import amp_flag, config_of_the_run, join_ranks
from .predict import OVERLAY

_COCO_RESULTS, _PICKLED_RESULTS = 'COCO results', 'pickled results'  # kinds of output


def test(
    config: ConfigSource,
    checkpoint: str | Path | None = None,
    *,
    cfg_options: Overrides = None,
    work_dir: str | Path | None = None,
    launcher: str = 'none',
    amp: bool | None = None,
    amp_dtype: str | None = None,
    tta: bool = False,
    show_dir: str | Path | None = None,
    out: str | Path | None = None,
    data: str | Path | None = None,
    split: str | None = None,
    ignore_label: int | str | None = None,
    crowds: str | None = None,
) -> dict[str, float]:
    """Scores a checkpoint, and returns the metrics. Each argument is the `mmgvt test` flag of its name."""
    cfg = config_of_the_run(config, cfg_options, work_dir, launcher)
    cfg.load_from, cfg.resume = str(checkpoint_for(config, checkpoint)), False
    cfg = set_precision(cfg, amp_flag(amp, amp_dtype, cfg_options), amp_dtype, testing=True)
    join_ranks(cfg, testing=True)
    hooks = [_drawing_hook(toolbox_task_of(cfg), Path(show_dir))] if show_dir else []
    with ExitStack() as writing, ExitStack() as undo:
        if data is not None or split is not None:
            _choose_data(cfg, data, split or VAL, dict(ignore_label=ignore_label, crowds=crowds), undo)
            own_data.restore_options(cfg, cfg_options)
        elif ignore_label is not None or crowds is not None:
            raise InputError('--ignore-label and --crowds describe the folder given with --data')
        elif (root := _data_root(cfg)) and 'data_rules' in cfg and not Path(root).is_dir():
            raise InputError(f"The run's data was at {root}, which is not here. Give its place with --data.")
        if out and toolbox_task_of(cfg).has_label_maps:
            hooks.append(_label_map_hook(toolbox_task_of(cfg), Path(out)))
        elif out and Path(out).suffix.lower() == '.json':
            _save_coco_results(cfg, Path(out), writing)
        elif out:
            _dump_results(cfg, toolbox_task_of(cfg), Path(out), writing)
        if tta:
            enable_tta(cfg)
        runner = GVTRunner.from_cfg(cfg, testing=True)
        for hook in hooks:
            runner.register_hook(hook)
        with runner.no_trace_unless_started(undo.pop_all()):
            metrics = runner.test()
    if is_main_process():
        path = Path(runner.log_dir, 'metrics.json')
        files.write_text(path, json.dumps(metrics, indent=2, default=lambda array: array.tolist()))
        scores = {title: factor * metrics[key] for key, title, factor in task_of(cfg).scores if key in metrics}
        rows = dict(Scores=scores_in_a_line(scores), Weights=cfg.load_from, Metrics=str(path))
        runner.logger.info(f'Tested {len(runner.test_dataloader.dataset):,} images{table(rows)}')
    return metrics


def _data_root(cfg: Config) -> str | None:
    return next((node['data_root'] for node in dicts_in(cfg.test_dataloader) if node.get('data_root')), None)


def _choose_data(cfg: Config, data: str | Path | None, split: str, reading: dict, undo: ExitStack) -> None:
    """The folder is read as the run read its own, unless `reading` says otherwise."""
    if split not in CHOICES:
        raise InputError(f'--split must be one of {", ".join(CHOICES)}, got {split!r}')
    if data is None and not (data := _data_root(cfg)):
        raise InputError('--split needs a folder: give it with --data')
    classes = dataset_meta_of(read_checkpoint(cfg.load_from)).get('classes') or meta_of_the_config(cfg).get('classes')
    if not classes:
        raise InputError(f'Neither {cfg.load_from} nor the config names the classes, which --data matches by name')
    channels = next((backbone.get('in_channels', 3) for backbone in backbones_in(cfg.model)), 3)
    given = {key: value for key, value in reading.items() if value is not None}
    index = own_data.check_data(cfg, data, **{**cfg.get('data_reading', {}), **given, 'channels': channels})
    own_data.fit_for_testing(cfg, index, split, classes, undo)


def _drawing_hook(task: ToolboxTask, folder: Path) -> SavePerImageHook:
    def names(images: Sequence[Path]) -> list[Path]:
        return [Path(f'{path}{OVERLAY}') for path in below_common_folder(images)]

    def write(sample: BaseDataElement, meta: dict, path: Path) -> None:
        path.write_bytes(task.result(Path(sample.img_path), sample, meta, SCORE_THRESHOLD).jpeg())

    return SavePerImageHook(folder, names, write)


def _label_map_hook(task: ToolboxTask, folder: Path) -> SavePerImageHook:
    def write(sample: BaseDataElement, meta: dict, path: Path) -> None:
        result = cast(SegmentationResult, task.result(Path(sample.img_path), sample, meta, 0))
        Image.fromarray(result.labels).save(path)

    return SavePerImageHook(folder, label_map_names, write)


def _save_coco_results(cfg: Config, out: Path, writing: ExitStack) -> None:
    """The metric writes a file of boxes and, if there are masks, one that has both. The fuller one is kept."""
    metrics = [node for node in dicts_in(cfg.test_evaluator) if type_name(node).endswith('CocoMetric')]
    if not metrics:
        raise InputError("--out with a .json file needs a detector that is scored by COCO's metric")
    files.require_writable([out], _COCO_RESULTS)
    if not is_main_process():
        return
    prefix = metrics[0]['outfile_prefix'] = f'{writing.enter_context(TemporaryDirectory())}/results'

    def keep(failure: object, *_: object) -> None:
        if failure is None:
            with files.output(out, _COCO_RESULTS) as partial:
                shutil.copyfile(max(Path(prefix).parent.glob('results.*.json')), partial)  # segm comes after bbox

    writing.push(keep)


def _dump_results(cfg: Config, task: ToolboxTask, out: Path, writing: ExitStack) -> None:
    if out.suffix not in ('.pkl', '.pickle'):
        raise InputError(f'--out must name a .pkl file for {task.name}')
    files.require_writable([out], _PICKLED_RESULTS)
    # Only the main process dumps.
    target = writing.enter_context(files.output(out, _PICKLED_RESULTS)) if is_main_process() else out
    evaluators = cfg.test_evaluator if isinstance(cfg.test_evaluator, list) else [cfg.test_evaluator]
    cfg.test_evaluator = [*evaluators, dict(type=task.results_dump, out_file_path=str(target))]
