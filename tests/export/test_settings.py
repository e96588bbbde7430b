"""An export computes what Predictor does, or is refused by the name of the setting."""

import json
import re

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import shaken
from mmcv.ops import batched_nms
from mmengine import ConfigDict
from toolbox import forget_managers

from mmgvt import Predictor, api
from mmgvt.data.io.model_input import ModelInput
from mmgvt.errors import InputError
from mmgvt.export.graph import Graph, Value
from mmgvt.export.toolboxes import boxes, detector
from mmgvt.export.verify import session_of
from mmgvt.mm.config import load_config
from mmgvt.mm.config_nodes import pipeline_of
from mmgvt.mm.datasets import LoadNormalizedImage
from mmgvt.mm.model import build_model

pytestmark = pytest.mark.integration
RESIZE = 'test_dataloader.dataset.pipeline.1'


def run_nodes(graph, output, **inputs):
    """Returns what onnxruntime computes for one of a graph's values."""
    kinds = {name: onnx.helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in inputs.items()}
    given = [onnx.helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()]
    written = onnx.helper.make_graph(graph.nodes, 'nodes', given, [onnx.ValueInfoProto(name=output)], graph.constants)
    model = onnx.helper.make_model(written, opset_imports=[onnx.helper.make_opsetid('', 17)], ir_version=8)
    return session_of(model).run(None, inputs)[0]


@pytest.mark.parametrize(
    ('kind', 'key', 'value', 'name'),
    [
        ('detector', 'model.test_cfg.rcnn.nms.type', 'soft_nms', None),
        ('detector', 'model.test_cfg.rcnn.nms.max_num', 3, None),
        ('detector', 'model.test_cfg.rpn.nms.offset', 1, None),
        ('detector', 'model.test_cfg.rcnn.max_per_img', -1, None),
        ('detector', 'model.test_cfg.rcnn.mask_thr_binary', -1, None),
        ('detector', 'model.rpn_head.bbox_coder', dict(type='DeltaXYWHBBoxCoder', clip_border=False), 'clip_border'),
        ('detector', f'{RESIZE}.interpolation', 'bicubic', 'Resize.interpolation'),
        ('detector', f'{RESIZE}.backend', 'pillow', 'Resize.backend'),
        ('segmentor', 'model.data_preprocessor.test_cfg', dict(size_divisor=32), 'data_preprocessor.test_cfg'),
        ('segmentor', f'{RESIZE}', dict(type='CLAHE'), 'CLAHE'),
        ('classifier', 'data_preprocessor.pad_size_divisor', 64, None),
    ],
)
def test_a_setting_that_is_not_computed_is_refused_by_name(tmp_path, trained, kind, key, value, name):
    cfg = load_config(trained(kind)[0], {} if key == RESIZE else {key: value})
    pipeline_of(cfg.test_dataloader)[1:1] = [value] if key == RESIZE else []
    with pytest.raises(InputError, match=f'would not compute.*{re.escape(name or key)}'):
        api.export(cfg, trained(kind)[1], out=tmp_path / 'm.onnx')
    assert not list(tmp_path.iterdir())


def test_tiles_are_refused_unless_one_tile_is_asked_for(tmp_path, trained):
    config, checkpoint = trained('detector')
    tiles = {'model.type': 'TiledDetector', 'model.detector': 'MaskRCNN', 'model.tiles': dict(window=64, overlap=16)}
    with pytest.raises(InputError, match=r'model\.tiles.*--one-tile'):
        api.export(config, checkpoint, out=tmp_path / 'm.onnx', cfg_options={**tiles, 'model.tiles.size': 64})
    with pytest.raises(InputError, match='--one-tile is for'):
        api.export(config, checkpoint, out=tmp_path / 'm.onnx', one_tile=True)


