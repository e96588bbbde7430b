"""The tables and the curves of docs/study.md."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Sequence

import numpy as np
from matplotlib.figure import Figure
from plan import CIFAR_MODELS, SEEDS, UNIT_GAIN, WEIGHTS, Run, Study
from scipy.stats import ttest_ind

from mmgvt.utils.files import atomic

PAGE = Path(__file__).parents[2] / 'docs' / 'study.md'
MODELS = {
    'gvt-unit-gain': 'GVT',
    'nat-unit-gain': 'NAT',
    'swin-unit-gain': 'Swin',
    'gvt': "GVT, `init='small'`",
    'nat': "NAT, `init='small'`",
    'swin': "Swin, `init='small'`",
}
STARTS = dict(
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
    """Returns the mean, each seed, and the difference from the baseline with Welch's 95% interval."""
    scores, baseline_scores = _column(results, 'score'), _column(baseline, 'score')
    difference = '' if results == baseline or not baseline else f'{scores.mean() - baseline_scores.mean():+.1f}'
    if difference and min(len(scores), len(baseline_scores)) > 1:
        low, high = ttest_ind(scores, baseline_scores, equal_var=False).confidence_interval()
        difference += f' ± {(high - low) / 2:.1f}'
    return [f'**{scores.mean():.1f}**', ', '.join(f'{score:.1f}' for score in scores), difference]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return ''.join(f'| {" | ".join(row)} |\n' for row in (header, ['---'] * len(header), *rows)) if rows else ''


def _models(study: Study, data: str, score: str, models: Sequence[str]) -> str:
    """Returns a table that compares each of the models with the first."""
    rows, baseline = [], _seeds(study, data, models[0])
    for model in models if baseline else ():
        if results := _seeds(study, data, model):
            cost = f'{results[0]["parameters"] / 1e6:.2f}M', f'{results[0]["macs"] / 1e6:.0f}M'
            seconds = f'{np.median(_column(results, "seconds")):.0f}'
            rows.append([MODELS[model], *cost, seconds, *_scores(results, baseline)])
    return _table(['Backbone', 'Parameters', 'MACs', 'Seconds', score, 'Seeds', 'Against GVT'], rows)


def _diversity(study: Study) -> str:
    rows = []
    for model in UNIT_GAIN:
        if results := _seeds(study, 'camvid', model):
            row = [MODELS[model]]
            for values in (_column(results, key) for key in ('diversity', 'unsigned_diversity')):
                row += [', '.join(f'{x:.2f}' for x in values.mean(0)), f'{np.ptp(values, axis=0).max():.2f}']
            rows.append(row)
    return _table(['Backbone', 'Eq. 13, by stage', 'Range', 'Ignoring sign, by stage', 'Range'], rows)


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
    return _table(['Images', 'Weights', 'Steps', 'Seconds', 'Agreement by stage', 'Correct of 250'], rows)


def _draw(axes: Any, title: str, curves: dict[str, list[dict]]) -> None:
    """Draws each curve as the mean of its seeds' training losses, in a band from the lowest to the highest."""
    for label, results in curves.items():
        if results:
            logged = min(len(result['losses']) for result in results)
            steps, values = np.array([result['losses'][:logged] for result in results]).transpose(2, 0, 1)
            (line,) = axes.plot(steps[0], values.mean(0), label=label)
            axes.fill_between(steps[0], values.min(0), values.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
            axes.legend(fontsize=8)
    axes.set(title=title, xlabel='step', ylabel='training loss')


def _curves(study: Study, path: Path) -> None:
    titles = dict(quick='GVT-Tiny on CamVid', timed='The same, in equal time', coco='GVT-Tiny on COCO, in equal time')
    panels = {titles[x]: {name: _seeds(study, x, 'tiny', start) for start, name in STARTS.items()} for x in titles}
    panels['Small models on CamVid'] = {MODELS[model]: _seeds(study, 'camvid', model) for model in UNIT_GAIN}
    panels = {title: curves for title, curves in panels.items() if any(curves.values())}
    figure = Figure((4.2 * max(1, len(panels)), 3.6), layout='constrained')
    for index, (title, curves) in enumerate(panels.items(), 1):
        _draw(figure.add_subplot(1, len(panels), index), title, curves)
    figure.savefig(path, dpi=90)


def write(study: Study, folder: Path) -> None:
    """Writes the page and its curves. The table after each marker shows its finished runs, or stays if it has none."""
    tables = dict(
        weights=_weights(study),
        quick=_starts(study, dict(quick='CamVid mIoU')),
        timed=_starts(study, dict(timed='CamVid mIoU', coco='COCO box AP')),
        camvid=_models(study, 'camvid', 'mIoU', UNIT_GAIN),
        cifar=_models(study, 'cifar', 'Top-1', CIFAR_MODELS),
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
