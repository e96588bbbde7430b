"""The tables and the curves of docs/study.md."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Sequence

import numpy as np
from matplotlib.figure import Figure
from plan import RATES, RIVALS, SEEDS, UNIT_GAIN, WEIGHTS, Run, Study
from scipy.stats import ttest_ind

from mmgvt.utils.files import atomic

PAGE = Path(__file__).parents[2] / 'docs' / 'study.md'
DATA = dict(cifar='CIFAR-10', camvid='CamVid')
MODELS = {
    'gvt': 'GVT',
    'nat': 'NAT',
    'swin': 'Swin',
    'gvt-unit-gain': 'GVT, unit-gain start',
    'nat-unit-gain': 'NAT, unit-gain start',
    'swin-unit-gain': 'Swin, unit-gain start',
    'attention-ungrouped': 'GVT, attention not grouped',
    'ffn-ungrouped': 'GVT, FFN not grouped',
    'no-gate': 'GVT, no gate',
    'no-global-group': 'GVT, no global group',
    'ordinary-gate': 'GVT, gate starting half shut',
}
STARTS = dict(
    small="random, `init='small'`",
    random='random',
    inherited='inherited',
    distilled='inherited and distilled',
    donor='Swin-T itself',
)


def _seeds(study: Study, *run: str) -> list[dict[str, Any]]:
    return list(filter(None, (study.result(Run(*run, seed=seed)) for seed in SEEDS)))


def _column(results: list[dict], key: str) -> np.ndarray:
    return np.array([result[key] for result in results])


def _scores(results: list[dict], baseline: list[dict]) -> list[str]:
    """The mean, each seed, and the difference from the baseline with Welch's 95% interval."""
    ours, theirs = _column(results, 'score'), _column(baseline, 'score')
    difference = '' if results == baseline or not baseline else f'{ours.mean() - theirs.mean():+.1f}'
    if difference and min(len(ours), len(theirs)) > 1:
        low, high = ttest_ind(ours, theirs, equal_var=False).confidence_interval()
        difference += f' ± {(high - low) / 2:.1f}'
    return [f'**{ours.mean():.1f}**', ', '.join(f'{score:.1f}' for score in ours), difference]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return ''.join(f'| {" | ".join(row)} |\n' for row in (header, ['---'] * len(header), *rows)) if rows else ''


def _models(study: Study, data: str, score: str, models: Sequence[str]) -> str:
    """Each against the first."""
    rows, baseline = [], _seeds(study, data, models[0])
    for model in models if baseline else ():
        if results := _seeds(study, data, model):
            cost = f'{results[0]["parameters"] / 1e6:.2f}M', f'{results[0]["macs"] / 1e6:.0f}M'
            seconds = f'{np.median(_column(results, "seconds")):.0f}'
            rows.append([MODELS[model], *cost, seconds, *_scores(results, baseline)])
    return _table(['Backbone', 'Parameters', 'MACs', 'Seconds', score, 'Seeds', 'Against GVT'], rows)


def _tuning(study: Study) -> str:
    trials = {model: [study.result(Run('tuning', model, str(rate))) for rate in RATES] for model in RIVALS}
    rows = [[MODELS[model], *(f'{r["score"]:.1f}' if r else '' for r in results)] for model, results in trials.items()]
    return _table(['Peak rate', *map(str, RATES)], rows if any(map(any, trials.values())) else [])


def _diversity(study: Study) -> str:
    rows = []
    for data, model in [(data, model) for data in ('cifar', 'camvid') for model in RIVALS]:
        if results := _seeds(study, data, model):
            row = [DATA[data], MODELS[model]]
            for values in (_column(results, key) for key in ('diversity', 'unsigned_diversity')):
                row += [', '.join(f'{x:.2f}' for x in values.mean(0)), f'{np.ptp(values, axis=0).max():.2f}']
            rows.append(row)
    return _table(['Data', 'Backbone', 'Eq. 13, by stage', 'Range', 'Ignoring sign, by stage', 'Range'], rows)


