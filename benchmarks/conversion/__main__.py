"""Measures `mmgvt convert` for docs/study.md: python benchmarks/conversion DATA OUT

DATA holds camvid/ (images/ and annotations/, each with train/, val/ and test/; void label 11) and PennFudanPed/
(PNGImages/ and PedMasks/). Stop it at any time: the same command keeps the finished runs and resumes the others.
Run nothing else meanwhile, since the runs are timed. The OpenVINO rows need `pip install openvino`.
"""

from __future__ import annotations

import argparse
import json
import shutil
from fnmatch import fnmatch
from pathlib import Path

import page
from runs import PUBLISHED, SCORES, Study, runs, split_pedestrians
from speed import measure_speed

from mmgvt.utils.files import write_text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path)
    parser.add_argument('out', type=Path)
    parser.add_argument('--only', nargs='+', default=['*'], help="runs by name, such as 'camvid_*' or '*_speed'")
    parser.add_argument('--docs', action='store_true', help='publish the results, and rewrite the tables in docs/')
    args = parser.parse_args()
    study = Study(args.data.absolute(), args.out.absolute())

    def is_due(name: str) -> bool:
        return any(fnmatch(name, pattern) for pattern in args.only) and not study.result(name)

    if not study.folder('pedestrians').exists():
        split_pedestrians(study.data / 'PennFudanPed', study.folder('pedestrians'))
    for run in runs():
        if is_due(run.name):
            study.measure(run)
            print(run.name, study.result(run.name)['scores'], flush=True)
    for data in SCORES:
        if is_due(f'{data}_speed'):
            write_text(study.out / f'{data}_speed.json', json.dumps(measure_speed(study, data)))
    if args.docs:
        PUBLISHED.mkdir(exist_ok=True)
        for path in study.out.glob('*.json'):
            shutil.copy(path, PUBLISHED)
    page.write(*((PUBLISHED, page.PAGE.parent) if args.docs else (study.out, study.out)))


if __name__ == '__main__':
    main()