@pytest.mark.parametrize('options', [{}, dict(class_agnostic=True), dict(class_agnostic=True, split_thr=20)], ids=str)
def test_nms_equals_mmcvs(options):
    corners, scores, classes = 30 * torch.rand(60, 2), torch.rand(60), torch.randint(3, (60,))
    found, nms = torch.cat([corners, corners + 20], 1), dict(type='nms', iou_threshold=0.4, **options)
    for threshold in 0.1, 0.8:  # which leave more boxes than `split_thr`, and fewer
        graph, over = Graph(), (scores > threshold).nonzero()[:, 0]
        inputs = *(Value(graph, name) for name in ('boxes', 'scores', 'classes')), graph.value([50.0] * 4)
        kept = boxes._batched_nms(graph, *inputs, ConfigDict(nms=nms, max_per_img=60), [threshold])
        kept = run_nodes(graph, kept.name, boxes=found.numpy(), scores=scores.numpy(), classes=classes.numpy())
        assert kept.tolist() == over[batched_nms(found[over], scores[over], classes[over], nms)[1]].tolist()


@pytest.mark.parametrize(
    ('dtype', 'nodata', 'hole'),
    [('uint8', None, 0), ('uint16', 0, 0), ('float32', None, np.nan), ('float32', None, -9999), ('float32', 7, -3e38)],
)
def test_a_grey_detectors_graph_prepares_pixels_as_predictor_does(trained, dtype, nodata, hole):
    cfg, recorded = load_config(trained('detector')[0]), ModelInput(1, dtype, (0, 255), nodata)
    load = dict(mean=[100.0], std=[50.0], model_input=recorded.to_dict())
    pipeline_of(cfg.test_dataloader)[:2] = [dict(load, type='LoadNormalizedImage'), dict(type='Resize', scale=(14, 10))]
    image = np.random.default_rng(0).integers(10, 256, (7, 9, 1)).astype(dtype)
    image[2:4, 3] = hole
    graph, normalized = Graph(), torch.from_numpy(LoadNormalizedImage(**load).read(image)).permute(2, 0, 1)[None]
    detector._write_preprocessing(graph, cfg, recorded, 1)
    found = run_nodes(graph, 'images', image=image.astype(detector.input_dtype(recorded)))
    np.testing.assert_allclose(found, torch.nn.functional.interpolate(normalized, (10, 14), mode='bilinear'), atol=1e-4)
    assert detector.input_dtype(recorded) == ('uint8' if dtype == 'uint8' else 'float32')


@pytest.mark.slow
def test_a_published_binary_segmentor_with_windows_is_exported_as_it_predicts(tmp_path, trained):
    forget_managers()
    cfg = load_config(trained('segmentor')[0], {'model.backbone.out_indices': (0,), 'model.auxiliary_head': None})
    cfg.model.decode_head = dict(type='FCNHead', in_channels=32, channels=8, num_convs=1, num_classes=2, out_channels=1)
    cfg.model.decode_head.update(threshold=0.4, in_index=0)
    cfg.model.test_cfg = dict(mode='slide', crop_size=(48, 40), stride=(30, 25))
    cfg.model.data_preprocessor.update(bgr_to_rgb=False, rgb_to_bgr=True)  # which reverses the channels just the same
    model, image = shaken(build_model(cfg)), np.random.default_rng(0).integers(0, 256, (64, 100, 3), np.uint8)
    model.backbone.donor = '/home/alice/swin.pth (swin with weights 0123abcd)'
    with torch.no_grad():  # so that both classes occur
        logits = model(torch.randn(4, 3, 48, 40), mode='tensor')
        model.decode_head.conv_seg.bias -= logits.median() - torch.tensor(0.4).logit()
    torch.save(
        dict(state_dict=model.state_dict(), meta=dict(dataset_meta=dict(classes=['a', 'b']))), tmp_path / 'm.pth'
    )
    published = api.publish(tmp_path / 'm.pth', config=cfg)
    session = onnxruntime.InferenceSession(api.export(published, size=(48, 40)).path)
    meta = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    assert meta['donor'] == 'swin.pth (swin with weights 0123abcd)' and meta['input']['dtype'] == 'uint8'
    pixels = ((image if meta['channel_order'] == 'RGB' else image[..., ::-1]) - np.array(meta['mean'])) / meta['std']
    found = session.run(None, dict(images=pixels.astype(np.float32).transpose(2, 0, 1)[None]))[0][0].argmax(0)
    assert 0.02 < found.mean() < 0.98 and (found != Predictor(published)(image).class_ids).mean() < 2e-3
