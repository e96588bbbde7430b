"""`benchmark`. It needs only torch, and uses the peers that are installed."""

from __future__ import annotations

import json
import math
import re
import sys
from pathlib import Path
from typing import Iterator, Mapping, NamedTuple, Sequence

import torch

from ..analysis import peers, runtimes, speed
from ..analysis.speed import Timing
from ..analysis.speed_plot import plot as draw
from ..errors import InputError
from ..network.probes import self_test_ahead
from ..utils.files import require_writable, write_text

CASES = [f'{mode}:{shape}' for mode in ('infer', 'train') for shape in ('8x224x224', '2x512x512', '1x800x1344')]
WHOLE_MODELS = ('mask-rcnn', 'upernet')  # as a case's kind, in place of infer or train
COMPILED = 'compile'  # it follows a model's name after a +, as a runtime's name may
ROUNDS = 7
_ONLY_BY_NAME = ('-gvt', 'swin-tiny', 'gvt-cpu', 'gvt-triton')  # other models, and what `auto` takes anyway
_IN_RUNTIMES = ('gvt', 'timm-swin', 'timm-convnext')  # by default
_TRAINING_COST = 3  # in forward passes
_TIMINGS = "a benchmark's timings"  # a kind of output


class Case(NamedTuple):
    """What is timed."""

    name: str
    kind: str
    batch: int
    size: tuple[int, int]

    @property
    def train(self) -> bool:
        """Whether it has a backward pass."""
        return self.kind == 'train'

    @staticmethod
    def parse(text: str) -> Case:
        """From a name such as 'infer:8x224x224'."""
        match = re.fullmatch(rf'(infer|train|{"|".join(WHOLE_MODELS)}):([1-9]\d*)x([1-9]\d*)x([1-9]\d*)', text)
        if not match:
            raise InputError(f'The case {text!r} is not like infer:8x224x224, train:2x512x512 or mask-rcnn:1x800x1344')
        return Case(text, match[1], int(match[2]), (int(match[3]), int(match[4])))


def benchmark(
    *,
    cases: Sequence[str] = tuple(CASES),
    models: Sequence[str] | None = None,
    no_compile: bool = False,
    device: str | torch.device | None = None,
    dtype: str = 'float32',
    rounds: int = ROUNDS,
    json_file: str | Path | None = None,
    plot: str | Path | None = None,
) -> list[Timing]:
    """Times GVT beside other backbones, and prints each row as it comes. `json_file` is `--json`."""
    require_writable([Path(json_file)] if json_file else [], _TIMINGS)
    require_writable([Path(plot)] if plot else [])
    parsed, precision = list(map(Case.parse, cases)), getattr(torch, dtype)
    device = torch.device(device or ('cuda' if torch.cuda.is_available() else 'cpu'))
    entries, installed = peers.available(device), runtimes.installed(precision) if device.type == 'cpu' else []
    names = _names(models, no_compile, entries, installed)
    served = {case: _serving(case, names) for case in parsed}
    peer = next((name for name in ('mmdet-swin', 'timm-swin') if name in names), names[0])
    _self_test_ahead([entries[name.partition('+')[0]] for name in names], parsed, device, precision)
    peak = speed.peak_macs_per_second(device, precision)
    title = f'{speed.hardware(device)}; torch {torch.__version__}; {dtype}; median of {rounds}'
    print(f'{title}; matrix-product peak {2 * peak / 1e9:.0f} GFLOP/s\n')
    print(f'| Case | Model | ms | Speed, {peer} = 1 | Share of peak | Peak MB |\n|---|---|--:|--:|--:|--:|')
    rows = []
    for case in parsed:
        found = list(_measure(case, served[case], entries, device, precision, rounds))
        reference = next((row.ms for row in found if row.model == peer), math.nan)
        for row in found:
            share = f'{1e3 * row.macs / row.ms / peak:.0%}' if row.macs else ''
            figures = f'{row.ms:.1f} | {reference / row.ms:.2f} | {share} | {"" if row.mb is None else row.mb}'
            print(f'| {case.name} | {row.model} | {figures} |', flush=True)
        rows += found
    if json_file:
        results = dict(setting=title, peak_macs_per_second=peak, rows=[row._asdict() for row in rows])
        write_text(Path(json_file), json.dumps(results, indent=1), _TIMINGS)
    if plot:
        draw(rows, title, Path(plot))
    return rows


