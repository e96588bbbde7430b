"""Work folders that commit 4df7ad9 wrote. Never regenerate the fixture: it stands for users' files.

format_2_runs.zip holds generated data, the user's configs, and three runs that SIGTERM stopped after a validation:

- `detector`: by epochs, stopped in mid-epoch. One training image has 104 objects.
- `segmentor`: by iterations, on grey images, with gradient accumulation and a scaled learning rate.
- `distillation`: started from inherited weights.

KIND.json has the user's command and what that commit gave: the metrics and one prediction of best.pth, the learning
rates of the unbroken run, and each parameter's index in the saved optimiser state.
"""

import hashlib
import json
import zipfile
from typing import NamedTuple

import pytest
import torch
from helpers import ROOT, assert_close
from mmengine.config import Config
from mmengine.evaluator import Evaluator
from mmengine.hooks import RuntimeInfoHook
from mmengine.registry import RUNNERS
from toolbox import metrics, mmgvt, scalars, weights

from mmgvt import GVT, load_weights
from mmgvt.weights import read_checkpoint

pytestmark = pytest.mark.integration
WRITTEN_IN = '/tmp/format_2'


class Run(NamedTuple):
    last_checkpoint: str
    score_key: str


RUNS = dict(
    detector=Run('epoch_40.pth', 'coco/bbox_mAP'),
    segmentor=Run('iter_24.pth', 'mIoU'),
    distillation=Run('iter_8.pth', 'held_out/agreement'),
)


@pytest.fixture
def root(tmp_path):
    """The fixture's files, as if they had been written here: paths are replaced, and so are the files' digests."""
    with zipfile.ZipFile(ROOT / 'tests/fixtures/format_2_runs.zip') as archive:
        archive.extractall(tmp_path)
    for path in (*tmp_path.glob('*.json'), *tmp_path.glob('*/*.py'), *tmp_path.glob('*/last_checkpoint')):
        path.write_text(path.read_text().replace(WRITTEN_IN, str(tmp_path)))
        digest = path.parent / f'.mmgvt-written/{path.name}.sha256'
        if digest.exists():
            digest.write_text(f'{hashlib.sha256(path.read_bytes()).hexdigest()}\n')
    return tmp_path


def read_json(path):
    return json.loads(path.read_text())


def before_first_step(monkeypatch, action):
    """Calls `action(runner)` before the next training step, with no change to any config. Returns a list of calls."""
    calls, before_train_iter = [], RuntimeInfoHook.before_train_iter

    def watch(hook, runner, *args, **kwargs):
        if not calls:
            calls.append(action(runner))
        before_train_iter(hook, runner, *args, **kwargs)

    monkeypatch.setattr(RuntimeInfoHook, 'before_train_iter', watch)
    return calls


def assert_has_weights(model, path):
    found, saved = model.state_dict(), weights(path)
    assert list(found) == list(saved) and all(map(torch.equal, found.values(), saved.values()))


@pytest.mark.parametrize('kind', RUNS)
def test_it_scores_as_it_did(root, kind):
    assert mmgvt('test', root / kind) == 0
    found, wanted = metrics(root / kind), read_json(root / f'{kind}.json')['metrics']
    assert wanted[RUNS[kind].score_key] > 0.04
    assert {key: found[key] for key in wanted} == pytest.approx(wanted, rel=0.005, abs=0.005)


@pytest.mark.parametrize('kind', ['detector', 'segmentor'])
def test_it_predicts_as_it_did(root, kind):
    recorded = read_json(root / f'{kind}.json')
    assert mmgvt('predict', root / kind, root / recorded['image'], '--out', root / 'out', '--score-thr', 0) == 0
    found, wanted = read_json(root / 'out/validation_0001.jpg.json'), recorded['prediction']
    if kind == 'segmentor':
        assert found['pixels'] == pytest.approx(wanted['pixels'], abs=2)
        return
    for entry, wanted_entry in zip(found['objects'][:5], wanted['objects']):
        assert entry['name'] == wanted_entry['name']
        assert entry['score'] == pytest.approx(wanted_entry['score'], abs=1e-3)
        assert entry['box_xyxy'] == pytest.approx(wanted_entry['box_xyxy'], abs=0.1)
    assert len(found['objects']) >= 5


