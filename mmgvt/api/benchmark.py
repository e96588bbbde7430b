"""The `benchmark` command, which times GVT beside the peers that are installed. For backbones it needs only torch."""

from __future__ import annotations

import json
import math
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Iterator, Mapping, NamedTuple, Sequence

import torch

from ..analysis import peers, runtimes, speed
from ..analysis.speed import Timing
from ..errors import InputError
from ..network import GVT
from ..network.frozen import freeze_networks
from ..network.probes import self_test_ahead
from ..utils.files import require_writable, write_text
from .defaults import BENCHMARK_CASES, BENCHMARK_ROUNDS, COMPILED, INTERFACES, START_UP, WHOLE_MODELS

_NOT_BY_DEFAULT = ('-gvt', 'swin-tiny', 'gvt-cpu', 'gvt-triton')  # other models, and what `auto` takes anyway
_IN_RUNTIMES = ('gvt', 'timm-swin', 'timm-convnext')  # by default
_TRAINING_COST = 3  # in forward passes
_TIMINGS = "a benchmark's timings"  # a kind of output


class Case(NamedTuple):
    """Describes what is timed, such as 'infer:8x224x224'."""

    name: str
    kind: str
    batch: int
    size: tuple[int, int]

    @property
    def train(self) -> bool:
        return self.kind.startswith('train')

    @property
    def whole_model(self) -> str | None:
        return next((name for name in WHOLE_MODELS if self.kind.endswith(name)), None)

    @property
    def is_interface(self) -> bool:
        return self.kind in (*INTERFACES, START_UP)

    @staticmethod
    def parse(text: str) -> Case:
        if text == START_UP:
            return Case(text, text, 0, (0, 0))
        kinds = 'infer', 'train', *WHOLE_MODELS, *(f'train-{name}' for name in WHOLE_MODELS), *INTERFACES
        match = re.fullmatch(rf'({"|".join(kinds)}):([1-9]\d*)x([1-9]\d*)x([1-9]\d*)', text)
        if not match:
            raise InputError(f'The case {text!r} is not like infer:8x224x224, train:2x512x512 or mask-rcnn:1x800x1344')
        return Case(text, match[1], int(match[2]), (int(match[3]), int(match[4])))


def benchmark(
    *,
    cases: Sequence[str] = tuple(BENCHMARK_CASES),
    models: Sequence[str] | None = None,
    no_compile: bool = False,
    device: str | torch.device | None = None,
    dtype: str = 'float32',
    rounds: int = BENCHMARK_ROUNDS,
    json_file: str | Path | None = None,
    plot: str | Path | None = None,
) -> list[Timing]:
    """Times GVT beside other backbones, and prints each row as it comes. `json_file` is `--json`."""
    require_writable([Path(json_file)] if json_file else [], _TIMINGS)
    require_writable([Path(plot)] if plot else [])
    parsed, precision = list(map(Case.parse, cases)), getattr(torch, dtype)
    device = torch.device(device or ('cuda' if torch.cuda.is_available() else 'cpu'))
    entries, installed = peers.available_entries(device), runtimes.installed(precision) if device.type == 'cpu' else []
    names = _model_names(models, no_compile, entries, installed)
    models_by_case = {case: _models_for(case, names) for case in parsed}
    peer = next((name for name in ('mmdet-swin', 'timm-swin') if name in names), names[0])
    if device.type == 'cuda':
        with torch.device('meta'):
            networks = torch.nn.ModuleList(entries[name.partition('+')[0]].build((224, 224)) for name in names)
        self_test_ahead(networks, device, precision, training=any(case.train for case in parsed))
    peak = speed.peak_macs_per_second(device, precision)
    title = f'{speed.hardware(device)}; torch {torch.__version__}; {dtype}; median of {rounds}'
    print(f'{title}; matrix-product peak {2 * peak / 1e9:.0f} GFLOP/s\n')
    print(f'| Case | Model | ms | Speed, {peer} = 1 | Share of peak | Peak MB |\n|---|---|--:|--:|--:|--:|')
    rows = []
    for case in parsed:
        if case.is_interface:
            found = _measure_interface(case, device, rounds)
        else:
            found = list(_measure(case, models_by_case[case], entries, device, precision, rounds))
        reference = next((row.ms for row in found if row.model == peer), math.nan)
        for row in found:
            share = f'{1e3 * row.macs / row.ms / peak:.0%}' if row.macs else ''
            ratio = '' if math.isnan(reference) else f'{reference / row.ms:.2f}'
            figures = f'{row.ms:.1f} | {ratio} | {share} | {"" if row.mb is None else row.mb}'
            print(f'| {case.name} | {row.model} | {figures} |', flush=True)
        rows += found
    if json_file:
        results = dict(setting=title, peak_macs_per_second=peak, rows=[row._asdict() for row in rows])
        write_text(Path(json_file), json.dumps(results, indent=1), _TIMINGS)
    if plot:
        speed.plot_timings(rows, title, Path(plot))
    return rows


