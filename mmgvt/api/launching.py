"""What training and testing do first."""

from __future__ import annotations

from pathlib import Path

from mmengine.config import Config

from ..mm.config import ConfigSource, Overrides, load_config
from ..mm.config.precision import PLAIN_WRAPPER
from ..mm.distributed import start_distributed
from ..mm.engine.hooks.self_test import self_test_before_cuda


def config_of_the_run(
    config: ConfigSource, cfg_options: Overrides, work_dir: str | Path | None, launcher: str
) -> Config:
    """Reads the config, and settles its launcher and its work folder."""
    cfg = load_config(config, cfg_options)
    cfg.launcher = launcher
    cfg.work_dir = str(work_dir or cfg.get('work_dir') or Path('work_dirs', Path(cfg.filename or 'config').stem))
    return cfg


def amp_flag(amp: bool | None, amp_dtype: str | None, cfg_options: Overrides) -> bool | None:
    """`amp` as it was given, or False if --cfg-options asks for float32.

    Once merged, such an option could not be told from a base config's setting, which the default replaces.
    """
    options = cfg_options or {}
    asks_for_float32 = options.get('amp') is False or options.get('optim_wrapper.type') == PLAIN_WRAPPER
    return False if amp is None and not amp_dtype and asks_for_float32 else amp


def join_ranks(cfg: Config, testing: bool = False) -> None:
    """Joins the other ranks. `cfg` must state the run's precision and its starting weights.

    Joining takes this rank's GPU, so the kernels' self-test comes first. A single process checks its data before that.
    """
    if cfg.launcher != 'none':
        self_test_before_cuda(cfg, testing)
    start_distributed(cfg.launcher, cfg.get('env_cfg', {}))
