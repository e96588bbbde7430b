"""benchmarks/conversion, whose runs take too long for a test."""

import sys
from importlib import import_module

import pytest
from helpers import ROOT


@pytest.fixture
def modules(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / 'benchmarks/conversion')
    yield import_module('page'), import_module('runs')
    for name in 'page', 'runs':  # their names are too common to stay imported
        del sys.modules[name]


def test_the_pages_tables_are_those_of_the_published_results(tmp_path, modules):
    page, runs = modules
    page.write(runs.PUBLISHED, tmp_path)
    assert (tmp_path / 'study.md').read_bytes() == (ROOT / 'docs/study.md').read_bytes()
    assert {run.name for run in runs.runs()} <= {path.stem for path in runs.PUBLISHED.iterdir()}


def test_each_photo_is_in_one_split_with_its_mask(tmp_path, modules):
    for folder, pattern in ('PNGImages', '{}.png'), ('PedMasks', '{}_mask.png'):
        (tmp_path / folder).mkdir()
        for index in range(170):
            (tmp_path / folder / pattern.format(index)).touch()
    modules[1].split_pedestrians(tmp_path, tmp_path / 'out')
    splits = {split: list((tmp_path / 'out' / split / 'images').iterdir()) for split in ('train', 'val', 'test')}
    assert list(map(len, splits.values())) == [105, 25, 40]
    photos = [path for paths in splits.values() for path in paths]
    assert len({path.name for path in photos}) == 170
    assert all((path.parents[1] / f'masks/{path.stem}_mask.png').exists() for path in photos)
