"""Keeps a neck's and heads' frozen methods right, by choosing them again after any edit."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from typing import Any, NamedTuple, Sequence

from torch import nn

from ...fusion.describe import Snapshot
from .modules import ChooseMethods, Methods, choose_methods, uses_cpu_kernels

_thread = threading.local()


class _PlannedMethod(NamedTuple):
    """Stands in a module for one of its methods, and runs the one that the plan has now."""

    plan: Plan
    module: nn.Module
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        return self.plan.run(self.module, self.name, args, kwargs)


class Plan:
    """The methods that `choosers` pick for a model's neck and heads. Threads may share it, and a copy picks its own."""

    def __init__(self, model: nn.Module, choosers: Sequence[ChooseMethods]) -> None:
        self._model, self._choosers, self._lock = model, choosers, threading.Lock()
        self._snapshot: Snapshot | None = None
        self._had_kernels = False
        self._methods: dict[nn.Module, Methods] = {}

    def __getstate__(self) -> tuple[nn.Module, Sequence[ChooseMethods]]:
        return self._model, self._choosers

    def __setstate__(self, state: tuple[nn.Module, Sequence[ChooseMethods]]) -> None:
        Plan.__init__(self, *state)

    def _parts(self) -> list[nn.Module]:
        return [part for name, part in self._model.named_children() if name != 'backbone']

    def _remove(self) -> list[_PlannedMethod]:
        """Takes this plan's methods out of the modules, and returns them. One that a user has wrapped stays."""
        values = (value for module in self._model.modules() for value in vars(module).values())
        planned = (x for x in values if isinstance(x, _PlannedMethod) and x.plan is self)
        own = [x for x in planned if vars(x.module).get(x.name) is x]
        for method in own:
            delattr(method.module, method.name)
        return own

    def _update(self) -> None:
        with self._lock:
            has_kernels = uses_cpu_kernels(self._model)
            if self._snapshot and has_kernels == self._had_kernels and self._snapshot.matches(self._parts()):
                return
            earlier = self._remove()  # they would count as edits. They return, to notice when an edit is undone.
            self._methods = choose_methods(self._model, *self._choosers)
            chosen = [_PlannedMethod(self, module, name) for module, names in self._methods.items() for name in names]
            for method in earlier + chosen:
                setattr(method.module, method.name, method)
            self._snapshot, self._had_kernels = Snapshot(self._parts()), has_kernels

    def run(self, module: nn.Module, name: str, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """Runs a module's frozen method, or else its class's. Of nested calls, only the outermost looks for edits."""
        outer = getattr(_thread, 'plan', None)
        if outer is not self:
            self._update()
        _thread.plan = self
        try:
            method = self._methods.get(module, {}).get(name)
            return method(*args, **kwargs) if method else getattr(type(module), name)(module, *args, **kwargs)
        finally:
            _thread.plan = outer

    def apply(self) -> ExitStack:
        """Gives the modules their frozen methods, until the returned context is closed."""
        self._update()
        undo = ExitStack()
        undo.callback(self._remove)
        return undo
