"""`train`: trains a config, on its own data or on a folder of the user's."""

from __future__ import annotations

import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import ContextManager, Iterator, NamedTuple, Sequence

from mmengine.config import Config
from mmengine.dist import is_main_process

from ..mm.annotations import with_own_annotations
from ..mm.config import ConfigSource, Overrides, config_text, load_config
from ..mm.config.choices import is_paper_recipe
from ..mm.config.published import require_data
from ..mm.config.resolve import RunRequest, config_for_self_test, resolve, resolve_start
from ..mm.distributed import start_distributed
from ..mm.engine.hooks.graceful_stop import StoppedAndSaved
from ..mm.run_folder import RunFolder
from ..mm.terminal import output_to_stderr
from ..pretrain.hook import FOLDER as INHERITED
from ..weights.manifest import read_entry
from ..weights.work_dir import is_run
from .launch import join_ranks, runner_for


class Run(NamedTuple):
    work_dir: Path
    checkpoint: Path | None  # the last one


def train(
    config: ConfigSource,
    *,
    cfg_options: Overrides = None,
    work_dir: str | Path | None = None,
    launcher: str = 'none',
    pretrained: str | Path | None = None,
    source: str | Path | None = None,
    resume: bool | str | Path = False,
    amp: bool | None = None,
    amp_dtype: str | None = None,
    batch_size: int | None = None,
    auto_scale_lr: bool = False,
    epochs: int | None = None,
    iters: int | None = None,
    size: int | None = None,
    data: str | Path | None = None,
    format: str | None = None,
    images: str | Sequence[str] | None = None,
    labels: str | Sequence[str] | None = None,
    ignore_label: int | str | None = None,
    channels: int | None = None,
    crowds: str = 'auto',
    tiles: bool = True,
    print_config: bool = False,
) -> Run:
    """Trains a config, on its own data or on the folder `data`. Each argument is the `mmgvt train` flag of its name.

    `resume` is True to continue from the last whole checkpoint, or a checkpoint's path. If `config` is a work
    folder and the run is not resumed, the new run starts from that folder's weights. `amp=False` is --no-amp, and
    `source` is --from. With `print_config`, it prints the config that would run, and writes nothing.
    """
    reading: dict[str, object] = dict(format=format, images=images, labels=labels, channels=channels)
    reading.update(ignore_label=ignore_label, crowds=None if crowds == 'auto' else crowds)
    with _output_kept_free(print_config):
        loaded = load_config(config)
    request = RunRequest(
        loaded,
        cfg_options,
        source_run=Path(str(config)).expanduser() if is_run(config) else None,
        work_dir=work_dir,
        launcher=launcher,
        pretrained=str(pretrained) if pretrained else None,
        source=str(source) if source else None,
        resume=resume,
        amp=amp,
        amp_dtype=amp_dtype,
        batch_size=batch_size,
        auto_scale_lr=auto_scale_lr,
        epochs=epochs,
        iters=iters,
        size=size,
        data=data,
        data_reading={key: value for key, value in reading.items() if value is not None},
        tiles=tiles,
        is_paper_recipe=not isinstance(config, Config) and is_paper_recipe(loaded.filename),
    )
    return run_request(request, print_config)


def run_request(request: RunRequest, print_config: bool = False) -> Run:
    """Resolves the request, and trains that config or prints it."""
    with _output_kept_free(print_config):
        if request.launcher != 'none':
            join_ranks(config_for_self_test(request))
        elif not print_config:
            start_distributed(request.launcher, {})  # which refuses GPUs that torch cannot use
        start = resolve_start(request)
        require_data(start.config, request.data, 'train_dataloader')
        resolved = resolve(request, start) if print_config else None
    if resolved:
        print(config_text(resolved.config) if is_main_process() else '', end='')
        return Run(Path(start.config.work_dir), None)
    folder = RunFolder(start.config)
    with _reporting_ctrl_c(folder):
        folder.require_free(start.config.get('resume', False), start.config.get('load_from'))  # the data may take long
        cfg, annotations = with_own_annotations(*resolve(request, start))
        with folder.lock() if is_main_process() else nullcontext(), runner_for(cfg, annotations) as runner:
            runner.train()
    return Run(Path(cfg.work_dir), next(iter(folder.checkpoints()), None))


def _output_kept_free(print_config: bool) -> ContextManager[object]:
    """Sends what the toolboxes print to standard error, if standard output is to hold only the config."""
    return output_to_stderr() if print_config else nullcontext()


@contextmanager
def _reporting_ctrl_c(folder: RunFolder) -> Iterator[None]:
    """Says what the work folder keeps, if Ctrl-C ends the block before the run could save its step and say so."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if is_main_process() and not isinstance(interrupt, StoppedAndSaved):
            print(f'\nInterrupted. {_what_is_kept(folder)}', file=sys.stderr)
        raise


def _what_is_kept(folder: RunFolder) -> str:
    if checkpoints := folder.checkpoints():
        last, iteration = checkpoints[0], read_entry(checkpoints[0]).iter
        return f'The run is kept up to iteration {iteration}, in {last}. The same command with --resume continues it.'
    for pattern, what in (
        ('backbone-*.pth', 'The inherited weights are'),
        ('progress-*.pth', 'The inheriting so far is'),
    ):
        if any((folder.work_dir / INHERITED).glob(pattern)):
            return f'{what} kept in {folder.work_dir / INHERITED}. The same command goes on from there.'
    return 'Nothing had been saved yet, so the same command starts from the beginning.'