def test_a_distilled_backbone_gives_the_features_that_it_did(root):
    backbone = GVT(dict(embed_dims=6, depths=(1, 1, 1, 1), num_heads=(1, 1, 1, 1), mlp_ratio=1), groups=2).eval()
    load_weights(backbone, root / 'distillation')
    features = backbone(torch.linspace(-2, 2, 3 * 32 * 32).view(1, 3, 32, 32))[-1]
    assert_close(features.flatten(), torch.tensor(read_json(root / 'distillation.json')['prediction']), 1e-3)


@pytest.mark.parametrize('kind', RUNS)
@pytest.mark.parametrize(('way', 'improves'), [('folder', False), ('original command', True)])
def test_it_resumes_whole(root, monkeypatch, kind, way, improves):
    """Later validations score just under the best so far, or just over it, so a forgotten best score shows."""
    work, recorded, (last_checkpoint, score_key) = root / kind, read_json(root / f'{kind}.json'), RUNS[kind]
    stopped, old_best = read_checkpoint(work / 'stopped.pth'), weights(work / 'best.pth')
    old_history, step = read_json(work / 'history.json'), stopped['meta']['iter']
    score, evaluate = recorded['metrics'][score_key] * (1.1 if improves else 0.9), Evaluator.evaluate
    monkeypatch.setattr(Evaluator, 'evaluate', lambda *args, **kwargs: {**evaluate(*args, **kwargs), score_key: score})

    def check_state(runner):
        assert runner.iter == step
        assert_has_weights(runner.model, work / 'stopped.pth')
        for name, index in recorded['optimizer_state_index'].items():
            found = runner.optim_wrapper.optimizer.state[runner.model.get_parameter(name)]
            for key, wanted in stopped['optimizer']['state'][index].items():
                assert torch.equal(torch.as_tensor(found[key]), torch.as_tensor(wanted)), (name, key)

    calls = before_first_step(monkeypatch, check_state)
    assert mmgvt(*(['train', work] if way == 'folder' else recorded['command']), '--resume') == 0
    rates = {int(iteration): rate for iteration, rate in recorded['rates'].items()}
    assert calls and read_checkpoint(work / last_checkpoint)['meta']['iter'] == max(rates)
    assert scalars(work, 'lr') == pytest.approx(rates)
    assert all(map(torch.equal, weights(work / 'best.pth').values(), old_best.values())) != improves

    history = read_json(work / 'history.json')
    assert history['steps'][: len(old_history['steps'])] == old_history['steps']
    assert history['steps'][-1][0] == max(rates)
    old_scores, scores = ([(at, row[score_key]) for at, row in each['validations']] for each in (old_history, history))
    assert scores[: len(old_scores)] == old_scores and scores[-1] == (max(rates), pytest.approx(score))


@pytest.mark.parametrize('kind', ['detector', 'segmentor'])
def test_a_new_run_on_other_data_starts_from_its_best_weights(root, monkeypatch, data, kind):
    """The segmentor's other data is in colour, so --channels keeps its stem."""
    flags = '--iters', 2, '--work-dir', root / 'new', *(['--channels', 1] if kind == 'segmentor' else [])
    before = {path: path.read_bytes() for path in (root / kind).rglob('*') if path.is_file()}
    calls = before_first_step(monkeypatch, lambda runner: assert_has_weights(runner.model, root / kind / 'best.pth'))
    assert mmgvt('train', root / kind, *data[kind], *flags) == 0
    assert calls and read_checkpoint(root / 'new/iter_2.pth')['meta']['iter'] == 2
    (saved,) = (root / 'new').glob('*.py')
    assert str(data[kind][1]) in str(Config.fromfile(saved).train_dataloader.dataset)
    assert before == {path: path.read_bytes() for path in (root / kind).rglob('*') if path.is_file()}


def test_a_toolboxs_script_resumes_it_with_the_rate_that_it_had(root):
    """The segmentor accumulates gradients, and its release divided `base_batch_size` for that."""
    cfg = Config.fromfile(next(root.glob('segmentor/*.py')))
    cfg.resume = True
    RUNNERS.build(cfg).train()
    assert (root / 'segmentor' / RUNS['segmentor'].last_checkpoint).exists()


def test_its_grey_input_is_taken_back_even_after_another_run(root, data):
    assert mmgvt('train', root / 'segmentor', '--iters', 2, '--work-dir', root / 'again') == 0
    assert mmgvt('train', root / 'again', *data['segmentor'], '--iters', 2, '--work-dir', root / 'colour') == 0
    channels = [
        weights(root / name / 'iter_2.pth')['backbone.stem.conv1.weight'].shape[1] for name in ('again', 'colour')
    ]
    assert channels == [1, 3]