def _starts(study: Study, scores: dict[str, str]) -> str:
    rows = []
    for data, score in scores.items():
        for start, title in STARTS.items():
            if results := _seeds(study, data, 'tiny', start):
                steps, seconds = (f'{np.median(_column(results, key)):.0f}' for key in ('steps', 'seconds'))
                loss = np.mean([result['losses'][-1][1] for result in results])
                against = _scores(results, _seeds(study, data, 'tiny'))
                rows.append([score, title, steps, seconds, f'{loss:.2f}', *against])
    return _table(['Score', 'Start', 'Steps', 'Seconds', 'Last loss', 'Mean', 'Seeds', 'Against random'], rows)


def _weights(study: Study) -> str:
    rows = []
    for images, start in [(images, start) for images in WEIGHTS for start in ('inherited', 'distilled')]:
        if result := study.result(Run('weights', images, start)):
            stages = ', '.join(f'{value:.2f}' for value in result['agreement'])
            top1 = '{} (the donor: {})'.format(*result['top1']) if result['top1'] else ''
            seconds = f'{result["seconds"]:.0f}' if result['seconds'] else ''
            rows.append([images, STARTS[start], str(result['steps']), seconds, stages, top1])
    return _table(['Images', 'Weights', 'Steps', 'Seconds', 'Agreement by stage', 'Right of 250'], rows)


def _draw(axes: Any, title: str, curves: dict[str, list[dict]]) -> None:
    """Each curve is the mean of its seeds' training losses, in a band from the lowest to the highest."""
    for label, results in curves.items():
        if results:
            logged = min(len(result['losses']) for result in results)
            steps, values = np.array([result['losses'][:logged] for result in results]).transpose(2, 0, 1)
            (line,) = axes.plot(steps[0], values.mean(0), label=label.replace('`', ''))
            axes.fill_between(steps[0], values.min(0), values.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
            axes.legend(fontsize=8)
    axes.set(title=title, xlabel='step', ylabel='training loss')


def _curves(study: Study, path: Path) -> None:
    titles = dict(quick='GVT-Tiny on CamVid', timed='The same, in equal time', coco='GVT-Tiny on COCO, in equal time')
    panels = {titles[x]: {name: _seeds(study, x, 'tiny', start) for start, name in STARTS.items()} for x in titles}
    panels['Small models on CamVid'] = {MODELS[model]: _seeds(study, 'camvid', model) for model in UNIT_GAIN}
    panels = {title: curves for title, curves in panels.items() if any(curves.values())}
    figure = Figure((4.2 * max(1, len(panels)), 3.6), layout='constrained')
    for place, (title, curves) in enumerate(panels.items(), 1):
        _draw(figure.add_subplot(1, len(panels), place), title, curves)
    figure.savefig(path, dpi=90)


def write(study: Study, folder: Path) -> None:
    """The page, with the finished runs in the table that follows each of its markers. One with none stays as it is."""
    tables = dict(
        weights=_weights(study),
        quick=_starts(study, dict(quick='CamVid mIoU')),
        timed=_starts(study, dict(timed='CamVid mIoU', coco='COCO box AP')),
        rivals=_models(study, 'camvid', 'mIoU', UNIT_GAIN),
        camvid=_models(study, 'camvid', 'mIoU', RIVALS),
        tuning=_tuning(study),
        cifar=_models(study, 'cifar', 'Top-1', list(MODELS)),
        diversity=_diversity(study),
    )
    page = PAGE.read_text(encoding='utf-8')
    page = re.sub(
        r'(<!-- (\w+) -->\n\n)((?:\|.*\n)*)',
        lambda found: found[1] + (tables[found[2]] + '\n' * (not found[3]) if tables[found[2]] else found[3]),
        page,
    )
    with atomic(folder / PAGE.name) as partial:  # with --docs, this is the hand-edited page that was just read
        partial.write_text(page, encoding='utf-8')
    _curves(study, folder / 'study.png')