def _model_names(
    models: Sequence[str] | None, no_compile: bool, entries: Mapping[str, peers.Entry], installed: Sequence[str]
) -> list[str]:
    if models is None:
        defaults = [name for name in entries if not name.endswith(_NOT_BY_DEFAULT)]
        variants = {name: [COMPILED] * (not no_compile) + list(installed) * (name in _IN_RUNTIMES) for name in defaults}
        return [each for name in defaults for each in (name, *(f'{name}+{runtime}' for runtime in variants[name]))]
    for name, _, runtime in (name.partition('+') for name in models):
        if name not in entries:
            raise InputError(f'{name} is not among the models here, {list(entries)}')
        if runtime and runtime not in (COMPILED, *installed):
            raise InputError(f'+{runtime} is not among the runtimes here, {[COMPILED, *installed]}')
    return list(models)


def _models_for(case: Case, names: Sequence[str]) -> list[str]:
    """Returns the models that can run this case. onnxruntime and OpenVINO cannot train."""
    if case.whole_model:
        from ..analysis.whole_models import BACKBONES

        exported = [] if case.train else [name for name, each in BACKBONES.items() if each['type'] == 'GVTBackbone']
        in_runtimes = [
            f'{name}+{runtime}' for name in exported for runtime in (runtimes.ONNXRUNTIME, runtimes.OPENVINO)
        ]
        supported = [name for name in names if name in (*BACKBONES, *in_runtimes)]
    else:
        supported = [name for name in names if not case.train or name.partition('+')[2] in ('', COMPILED)]
    if not supported:
        raise InputError(f'None of {", ".join(names)} can run the case {case.name}')
    return supported


def _step(case: Case, name: str, entry: peers.Entry, images: torch.Tensor, dtype: torch.dtype) -> speed.Step:
    backbone, _, runtime = name.partition('+')
    if case.whole_model:
        from ..analysis import whole_models

        if runtime:
            return whole_models.make_runtime_step(case.whole_model, backbone, runtime, images, dtype)
        return whole_models.make_step(case.whole_model, backbone, images, dtype, case.train)
    model = entry.build(case.size).to(images.device)
    if runtime == COMPILED:
        model.forward = torch.compile(model.forward, dynamic=False)  # type: ignore[method-assign]
    elif runtime:
        return runtimes.make_step(runtime, runtimes.graph_of(model, images), images, dtype)
    elif isinstance(model, GVT) and not case.train:
        freeze_networks(model)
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
        model, _, runtime = name.partition('+')
        macs = 0 if case.whole_model else entries[model].macs(case.size) * case.batch
        is_torch = runtime in ('', COMPILED)  # other runtimes keep their memory from step to step
        memory = speed.peak_bytes(steps[name], device) if is_torch else None
        macs *= _TRAINING_COST if case.train else 1
        yield Timing(case.name, name, 1e3 * seconds, macs, memory and round(memory / 2**20))


def _measure_interface(case: Case, device: torch.device, rounds: int) -> list[Timing]:
    """Times a command or `Predictor` with its own defaults, whatever models, device and precision were asked for."""
    from .interface_steps import STEPS_OF

    print(f'preparing {case.name}', file=sys.stderr)
    with TemporaryDirectory() as folder:
        seconds = speed.median_seconds(STEPS_OF[case.kind](Path(folder), case.batch, case.size), device, rounds)
    return [Timing(case.name, name, 1e3 * each, 0, None) for name, each in seconds.items()]
