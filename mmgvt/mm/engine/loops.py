"""Training that resumes by index, reading none of the data that it skips."""

from __future__ import annotations

import copy
from itertools import count, islice
from typing import Iterator

from mmengine.registry import DATA_SAMPLERS, LOOPS
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Sampler

from .. import compat
from .state import state_of


@DATA_SAMPLERS.register_module()
class EndlessBatches:
    """A batch sampler that gives the batches of an uninterrupted run, from batch `start` on."""

    def __init__(self, sampler: Sampler, batch_size: int, start: int, inner: dict | None, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.start = sampler, batch_size, start
        self._samples = len(sampler)  # type: ignore[arg-type]  # mmengine's samplers all have a length
        if inner is None:
            self.batches = BatchSampler(sampler, batch_size, drop_last)
        else:
            self.batches = DATA_SAMPLERS.build(inner, default_args=dict(sampler=sampler, batch_size=batch_size))

    def _from_the_first(self) -> Iterator[list[int]]:
        if not self._samples or not len(self.batches):
            raise ValueError(f'{self._samples} training samples do not fill a batch of {self.batch_size}')
        for epoch in count():
            if hasattr(self.sampler, 'set_epoch'):
                self.sampler.set_epoch(epoch)
            yield from self.batches

    def __iter__(self) -> Iterator[list[int]]:
        return islice(self._from_the_first(), self.start, None)

    def __len__(self) -> int:
        return len(self.batches)


@LOOPS.register_module()
class ResumingIterLoop(IterBasedTrainLoop):
    """mmengine's IterBasedTrainLoop, on batches that begin at the step which the run resumes from."""

    dataloader: DataLoader

    def __init__(self, runner: Runner, dataloader: DataLoader | dict, **options: object) -> None:
        if isinstance(dataloader, dict):
            dataloader, saved = dict(dataloader), state_of(runner).resume_point
            inner, drop_last = dataloader.pop('batch_sampler', None), dataloader.pop('drop_last', False)
            start = saved.checkpoint['meta']['iter'] if saved else 0
            dataloader['batch_sampler'] = dict(type='EndlessBatches', start=start, inner=inner, drop_last=drop_last)
        self._loader_settings = copy.deepcopy(dataloader) if isinstance(dataloader, dict) else {}
        super().__init__(runner, dataloader, **options)

    def _validates_now(self) -> bool:
        due = self.iter % compat.current_val_interval(self) == 0 or self.iter == self.max_iters
        return due and self.iter >= self.val_begin and self.runner.val_loop is not None

    def run(self) -> nn.Module:
        """Trains from the present step to the last. mmengine's own would first read every earlier batch."""
        runner, batches = self.runner, self.dataloader.batch_sampler
        if not isinstance(batches, EndlessBatches):  # the runner was given a built loader
            return super().run()
        if batches.start != self.iter:  # it was resumed after it was built
            # A new loader takes the resumed seed. mmengine's InfiniteSampler also cannot be iterated a second time.
            self._loader_settings['batch_sampler']['start'] = self.iter
            diff_rank_seed = runner.cfg.get('randomness', {}).get('diff_rank_seed', False)
            self.dataloader = runner.build_dataloader(self._loader_settings, runner.seed, diff_rank_seed)
            self.dataloader_iterator = iter(self.dataloader)
        runner.call_hook('before_train')
        runner.call_hook('before_train_epoch')
        while self.iter < self.max_iters and not self.stop_training:
            runner.model.train()
            self.run_iter(next(self.dataloader_iterator))
            if self._validates_now():
                runner.val_loop.run()
        runner.call_hook('after_train_epoch')
        runner.call_hook('after_train')
        return runner.model


@LOOPS.register_module()
class ResumingEpochLoop(EpochBasedTrainLoop):
    """mmengine's EpochBasedTrainLoop, which can also continue an epoch that a signal stopped."""

    def run_epoch(self) -> None:
        """Trains on the batches that this epoch still lacks."""
        loader, done = self.dataloader, self.iter - self.epoch * len(self.dataloader)
        if not 0 < done <= len(loader) or isinstance(loader.dataset, IterableDataset):
            return super().run_epoch()
        self.runner.call_hook('before_train_epoch')  # which shuffles
        self.runner.model.train()
        settings = {
            name: getattr(loader, name) for name in ('num_workers', 'collate_fn', 'pin_memory', 'worker_init_fn')
        }
        rest = DataLoader(loader.dataset, batch_sampler=list(loader.batch_sampler)[done:], **settings)
        for index, batch in enumerate(rest, done):
            self.run_iter(index, batch)
        self.runner.call_hook('after_train_epoch')
        compat.set_progress(self, self.epoch + 1, self.iter)
