"""Running the GPU kernels' self-test before a run uses its GPU, and logging the result."""

from __future__ import annotations

from contextlib import suppress
from typing import Sequence

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from torch import nn

from ....network import GVT
from ....network.probes import automatic_networks, probes_of_model
from ....ops.triton import self_test
from ....ops.triton.probes import Probe
from ...config.precision import loop_dtype, training_dtype
from ...config_nodes import backbones_in
from ...distributed import barrier, gpu_of_this_rank
from ...inference.amp import dtype_of_loop, dtype_of_wrapper
from ..state import state_of

_OPENMMLAB_KEYS = ('type', '_scope_', 'init_cfg', 'pretrained')


def backbones_without_weights(cfg: Config) -> nn.ModuleList:
    """Builds the config's GVTs on the meta device. A wrong setting is left for the model's own build to report."""
    networks = nn.ModuleList()
    for settings in backbones_in(cfg.get('model')):
        with suppress(TypeError, ValueError, RuntimeError), torch.device('meta'):
            networks.append(GVT(**{key: value for key, value in settings.items() if key not in _OPENMMLAB_KEYS}))
    return networks


def probes_of_run(cfg: Config, testing: bool) -> list[Probe]:
    """Returns the probes that a test or a training run will need. `cfg` must come from `set_precision`."""
    networks = backbones_without_weights(cfg)
    if testing:
        return probes_of_model(networks, loop_dtype(cfg, 'test_cfg'), training=False)
    probes = probes_of_model(networks, training_dtype(cfg), training=True)
    probes += probes_of_model(networks, loop_dtype(cfg, 'val_cfg'), training=False)
    return list(dict.fromkeys([*probes, *HOOKS.get('InheritHook').probes(cfg)]))


def self_test_before_cuda(cfg: Config, testing: bool) -> None:
    """Runs the run's probes while this rank has no CUDA context, since a GPU may admit only one process at a time."""
    if get_device() == 'cuda':
        self_test.run_supported(probes_of_run(cfg, testing), gpu_of_this_rank(cfg.get('launcher', 'none')))


def report_self_test(runner: Runner, probes: Sequence[Probe], dtype: torch.dtype) -> None:
    """Runs those of the probes that have not run, and logs the results that are new. Every rank must call it."""
    device, reported = next(runner.model.parameters()).device, state_of(runner).reported_probes
    if device.type != 'cuda' or reported.issuperset([dtype, *probes]):
        return
    reported.update([dtype, *probes])
    unsupported = self_test.unsupported_reason(device.index, dtype)
    self_test.run_supported(probes, device.index)
    barrier()
    results = self_test.run_supported(probes, device.index)  # another rank may have completed what this one did not
    self_test.mark_as_reported([unsupported or '', *(result.detail for result in results.values())])
    ranks_by_cause: dict[str, list[int]] = {}
    for rank, causes in enumerate(all_gather_object([unsupported] if unsupported else self_test.problems(results))):
        for cause in causes:
            ranks_by_cause.setdefault(cause, []).append(rank)
    for cause, ranks in ranks_by_cause.items():
        where = f' (on ranks {ranks})' if len(ranks) < runner.world_size else ''
        runner.logger.warning(f'{self_test.FALLBACK}{where}: {cause}')
    if results and not ranks_by_cause:
        runner.logger.info(f'GVT takes its fused GPU kernels in {dtype}: {len(results)} probes passed their self-test')


@HOOKS.register_module()
class SelfTestHook(Hook):
    """Logs whether the run uses the fused GPU kernels. A fallback on any rank is a warning, with its whole cause."""

    priority = 71  # after the preflight checks

    def _report_model(self, runner: Runner, dtype: torch.dtype, training: bool) -> None:
        networks = automatic_networks(runner.model)
        if networks and next(networks[0].parameters()).is_cuda:
            report_self_test(runner, probes_of_model(runner.model, dtype, training), dtype)

    def before_train(self, runner: Runner) -> None:
        self._report_model(runner, dtype_of_wrapper(runner.optim_wrapper), training=True)

    def before_val(self, runner: Runner) -> None:
        self._report_model(runner, dtype_of_loop(runner.val_loop, runner.cfg), training=False)

    def before_test(self, runner: Runner) -> None:
        self._report_model(runner, dtype_of_loop(runner.test_loop, runner.cfg), training=False)
