"""What `train` and `test` share: joining the other ranks, and building a runner that leaves the process as it was."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Iterator, Mapping

import torch
from mmengine.config import Config

from ..mm import compat
from ..mm.distributed import local_main_first, start_distributed
from ..mm.engine.hooks.self_test import self_test_before_cuda
from ..mm.engine.runner import GVTRunner
from ..utils import files


def join_ranks(cfg: Config, testing: bool = False) -> None:
    """Starts the process group. `cfg` must state the run's precision and its starting weights.

    That creates a CUDA context, so the self-test comes first. A single process runs it later, after checking its data.
    """
    if cfg.launcher != 'none':
        self_test_before_cuda(cfg, testing)
    start_distributed(cfg.launcher, cfg.get('env_cfg', {}))


@contextmanager
def runner_for(cfg: Config, annotations: Mapping[Path, str], testing: bool = False) -> Iterator[GVTRunner]:
    """Writes the annotation files that `cfg` reads, and yields its runner.

    If the run fails before its first step, its files are removed. Afterwards, nothing in the process refers to it.
    """

    def write_annotations() -> None:
        for path, text in annotations.items():
            if not path.exists():
                files.write_text(path, text)
                undo.callback(files.remove_output, path)

    with ExitStack() as restore, ExitStack() as undo:
        cudnn = torch.backends.cudnn  # `randomness.deterministic` sets all three for the whole process
        restore.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        restore.callback(setattr, cudnn, 'deterministic', cudnn.deterministic)
        restore.callback(setattr, cudnn, 'benchmark', cudnn.benchmark)
        local_main_first(write_annotations)
        runner = GVTRunner.from_cfg(cfg, testing, is_resolved=True)
        restore.callback(compat.forget_instances, runner.owns_name)
        with runner.rollback_on_setup_error(undo.pop_all()):
            yield runner
