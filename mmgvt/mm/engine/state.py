"""What the runner, its loops and its hooks know of a run, and tell one another."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple, Sequence

import torch
from mmengine.runner import Runner

from ...errors import InputError
from ..inference.amp import dtype_of_wrapper
from ..run_folder import LoadedCheckpoint


class Recipe(NamedTuple):
    """The settings that a resumed run cannot change, since the optimiser's saved state would override them."""

    batch: int  # of all ranks, in one iteration
    accumulated: int  # iterations in a step
    rates: list[float]  # the distinct peak learning rates

    def __str__(self) -> str:
        accumulated = f' accumulated {self.accumulated} times' * (self.accumulated > 1)
        return f'a total batch of {self.batch}{accumulated}, and a learning rate of up to {max(self.rates):g}'


@dataclass
class RunState:
    is_training: bool = False
    has_started: bool = False  # every check has passed
    cleanup: ExitStack = field(default_factory=ExitStack)  # is closed when training ends, however it ends
    recipe: Recipe | None = None
    resume_point: LoadedCheckpoint | None = None  # is read before the loaders are built, and kept until it is loaded
    resumed_meta: dict = field(default_factory=dict)
    loaded_from: str | None = None
    loaded_classes: Sequence[str] = ()  # of a checkpoint that is resumed or evaluated
    last_checkpoint: str | None = None
    config_name: str | None = None  # of the saved config, once the run keeps a manifest
    val_data: str | None = None  # a digest of what validation scores
    best_iteration: int | None = None
    validation_details: dict = field(default_factory=dict)  # of the present weights, if they were validated
    facts: dict[str, str] = field(default_factory=dict)  # for the terminal and the report
    comparison: list[list[str]] = field(default_factory=list)  # a conversion's table of its teacher and student
    reported_probes: set[object] = field(default_factory=set)

    def begin_training(self) -> None:
        """Sets `is_training` until `cleanup` is closed."""
        self.is_training = True
        self.cleanup.callback(setattr, self, 'is_training', False)

    def is_other_val_data(self, digest: str | None) -> bool:
        """Whether `digest` is of other validation data than this run's, so that their scores cannot be compared."""
        return None not in (digest, self.val_data) and digest != self.val_data


def state_of(runner: Runner) -> RunState:
    """Returns the state of any runner. mmseg's test script runs a saved config's hooks in mmengine's plain one."""
    return vars(runner).setdefault('mmgvt_state', RunState())


class DivergedError(InputError):
    """Training has produced values that are not finite."""

    def __init__(self, runner: Runner, what: str) -> None:
        path = state_of(runner).last_checkpoint
        last = f'The last good checkpoint is {path}.' if path else 'No checkpoint had been saved yet.'
        remedy = 'Try a lower learning rate, or gradient clipping.'
        if dtype_of_wrapper(runner.optim_wrapper) == torch.float16:
            remedy += ' If float16 overflowed, add --amp-dtype bfloat16 or --no-amp: --resume takes either.'
        super().__init__(
            f'Training stopped at iteration {min(runner.iter + 1, runner.max_iters)}: {what}. {last} {remedy}'
        )