def _self_test_ahead(
    entries: Sequence[peers.Entry], cases: Sequence[Case], device: torch.device, dtype: torch.dtype
) -> None:
    if device.type == 'cuda':
        with torch.device('meta'):
            models = torch.nn.ModuleList(entry.build((224, 224)) for entry in entries)
        self_test_ahead(models, device, dtype, training=any(case.train for case in cases))


def _names(
    models: Sequence[str] | None, no_compile: bool, entries: Mapping[str, peers.Entry], installed: Sequence[str]
) -> list[str]:
    if models is None:
        usual = [name for name in entries if not name.endswith(_ONLY_BY_NAME)]
        ways = {name: [COMPILED] * (not no_compile) + list(installed) * (name in _IN_RUNTIMES) for name in usual}
        return [each for name in usual for each in (name, *(f'{name}+{way}' for way in ways[name]))]
    for name, _, way in (name.partition('+') for name in models):
        if name not in entries:
            raise InputError(f'{name} is not among the models here, {list(entries)}')
        if way and way not in (COMPILED, *installed):
            raise InputError(f'+{way} is not among the ways to run a model here, {[COMPILED, *installed]}')
    return list(models)


def _serving(case: Case, names: Sequence[str]) -> list[str]:
    """Those of the models that can take this case. The runtimes only infer."""
    if case.kind in WHOLE_MODELS:
        from ..analysis.whole_models import BACKBONES

        able = [name for name in names if name in BACKBONES]
    else:
        able = [name for name in names if not case.train or name.partition('+')[2] in ('', COMPILED)]
    if not able:
        raise InputError(f'None of {", ".join(names)} can take the case {case.name}')
    return able


def _step(case: Case, name: str, entry: peers.Entry, images: torch.Tensor, dtype: torch.dtype) -> speed.Step:
    if case.kind in WHOLE_MODELS:
        from ..analysis import whole_models

        return whole_models.make_step(case.kind, name, images, dtype)
    model, way = entry.build(case.size).to(images.device), name.partition('+')[2]
    if way == COMPILED:
        model.forward = torch.compile(model.forward, dynamic=False)  # type: ignore[method-assign]
    elif way:
        return runtimes.make_step(way, runtimes.graph_of(model, images), images, dtype)
    return speed.make_step(model, images, case.train, dtype)


def _measure(
    case: Case,
    names: Sequence[str],
    entries: Mapping[str, peers.Entry],
    device: torch.device,
    dtype: torch.dtype,
    rounds: int,
) -> Iterator[Timing]:
    images = torch.randn(case.batch, 3, *case.size, device=device)
    if any(name.endswith(COMPILED) for name in names):
        torch.compiler.reset()  # or the cases would use up the limit on recompiling
    steps = {}
    for name in names:
        print(f'preparing {name} for {case.name}', file=sys.stderr)
        steps[name] = _step(case, name, entries[name.partition('+')[0]], images, dtype)
    for name, seconds in speed.median_seconds(steps, device, rounds).items():
        model, _, way = name.partition('+')
        macs = 0 if case.kind in WHOLE_MODELS else entries[model].macs(case.size) * case.batch
        memory = speed.peak_bytes(steps[name], device) if way in ('', COMPILED) else None  # a runtime keeps its arena
        macs *= _TRAINING_COST if case.train else 1
        yield Timing(case.name, name, 1e3 * seconds, macs, memory and round(memory / 2**20))
