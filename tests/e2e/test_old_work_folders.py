"""Work folders that earlier releases wrote. Never regenerate the fixture: it stands for users' files.

format_1_runs.zip holds generated data, and a segmentor and a detector that version 0.2.0 stopped half way. KIND.json
has what that version gave: the checkpoint's metrics, one prediction, and the learning rates of the unbroken run.
"""

import json
import zipfile

import probes
import pytest
import torch
from helpers import ROOT, assert_close
from toolbox import metrics, mmgvt, scalars

from mmgvt.weights import read_checkpoint
from mmgvt.weights.manifest import read_meta

pytestmark = pytest.mark.integration
WRITTEN_IN = '/tmp/format_1'
RUNS = [('segmentor', 'iter_20.pth', 'iter_40.pth'), ('detector', 'epoch_1.pth', 'epoch_2.pth')]


@pytest.fixture
def root(tmp_path):
    with zipfile.ZipFile(ROOT / 'tests/fixtures/format_1_runs.zip') as archive:
        archive.extractall(tmp_path)
    for config in tmp_path.glob('*/*.py'):
        config.write_text(config.read_text().replace(WRITTEN_IN, str(tmp_path)))
    return tmp_path


@pytest.mark.parametrize(('kind', 'saved', 'last'), RUNS)
def test_it_scores_and_predicts_as_it_did(root, kind, saved, last):
    model, wanted = (root / kind / f'{kind}.py', root / kind / saved), json.loads((root / f'{kind}.json').read_text())
    assert mmgvt('test', *model) == 0
    scores = metrics(root / kind)
    scores.update(
        {key.replace('_segm_precision', '_precision'): value for key, value in scores.items() if '_segm_' in key}
    )
    assert {key: scores[key] for key in wanted['metrics']} == pytest.approx(wanted['metrics'], abs=0.02)
    assert mmgvt('predict', *model, root / 'coco/val2017', '--out', root / 'out', '--score-thr', 0) == 0
    found, wanted = json.loads((root / 'out/validation_0001.jpg.json').read_text()), wanted['prediction']
    if kind == 'segmentor':
        assert found['pixels'] == pytest.approx(wanted['pixels'], abs=2)
    else:
        rows = ([[*entry['box_xyxy'], 100 * entry['score']] for entry in own['objects']] for own in (found, wanted))
        assert_close(*map(torch.tensor, rows), 1e-3)


@pytest.mark.parametrize(('kind', 'saved', 'last'), RUNS)
def test_it_resumes_whole(root, monkeypatch, kind, saved, last):
    work, before = root / kind, read_checkpoint(root / kind / saved)
    config, step, checked = work / f'{kind}.py', before['meta']['iter'], []
    assert read_meta(work / saved)['iter'] == step

    def compare(runner):
        assert all(map(torch.equal, runner.model.state_dict().values(), before['state_dict'].values()))
        names = [name for name, _ in runner.model.named_parameters()]
        assert names == [name for name in before['state_dict'] if name in names]  # the order of the saved state
        for place, parameter in enumerate(runner.model.parameters()):
            found, wanted = runner.optim_wrapper.optimizer.state[parameter], before['optimizer']['state'][place]
            assert all(torch.equal(found[key], wanted[key]) for key in ('step', 'exp_avg', 'exp_avg_sq'))
        checked.append(kind)

    monkeypatch.setattr(probes.At, 'action', compare)
    config.write_text(f'{config.read_text()}\ncustom_hooks = [dict(type="At", step={step + 1})]\n')
    text = config.read_text()
    assert mmgvt('train', config, '--resume') == 0
    assert checked and (work / last).exists() and config.read_text() == text
    rates = json.loads((root / f'{kind}.json').read_text())['rates']
    assert scalars(work, 'lr') == pytest.approx({int(at): rate for at, rate in rates.items() if int(at) > step})


def test_its_index_is_not_read_as_data(root):
    (root / 'detector').rename(root / 'coco/run')
    assert mmgvt('check', root / 'coco') == 0


def test_with_data_it_keeps_the_split_that_it_had(root, monkeypatch):
    (root / 'coco/annotations/instances_val2017.json').unlink()  # so that reading the folder again would hold out
    work, seen = root / 'detector', []
    monkeypatch.setattr(probes.At, 'action', lambda runner: seen.append(runner.val_dataloader.dataset.ann_file))
    step = read_checkpoint(work / 'epoch_1.pth')['meta']['iter'] + 1
    hook = f'custom_hooks=[dict(type="At",step={step})]'
    (work / 'detector.py').write_text(f'{(work / "detector.py").read_text()}\n{hook}\n')
    assert mmgvt('train', work / 'detector.py', '--data', root / 'coco', '--resume') == 0
    assert seen == [str(work / 'data/val.json')] and len(list(work.glob('data/*.json'))) == 2
