"""`test`."""

from __future__ import annotations

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Sequence

from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.structures import BaseDataElement
from PIL import Image

from .. import files
from ..data.drawing import JPEG_QUALITY
from ..errors import InputError
from ..mm.config import ConfigSource, Overrides
from ..mm.engine.amp import enable_amp_in_testing
from ..mm.engine.outputs import SavePerImageHook, below_common_folder, label_map_names
from ..mm.engine.runner import GVTRunner
from ..mm.tasks import ToolboxTask, toolbox_task_of
from ..mm.tta import enable_tta
from .launching import launch
from .predicting import OVERLAY


def test(
    config: ConfigSource,
    checkpoint: str | Path,
    *,
    cfg_options: Overrides = None,
    work_dir: str | Path | None = None,
    launcher: str = 'none',
    amp: bool = False,
    amp_dtype: str | None = None,
    tta: bool = False,
    show_dir: str | Path | None = None,
    out: str | Path | None = None,
) -> dict[str, float]:
    """Scores a checkpoint, and returns the metrics. Each argument is the `mmgvt test` flag of its name."""
    cfg = launch(config, cfg_options, work_dir, launcher)
    cfg.load_from, cfg.resume = str(checkpoint), False
    hooks = [_drawing_hook(toolbox_task_of(cfg), Path(show_dir))] if show_dir else []
    with ExitStack() as writing:
        if out and toolbox_task_of(cfg).has_label_maps:
            hooks.append(_label_map_hook(toolbox_task_of(cfg), Path(out)))
        elif out:
            _dump_results(cfg, toolbox_task_of(cfg), Path(out), writing)
        if tta:
            enable_tta(cfg)
        if amp or amp_dtype:
            enable_amp_in_testing(cfg, amp_dtype)
        runner = GVTRunner.from_cfg(cfg)
        for hook in hooks:
            runner.register_hook(hook)
        with runner.no_trace_unless_started():
            metrics = runner.test()
    if is_main_process():
        text = json.dumps(metrics, indent=2, default=lambda array: array.tolist())
        files.write_text(Path(runner.log_dir, 'metrics.json'), text)
    return metrics


def _drawing_hook(task: ToolboxTask, folder: Path) -> SavePerImageHook:
    def names(images: Sequence[Path]) -> list[Path]:
        return [Path(f'{path}{OVERLAY}') for path in below_common_folder(images)]

    def write(sample: BaseDataElement, meta: dict, path: Path) -> None:
        task.draw(Path(sample.img_path), sample, meta).save(path, quality=JPEG_QUALITY)

    return SavePerImageHook(folder, names, write)


def _label_map_hook(task: ToolboxTask, folder: Path) -> SavePerImageHook:
    def write(sample: BaseDataElement, meta: dict, path: Path) -> None:
        Image.fromarray(task.label_map(sample, meta)).save(path)

    return SavePerImageHook(folder, label_map_names, write)


def _dump_results(cfg: Config, task: ToolboxTask, out: Path, writing: ExitStack) -> None:
    if out.suffix not in ('.pkl', '.pickle'):
        raise InputError(f'--out must name a .pkl file for {task.name}')
    files.require_writable([out])
    target = writing.enter_context(files.output(out)) if is_main_process() else out  # only the main process dumps
    evaluators = cfg.test_evaluator if isinstance(cfg.test_evaluator, list) else [cfg.test_evaluator]
    cfg.test_evaluator = [*evaluators, dict(type=task.results_dump, out_file_path=str(target))]
