"""The conversion study's tables and plot in docs/study.md."""

from __future__ import annotations

import json
import re
from pathlib import Path
from statistics import mean
from typing import Any, Sequence

from matplotlib.figure import Figure
from runs import SCORES, SEEDS, Run

from mmgvt.utils.files import atomic

PAGE, PLOT = Path(__file__).parents[2] / 'docs' / 'study.md', 'conversion.png'
TITLES = dict(camvid='UperNet on CamVid', pedestrians='Mask R-CNN on Penn-Fudan')
MODELS = {  # each with the model whose time it has
    'teacher': ('the teacher, `swin-tiny`', 'teacher'),
    'teacher-longer': ('the teacher, trained on', 'teacher'),
    'tiny': ('`tiny`, with no step', 'tiny'),
    'nano': ('`nano`', 'nano'),
    'ungrouped': ('an ungrouped student', 'ungrouped'),
    'random': ('`nano` from random weights', 'nano'),
}
_INTERFACES = 'toolbox', 'OpenVINO', 'Predictor'


def _read(folder: Path, name: str) -> Any:
    path = folder / f'{name}.json'
    return json.loads(path.read_text()) if path.exists() else None


def _seeds(folder: Path, data: str, model: str) -> list[dict[str, Any]]:
    return list(filter(None, (_read(folder, Run(data, model, seed).name) for seed in SEEDS)))


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return ''.join(f'| {" | ".join(row)} |\n' for row in (header, ['---'] * len(header), *rows))


def _scores(folder: Path, data: str) -> str:
    teacher, rows = _read(folder, Run(data, 'teacher').name), []
    for model, (title, _) in MODELS.items():
        if results := _seeds(folder, data, model):
            cells = []
            for name in SCORES[data]:
                values = [result['scores'][name] for result in results]
                each = f' ({", ".join(f"{value:.1f}" for value in values)})' * (len(values) > 1)
                cells += [f'**{mean(values):.1f}**{each}', f'{100 * mean(values) / teacher["scores"][name]:.1f}%']
            seconds = [result['processor_seconds'] for result in results if result['processor_seconds']]
            rows.append([title, *cells, f'{mean(seconds) / 60:.1f}' if seconds else ''])
    return _table(['Model', *(cell for name in SCORES[data] for cell in (name, 'Kept')), 'Processor minutes'], rows)


def _classes(folder: Path) -> str:
    found = {model: results for model in ('teacher', 'tiny', 'nano') if (results := _seeds(folder, 'camvid', model))}
    names = list(found['teacher'][0]['classes']) if found else []
    rows = [
        [MODELS[model][0], *(f'{mean(result["classes"][name] for result in results):.0f}' for name in names)]
        for model, results in found.items()
    ]
    return _table(['IoU of class', *names], rows)


def _speeds(folder: Path) -> str:
    rows = []
    for data, title in TITLES.items():
        ms = (_read(folder, f'{data}_speed') or {}).get('ms', {})
        for model in dict.fromkeys(name.partition(',')[0] for name in ms):
            cells = [f'{ms[name]:.0f}' if name in ms else '' for name in (f'{model}, {x}' for x in _INTERFACES)]
            rows.append([title, model, *cells])
    return _table(['Milliseconds', 'Backbone', 'mmseg or mmdet alone', 'OpenVINO', '`Predictor`'], rows)


def _plot(folder: Path, path: Path) -> None:
    figure = Figure((10, 3.8), layout='constrained')
    for axes, (data, title) in zip(figure.subplots(1, len(TITLES)), TITLES.items()):
        ms, score = (_read(folder, f'{data}_speed') or {}).get('ms'), list(SCORES[data])[-1]
        points = [(label, model, f'{timed}, Predictor') for model, (label, timed) in MODELS.items()]
        points += [(f'the teacher in {x}', 'teacher', f'teacher, {x.split()[-1]}') for x in ('its toolbox', 'OpenVINO')]
        for (label, model, timed), marker in zip(points, 'o^sD*vxP'):
            values = [result['scores'][score] for result in _seeds(folder, data, model)]
            if values and ms and timed in ms:
                spread = [[mean(values) - min(values)], [max(values) - mean(values)]]
                axes.errorbar(ms[timed], mean(values), spread, fmt=marker, markersize=8, label=label.replace('`', ''))
        axes.set(title=title, xlabel='milliseconds for one 512 x 512 image', ylabel=f'{score}, test split')
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc='outside right center', fontsize=9)
    figure.savefig(path, dpi=90)


def write(results: Path, folder: Path) -> None:
    """Writes the page and its plot in `folder`, with the table after each marker made from the files in `results`."""
    tables = {**{data: _scores(results, data) for data in SCORES}, 'classes': _classes(results)}
    tables['speed'] = _speeds(results)
    marker = r'(<!-- conversion: (\w+) -->\n\n)(?:\|.*\n)*'
    text = re.sub(marker, lambda found: found[1] + tables[found[2]], PAGE.read_text(encoding='utf-8'))
    with atomic(folder / PAGE.name) as partial:
        partial.write_text(text, encoding='utf-8')
    _plot(results, folder / PLOT)
