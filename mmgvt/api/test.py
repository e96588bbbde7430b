"""`test`: scores a checkpoint, and saves or draws its predictions."""

from __future__ import annotations

import json
import shutil
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Sequence, cast

import numpy as np
from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.structures import BaseDataElement
from PIL import Image

from ..data.io.names import VAL
from ..data.io.text import to_strict_json
from ..errors import InputError
from ..mm.config import ConfigSource, Overrides, load_config
from ..mm.config.precision import amp_flag, set_precision
from ..mm.config.published import require_data
from ..mm.config.resolve import Resolved, keep_named_types, set_launch
from ..mm.config.testing import set_test_data, set_test_size, set_tta
from ..mm.config_nodes import dicts_in, has_index, inner_dataset, type_name
from ..mm.distributed import from_main_process
from ..mm.engine.hooks.outputs import SavePerImageHook, label_map_names
from ..mm.run_folder import is_writable, require_writable
from ..mm.tasks import ToolboxTask, task_of, toolbox_task_of
from ..mm.terminal import scores_in_a_line, table
from ..results import SegmentationResult
from ..utils import files
from ..utils.files import relative_to_common_folder
from ..viz.drawing import SCORE_THRESHOLD
from ..weights.read import dataset_meta_of, read_checkpoint
from ..weights.work_dir import checkpoint_for
from .launch import join_ranks, runner_for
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
    size: int | None = None,
    data: str | Path | None = None,
    split: str | None = None,
    format: str | None = None,
    images: str | Sequence[str] | None = None,
    labels: str | Sequence[str] | None = None,
    ignore_label: int | str | None = None,
    crowds: str | None = None,
) -> dict[str, float]:
    """Scores a checkpoint, and returns the metrics. Each argument is the `mmgvt test` flag of its name."""
    cfg = set_launch(load_config(config, cfg_options), work_dir, launcher)
    if not cfg.get('test_dataloader'):
        raise InputError('The config has no test_dataloader')
    require_data(cfg, data, 'test_dataloader')
    cfg = set_test_size(cfg, cfg_options, size)
    named = checkpoint or (cfg_options or {}).get('load_from')
    cfg.load_from, cfg.resume = str(checkpoint_for(config, str(named) if named else None)), False
    cfg = set_precision(cfg, amp_flag(amp, amp_dtype, cfg_options), amp_dtype, testing=True)
    join_ranks(cfg, testing=True)
    if not work_dir and not from_main_process(lambda: is_writable(cfg.work_dir)):  # such as a colleague's run
        cfg.work_dir = from_main_process(lambda: mkdtemp(prefix='mmgvt-test-'))
    require_writable(cfg.work_dir)
    flags = dict(format=format, images=images, labels=labels, ignore_label=ignore_label, crowds=crowds)
    reading = {key: value for key, value in flags.items() if value is not None}
    cfg, annotations = _with_data(cfg, cfg_options, data, split, reading)
    hooks = [_drawing_hook(toolbox_task_of(cfg), Path(show_dir).expanduser(), cfg.load_from)] if show_dir else []
    out = out and Path(out).expanduser()
    with ExitStack() as writing:
        if out and toolbox_task_of(cfg).has_label_maps:
            hooks.append(_label_map_hook(toolbox_task_of(cfg), Path(out)))
        elif out and Path(out).suffix.lower() == '.json':
            _save_coco_results(cfg, Path(out), writing)
        elif out:
            _dump_results(cfg, toolbox_task_of(cfg), Path(out), writing)
        cfg = keep_named_types(set_tta(cfg) if tta else cfg, cfg_options)
        with runner_for(cfg, annotations, testing=True) as runner:
            for hook in hooks:
                runner.register_hook(hook)
            metrics = runner.test()
    if is_main_process():
        path = Path(runner.log_dir, 'metrics.json')
        plain = {key: np.asarray(value).tolist() for key, value in metrics.items()}
        files.write_text(path, json.dumps(to_strict_json(plain), indent=2))
        scores = {title: factor * metrics[key] for key, title, factor in task_of(cfg).scores if key in metrics}
        rows = dict(Scores=scores_in_a_line(scores), Weights=cfg.load_from, Metrics=str(path))
        runner.logger.info(f'Tested {len(runner.test_dataloader.dataset):,} images{table(rows)}')
    return metrics


def _with_data(cfg: Config, options: Overrides, data: str | Path | None, split: str | None, reading: dict) -> Resolved:
    if data is not None or split is not None:
        return set_test_data(cfg, options, data, split or VAL, reading)
    if reading:
        raise InputError(
            f'--{min(reading).replace("_", "-")} describes the folder given with --data, and there is none'
        )
    root = inner_dataset(cfg.test_dataloader.dataset).get('data_root')
    if has_index(cfg) and root and not Path(root).is_dir():
        raise InputError(f"The run's data was at {root}, which is not here. Give its new path with --data.")
    return Resolved(cfg, {})


def _drawing_hook(task: ToolboxTask, folder: Path, checkpoint: str) -> SavePerImageHook:
    threshold = dataset_meta_of(read_checkpoint(checkpoint)).get('score_thr', SCORE_THRESHOLD)

    def names(images: Sequence[Path]) -> list[Path]:
        return [Path(f'{path}{OVERLAY}') for path in relative_to_common_folder(images)]

    def write(sample: BaseDataElement, meta: dict, path: Path) -> None:
        path.write_bytes(task.result(Path(sample.img_path), sample, meta, threshold).jpeg())

    return SavePerImageHook(folder, names, write)


def _label_map_hook(task: ToolboxTask, folder: Path) -> SavePerImageHook:
    def write(sample: BaseDataElement, meta: dict, path: Path) -> None:
        result = cast(SegmentationResult, task.result(Path(sample.img_path), sample, meta, 0))
        Image.fromarray(result.labels).save(path)

    return SavePerImageHook(folder, label_map_names, write)


def _save_coco_results(cfg: Config, out: Path, writing: ExitStack) -> None:
    """Makes the metric write its results, and copies them to `out`. With masks, it copies the file that has them."""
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
