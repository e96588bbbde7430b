"""Trains and evaluates on real images: python benchmarks/real_data.py DATA OUT [--only fit camvid full stock]

DATA holds coco/ (COCO 2017's layout), camvid/ (images/ and annotations/, void label 11) and
ade/ADEChallengeData2016. A hundred images of each are enough. Pictures and logs go to OUT.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from mmgvt.mm.config import load_config, save_config
from mmgvt.mm.config_nodes import dicts_in


def mmgvt(log: Path, *arguments: object) -> None:
    with open(log, 'a') as file:
        subprocess.run([sys.executable, '-m', 'mmgvt', *map(str, arguments)], stdout=file, stderr=file, check=True)


def train_and_test(config: Path | str, work: Path, iters: int, *flags: object, scored: str = 'val') -> None:
    start, log = time.perf_counter(), work.with_suffix('.log')
    mmgvt(log, 'train', config, '--work-dir', work, '--iters', iters, *flags)
    saved = next(work.glob('*.py'))
    index = [f'{key}.ann_file={work}/data/train.json' for key in ('test_dataloader.dataset', 'test_evaluator')]
    options = ['--cfg-options', *index] if scored == 'train' else []
    mmgvt(log, 'test', saved, work / f'iter_{iters}.pth', '--show-dir', work / 'pictures', *options)
    metrics = json.loads(max(work.glob('*/metrics.json')).read_text())
    shown = {key: value for key, value in metrics.items() if key.endswith(('mAP', 'mAP_50', 'mIoU', 'aAcc'))}
    print(f'{work.name}: {iters} iterations, {time.perf_counter() - start:.0f} s, {shown}', flush=True)


def resized(name: str, factor: float, path: Path) -> Path:
    """A demo config, for larger images."""
    cfg = load_config(name)
    for step in {id(step): step for step in dicts_in(cfg._cfg_dict)}.values():
        for key in {'scale', 'crop_size', 'size'} & set(step):
            step[key] = tuple(round(side * factor) for side in step[key])
    save_config(cfg, path)
    return path


def fit(data: Path, out: Path) -> None:
    """Scores the first eight annotated training images, after training on them. A ninth is for validation."""
    document = json.loads((data / 'coco/annotations/instances_train2017.json').read_text())
    ids = sorted({entry['image_id'] for entry in document['annotations']})
    folder = out / 'eight_images'
    (folder / 'images').mkdir(parents=True)
    for split, own in ('train', ids[:8]), ('val', ids[8:9]):
        images = [image for image in document['images'] if image['id'] in own]
        annotations = [entry for entry in document['annotations'] if entry['image_id'] in own]
        (folder / f'{split}.json').write_text(json.dumps(dict(document, images=images, annotations=annotations)))
        for image in images:
            (folder / 'images' / image['file_name']).symlink_to(data / 'coco/train2017' / image['file_name'])
    config = resized('mask-rcnn_gvt-nat-pico_shapes', 2, out / 'fit.py')
    options = '--cfg-options', 'train_dataloader.batch_size=2', 'auto_scale_lr.base_batch_size=2'
    train_and_test(config, out / 'fit', 800, '--data', folder, *options, scored='train')


def camvid(data: Path, out: Path) -> None:
    config = resized('upernet_gvt-nat-pico_shapes', 1.25, out / 'camvid.py')
    train_and_test(config, out / 'camvid', 1000, '--data', data / 'camvid', '--ignore-label', 11)


def full(data: Path, out: Path) -> None:
    """The shipped GVT-Tiny configs as they are, but for two steps of one image and two test images."""
    for name, root in (
        ('mask-rcnn_gvt-nat-t_fpn_1x_coco', data / 'coco'),
        ('cascade-mask-rcnn_gvt-nat-t_fpn_ms-3x_coco', data / 'coco'),
        ('upernet_gvt-nat-t_8xb2-160k_ade20k-512x512', data / 'ade/ADEChallengeData2016'),
    ):
        options = [f'{split}_dataloader.dataset.data_root={root}' for split in ('train', 'val', 'test')]
        options += ['val_dataloader.dataset.indices=2', 'test_dataloader.dataset.indices=2']
        if 'coco' in name:
            options += [f'{s}_evaluator.ann_file={root}/annotations/instances_val2017.json' for s in ('val', 'test')]
            options += ['model.test_cfg.rcnn.score_thr=0.0']  # or two steps would leave nothing to score
        train_and_test(name, out / name.split('_')[0], 2, '--batch-size', 1, '--cfg-options', *options)


def stock(data: Path, out: Path) -> None:
    """The toolboxes' own configs and scripts, with only the backbone changed: one step and one test image."""
    widths = [128, 256, 512, 1024]
    (out / 'data').symlink_to(data)
    for toolbox, base, changes, short, checkpoint in (
        (
            'mmdet',
            'mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py',
            f'neck=dict(in_channels={widths})',
            ['train_cfg.max_epochs=1', 'train_dataloader.dataset.indices=1', 'model.test_cfg.rcnn.score_thr=0.0'],
            'epoch_1.pth',
        ),
        (
            'mmseg',
            'upernet/upernet_r50_4xb4-80k_ade20k-512x512.py',
            f'pretrained=None, decode_head=dict(in_channels={widths}), auxiliary_head=dict(in_channels=512)',
            ['train_cfg.max_iters=1', 'train_dataloader.batch_size=2'],
            'iter_1.pth',
        ),
    ):
        theirs = Path(find_spec(toolbox).origin).parent / '.mim'
        (out / f'{toolbox}_config.py').write_text(
            f"_base_ = '{theirs / 'configs' / base}'\ncustom_imports = dict(imports=['mmgvt'])\n"
            f"model = dict(backbone=dict(_delete_=True, type='GVTBackbone'), {changes})\n"
        )
        options = ['--cfg-options', *short, 'train_cfg.val_begin=9', 'test_dataloader.dataset.indices=1']
        for script, *files in ['train.py'], ['test.py', f'stock_{toolbox}/{checkpoint}']:
            command = [sys.executable, theirs / 'tools' / script, f'{toolbox}_config.py', *files]
            command += ['--work-dir', f'stock_{toolbox}', *options]
            printed = subprocess.run(command, cwd=out, stdout=subprocess.PIPE, text=True, check=True).stdout
        print(f'stock {toolbox}: {printed.splitlines()[-1][:160]}', flush=True)


if __name__ == '__main__':
    parts = {part.__name__: part for part in (fit, camvid, full, stock)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path)
    parser.add_argument('out', type=Path)
    parser.add_argument('--only', nargs='+', choices=parts, default=list(parts))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for part in args.only:
        parts[part](args.data.absolute(), args.out.absolute())
