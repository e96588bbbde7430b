"""The bundle's command keeps going after a failure, keeps its deadline, and reports what it learned."""

import json
import os
import sys
from importlib import import_module

import pytest
from helpers import ROOT

psutil = pytest.importorskip('psutil')


@pytest.fixture
def bundle(monkeypatch):
    """Imports one of the bundle's scripts."""
    monkeypatch.syspath_prepend(ROOT / 'benchmarks/bundle')
    return import_module


def python(code):
    return [sys.executable, '-c', code]


def run_steps(bundle, folder, steps, deadline):
    bundle('steps').Report(folder / 'report.json', folder, os.environ).run_all(steps, deadline)
    return json.loads((folder / 'report.json').read_text())['steps']


def test_every_step_runs_and_is_reported_whatever_happened_before_it(bundle, tmp_path):
    Step = bundle('steps').Step
    steps = [
        Step('fails', python('print(7); raise OSError("no ptxas")'), 10, figures=lambda out: dict(seen='7' in out)),
        Step('is killed', python('import os; os.kill(os.getpid(), 9)'), 10),
        Step('is missing', ['no-such-program'], 10),
        Step('prints nonsense', python('import os; os.write(1, bytes([255]))'), 10, figures=json.loads),
        Step('reads the report', python('print(open("report.json").read())'), 10, figures=json.loads, kept_lines=2),
        Step('needs too long', python(''), 1000, is_optional=True),
    ]
    report = run_steps(bundle, tmp_path, steps, deadline=300)
    statuses = ['failed with exit status 1', 'failed with exit status -9', 'could not start', 'gave no results']
    assert [entry['status'] for entry in report.values()] == [*statuses, 'passed', 'skipped']
    assert report['fails']['figures'] == dict(seen=True) and 'OSError: no ptxas' in report['fails']['output']
    earlier = report['reads the report']['figures']['steps']
    assert [entry['status'] for entry in earlier.values()] == [*statuses, 'running', 'not started']
    assert len(report['reads the report']['output']) == 2
    assert [path.name for path in tmp_path.iterdir()] == ['report.json']


@pytest.mark.slow
def test_a_step_that_hangs_is_killed_with_its_workers_and_leaves_the_next_its_time(bundle, tmp_path):
    Step = bundle('steps').Step
    hang = 'import subprocess; worker = subprocess.Popen(["sleep", "600"], start_new_session=True); '
    hang += 'print(worker.pid, flush=True); worker.wait()'
    report = run_steps(bundle, tmp_path, [Step('hangs', python(hang), 4), Step('next', python(''), 84)], deadline=100)
    assert (report['hangs']['status'], report['hangs']['limit_seconds']) == ('timed out', 16)
    assert report['next']['status'] == 'passed'
    worker = int(report['hangs']['output'][0])
    assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == psutil.STATUS_ZOMBIE


def test_a_short_deadline_is_shared_and_a_missed_one_is_reported(bundle, tmp_path):
    steps = [bundle('steps').Step(name, python(''), seconds) for name, seconds in (('a', 100), ('b', 300))]
    assert run_steps(bundle, tmp_path, steps, deadline=80)['a']['limit_seconds'] == 20
    assert run_steps(bundle, tmp_path, steps, deadline=0)['b'] == dict(status='no time left')


def test_the_figures_of_a_run_that_was_cut_short_leave_out_its_first_steps(bundle, tmp_path):
    (log := tmp_path / 'date/vis_data/scalars.json').parent.mkdir(parents=True)
    logged = [(5, 9.0, 30000), (10, 2.0, 3000), (15, 0.1, 3100), (20, 0.2, 3050)]
    rows = [dict(step=step, time=time, data_time=0.01, memory=memory, loss=1.0) for step, time, memory in logged]
    log.write_text(''.join(f'{json.dumps(row)}\n' for row in rows) + '{"step": 25, "ti')
    figures = bundle('run').training_figures(tmp_path, '01/02 - mmengine - INFO - Backend: 1 x cuda\nIter(train)')
    wanted = dict(backend='Backend: 1 x cuda', steps=20, step_ms=150, data_ms=10, memory_mb=3100)
    assert {key: figures[key] for key in wanted} == wanted and 'scores' not in figures
