"""Small models from the shipped configs, and ways to run the commands on them."""

import gc
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import mmengine.device.utils
import numpy as np
from helpers import ROOT, SMALL
from mmengine.utils import ManagerMixin
from PIL import Image
from yapf.yapflib import yapf_api

from mmgvt.cli import main
from mmgvt.mm.config import load_config, save_config
from mmgvt.mm.config_nodes import dicts_in
from mmgvt.weights import read_checkpoint

# Indenting the config's text would take most of a short run. Runs in processes of their own still do it.
yapf_api.FormatCode = mmengine.config.config.FormatCode = lambda text, **_: (text, False)

# These runs stay on the CPU, where ranks need no card each and results repeat. test_gpu_rehearsal.py takes the GPU.
mmengine.device.utils.DEVICE = 'cpu'

WIDTHS = [32, 64, 128, 256]
SHIPPED = {
    'detector': 'mask-rcnn_gvt-nat-t_fpn_1x_coco',
    'cascade': 'cascade-mask-rcnn_gvt-nat-t_fpn_ms-3x_coco',
    'segmentor': 'upernet_gvt-nat-t_8xb2-160k_ade20k-512x512',
    'classifier': 'gvt-nat-t_8xb128-300e_in1k',
}


def shrink(cfg):
    """Narrow layers, few proposals and images an eighth of the size."""
    limits = dict(nms_pre=30, max_per_img=8, num=16, num_workers=0, batch_size=2, score_thr=0.0)
    for node in {id(node): node for node in dicts_in(cfg._cfg_dict)}.values():
        node.update({key: min(node[key], limit) for key, limit in limits.items() if key in node})
        node.update({key: 16 for key in ('channels', 'out_channels', 'feat_channels') if key in node})
        for key in {'scale', 'crop_size', 'size'} & set(node):
            node[key] = node[key] // 4 if isinstance(node[key], int) else tuple(side // 8 for side in node[key])
        if node.get('type') == 'RandomChoiceResize':
            node['scales'] = [(64, 96), (80, 96)]
        if str(node.get('type')).endswith(('RPNHead', 'BBoxHead', 'MaskHead')):
            node['in_channels'] = 16
        if str(node.get('type')).endswith(('BBoxHead', 'MaskHead')):
            node['conv_out_channels'] = 16
        if str(node.get('type')).endswith('BBoxHead'):
            node['fc_out_channels'] = 16
        if 'persistent_workers' in node:
            node['persistent_workers'] = False
    cfg.randomness = dict(seed=0)


def small_config(kind, folder, **settings):
    """Returns the path. Settings are as for --cfg-options, with __ for a dot."""
    cfg = load_config(SHIPPED[kind])
    cfg.model.backbone.arch = SMALL
    cfg.model.backbone.pop('init_cfg', None)
    shrink(cfg)
    if kind == 'segmentor':
        cfg.model.decode_head.in_channels, cfg.model.auxiliary_head.in_channels = WIDTHS, WIDTHS[2]
    elif kind == 'classifier':
        cfg.model.head.in_channels = WIDTHS[3]
    else:
        cfg.model.neck.in_channels = WIDTHS
    cfg.merge_from_dict({key.replace('__', '.'): value for key, value in settings.items()})
    save_config(cfg, folder / f'{kind}.py')
    return folder / f'{kind}.py'


def class_folders(root, write=lambda path, pixels: Image.fromarray(pixels).save(path.with_suffix('.png'))):
    random = np.random.default_rng(0)
    for split, count in ('train', 4), ('val', 2):
        for name, level in ('dark', 60), ('light', 190):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = random.integers(level - 50, level + 50, (40, 48, 3), np.uint8)
                write(root / split / name / str(index), pixels)
    return root


def forget_managers():
    """Clears mmengine's globals, which a new process lacks."""
    managers = ManagerMixin.__subclasses__()
    for manager in managers:
        manager._instance_dict.clear()
        managers += manager.__subclasses__()


def mmgvt(*arguments):
    """Runs a command in this process, which saves importing the toolboxes again, and returns its exit status."""
    forget_managers()
    gc.collect()
    gc.freeze()  # every dataset collects garbage, which is slow with the toolboxes' modules to walk
    return main([str(argument) for argument in arguments])


def free_port():
    with socket.socket() as free:
        free.bind(('127.0.0.1', 0))
        return str(free.getsockname()[1])


def search_path(folder):
    """A PYTHONPATH on which `folder` comes first."""
    return os.pathsep.join([str(folder), os.environ['PYTHONPATH']])


def script(*command, cwd=None, **environment):
    """Runs a command in a process of its own, and returns what it printed."""
    environment.setdefault('CUDA_VISIBLE_DEVICES', '-1')
    environment = dict(os.environ, PYTHON=sys.executable, PORT=free_port(), **environment)
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:]
    return done.stdout


def tool(name, *arguments, **options):
    return script(ROOT / 'tools' / name, *arguments, **options)


def weights(path):
    return read_checkpoint(path)['state_dict']


def scalars(work, key):
    """From step to logged value, over every run in the folder."""
    rows = [json.loads(row) for log in sorted(work.glob('*/vis_data/scalars.json')) for row in log.open()]
    return {row['step']: row[key] for row in rows if key in row}


def metrics(work):
    found = json.loads(max(Path(work).glob('*/metrics.json')).read_text())
    return {key: value for key, value in found.items() if not key.endswith('time') and value is not None}
