"""Reports which path each part of a network takes, and why each faster path could not serve it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from ..ops import choices
from ..ops.choices import Choice
from ..ops.mode import Mode
from .gvt import GVT


@dataclass(frozen=True)
class Explanation:
    """The result of `explain`. Print it, or read `parts`, which maps 'stem', 'stage 1', ... to their choices."""

    mode: Mode
    parts: dict[str, list[Choice]]

    def block_paths(self) -> list[list[str]]:
        """Returns, for each stage, the path of each of its blocks."""
        stages = [found for name, found in self.parts.items() if name.rpartition(' ')[2].isdigit()]
        return [[choice.path for choice in found if _block_number(choice) is not None] for found in stages]

    def __repr__(self) -> str:
        mode = self.mode
        precision = str(mode.compute_dtype).replace('torch.', '')
        gradients = 'with gradients (inference is under torch.no_grad())' if mode.gradients else 'without gradients'
        lines = [f'backend={mode.backend!r} on {mode.device}, in {precision}, {gradients}']
        for name, found in self.parts.items():
            lines += [name, *(f'  {line}' for line in _lines(found))]
        return '\n'.join(lines)


def _block_number(choice: Choice) -> int | None:
    word, _, number = choice.subject.partition(' ')
    return int(number) if word == 'block' else None


def _lines(found: Sequence[Choice]) -> Iterator[str]:
    """Formats the choices. Blocks that chose alike share a line, and so do the calls of one operator."""
    alike: dict[tuple, list[int]] = {}
    for choice in found:
        number = _block_number(choice)
        key = (choice.subject if number is None else 'block', choice.path, tuple(choice.refusals.items()))
        alike.setdefault(key, []).extend([] if number is None else [number])
    for (subject, path, reasons), numbers in alike.items():
        if len(numbers) > 1:
            unbroken = numbers == list(range(numbers[0], numbers[-1] + 1))
            subject = f'blocks {numbers[0]}-{numbers[-1]}' if unbroken else f'blocks {", ".join(map(str, numbers))}'
        elif numbers:
            subject = f'block {numbers[0]}'
        yield f'{subject}: {path}'
        for reason in dict.fromkeys(reason for _, reason in reasons):
            yield f'  not {", ".join(name for name, other in reasons if other == reason)}: {reason}'


def _run_and_record(network: GVT, images: Tensor, prefix: str) -> dict[str, list[Choice]]:
    parts: dict[str, list[Choice]] = {}

    def run(name: str, part: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        with choices.recording() as found:
            out = part(x)
        parts.setdefault(prefix + name, []).extend(found)
        return out.detach()  # the path does not depend on the graph, which would only hold memory

    x = run('stem', network.tokenize, images)
    for index, stage in enumerate(network.stages):
        x = run(f'stage {index + 1}', stage, x)
        if index in network.out_indices:
            run(f'stage {index + 1}', getattr(network, f'norm{index}'), x)
    return parts


def explain(model: nn.Module, images: Tensor) -> Explanation:
    """Runs each GVT in `model` on (B, C, H, W) `images`, and reports the paths that it took.

    The answer holds for the present circumstances: training or evaluation, autocast, and whether gradients are being
    recorded. The model's statistics and the random state are left as they were.

    Example:
        >>> with torch.no_grad():
        ...     report = explain(GVT('mini').eval(), torch.randn(1, 3, 64, 64))
        >>> report.block_paths()[0]
        ['cpu fused blocks', 'cpu fused blocks', 'cpu fused blocks']
    """
    networks = {name: module for name, module in model.named_modules() if isinstance(module, GVT)}
    if not networks:
        raise ValueError(f'There is no GVT in this {type(model).__name__}')
    parts = {}
    with torch.random.fork_rng([images.device] if images.is_cuda else []):
        for name, network in networks.items():
            buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
            try:
                parts.update(_run_and_record(network, images, f'{name} ' if len(networks) > 1 else ''))
            finally:
                for buffer, before in buffers:
                    buffer.data.copy_(before)
    return Explanation(Mode.of(next(iter(networks.values())).backend, images), parts)
