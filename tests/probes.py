"""What the tests add to a config, to watch or disturb a run."""

import os
import signal
from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, TRANSFORMS


@HOOKS.register_module()
class SaveEachRank(Hook):
    def after_train(self, runner):
        torch.save(dict(state_dict=runner.model.module.state_dict()), Path(runner.work_dir, f'rank_{runner.rank}.pth'))


@HOOKS.register_module()
class KillDuringSave(Hook):
    """Dies at `step`, with half of that step's checkpoint on the disk."""

    def __init__(self, step):
        self.step = step

    def before_train_iter(self, runner, **_):
        if runner.iter + 1 == self.step:
            from mmengine.fileio import LocalBackend

            def put(backend, content, path):
                Path(path).write_bytes(content[: len(content) // 2])
                os.kill(os.getpid(), signal.SIGKILL)

            LocalBackend.put = put


@HOOKS.register_module()
class At(Hook):
    """Calls `At.action(runner)` before the iteration `step`."""

    action = None

    def __init__(self, step):
        self.step = step

    def before_train_iter(self, runner, **_):
        if runner.iter + 1 == self.step:
            At.action(runner)


@TRANSFORMS.register_module()
class LogReads:
    def __init__(self, path):
        self.path = path

    def __call__(self, results):
        with open(self.path, 'a') as file:
            print(results['img_path'], file=file)
        return results
