"""Times the study's whole models on one real image of 512 x 512 pixels, in float32."""

from __future__ import annotations

import copy
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from PIL import Image
from runs import Run, Study

from mmgvt import Predictor, api
from mmgvt.analysis.speed import Step, hardware, median_seconds
from mmgvt.mm.config import load_config
from mmgvt.mm.config.size import set_size
from mmgvt.mm.model import build_model
from mmgvt.weights.work_dir import checkpoint_for

SIZE, _ROUNDS = 512, 15
MODELS = 'teacher', 'tiny', 'nano', 'ungrouped'


def _in_toolbox(cfg: Any, checkpoint: Any, pixels: np.ndarray, own_swin: bool) -> Step:
    """Returns a step of the toolbox's plain model. With `own_swin`, the backbone is the toolbox's class too.

    That class has random weights, so its maps are dropped for the trained ones: the heads' work depends on them.
    """
    model, image = build_model(cfg, checkpoint), torch.from_numpy(pixels[..., ::-1].copy()).permute(2, 0, 1)
    if cfg.default_scope == 'mmdet':
        from mmdet.structures import DetDataSample as Sample
    else:
        from mmseg.structures import SegDataSample as Sample
    if own_swin:
        with torch.no_grad():
            maps = model.backbone(model.data_preprocessor(dict(inputs=[image]), False)['inputs'])
        stock = copy.deepcopy(cfg)
        stock.model.backbone = dict(type='SwinTransformer')
        model.backbone = build_model(stock).backbone
        model.backbone.register_forward_hook(lambda *_: maps)
    meta = dict(img_shape=(SIZE, SIZE), ori_shape=(SIZE, SIZE), scale_factor=(1, 1))
    return torch.no_grad()(lambda: model.test_step(dict(inputs=[image], data_samples=[Sample(metainfo=meta)])))


def _in_openvino(cfg: Any, checkpoint: Any, pixels: np.ndarray) -> Step:
    """Returns a step of the model's export, compiled for this one size. A segmentor's ends at its logits."""
    import openvino

    exported, core = api.export(cfg, checkpoint), openvino.Core()
    model = core.read_model(exported.path)
    if cfg.default_scope == 'mmseg':
        normalized = (pixels - exported.metadata['mean']) / exported.metadata['std']
        pixels = np.ascontiguousarray(normalized.transpose(2, 0, 1)[None], np.float32)
    model.reshape(list(pixels.shape))
    hints = dict(INFERENCE_NUM_THREADS=torch.get_num_threads(), INFERENCE_PRECISION_HINT='f32')
    request = core.compile_model(model, 'CPU', dict(hints, PERFORMANCE_HINT='LATENCY')).create_infer_request()
    return lambda: request.infer([pixels])


def measure_speed(study: Study, data: str) -> dict[str, Any]:
    """Returns each model's median milliseconds through each interface. The models take turns."""
    first = min(path for path in study.folder(data).rglob('*.*') if {'test', 'images'} <= set(path.parts[-3:-1]))
    pixels, steps = np.array(Image.open(first).convert('RGB').resize((SIZE, SIZE))), {}
    for name in MODELS:
        run = study.out / Run(data, name).name
        cfg, checkpoint = set_size(load_config(run), SIZE), checkpoint_for(run, None)
        predictor = Predictor(cfg, checkpoint, device='cpu', score_thr=0.05)
        steps[f'{name}, Predictor'] = lambda predictor=predictor: predictor(pixels)
        if name in ('teacher', 'nano'):
            steps[f'{name}, toolbox'] = _in_toolbox(cfg, checkpoint, pixels, own_swin=name == 'teacher')
            if find_spec('openvino'):
                steps[f'{name}, OpenVINO'] = _in_openvino(cfg, checkpoint, pixels)
    seconds = median_seconds(steps, torch.device('cpu'), _ROUNDS)
    return dict(ms={name: 1000 * each for name, each in seconds.items()}, processor=hardware(torch.device('cpu')))
