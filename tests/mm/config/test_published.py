"""A published file is a whole model, holds nothing private, and runs nothing when it is loaded."""

import ast
import functools
import inspect
import json
import re
import shutil
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT
from mmengine.registry import TRANSFORMS
from toolbox import forget_managers, metrics, mmgvt, weights

from mmgvt import Predictor, api
from mmgvt.errors import InputError
from mmgvt.mm.config import load_config, save_config, shipped_configs, untrusted
from mmgvt.mm.config.fitting import record_changes, unfit
from mmgvt.mm.config.published import config_from, stored_config
from mmgvt.mm.config_nodes import TOOLBOXES, pipeline_of
from mmgvt.weights import read_checkpoint
from mmgvt.weights.save import save_safetensors

pytestmark = pytest.mark.integration
PHOTO = np.random.default_rng(0).integers(0, 256, (70, 90, 3), np.uint8)


@pytest.fixture(scope='module')
def published(trained, tmp_path_factory):
    """A function from a kind of model to its published file."""
    folder = tmp_path_factory.mktemp('published')
    return functools.lru_cache(lambda kind: api.publish(trained(kind)[0].parent, folder / f'{kind}.safetensors'))


@pytest.fixture
def rewritten(published, tmp_path):
    """A function that writes the published detector again, with other values for some dotted keys of its config."""

    def rewrite(settings, part='fitted'):
        saved = read_checkpoint(published('detector'))
        for key, value in settings.items():
            *parents, name = [int(word) if word.isdigit() else word for word in key.split('.')]
            functools.reduce(lambda node, word: node[word], parents, saved['meta']['config'][part])[name] = value
        save_safetensors(saved['state_dict'], saved['meta'], tmp_path / 'other.safetensors', 'a test')
        return tmp_path / 'other.safetensors'

    return rewrite


@pytest.mark.parametrize('kind', ['detector', 'segmentor', 'classifier'])
def test_the_file_alone_predicts_as_its_run_does(tmp_path, monkeypatch, trained, published, kind):
    monkeypatch.chdir(tmp_path)
    shutil.copy(published(kind), 'Model.SAFETENSORS')
    forget_managers()
    alone, run = Predictor('Model.SAFETENSORS'), Predictor(trained(kind)[0].parent)
    assert (alone.classes, alone.score_thr) == (run.classes, run.score_thr)
    alone.score_thr = run.score_thr = 0
    assert all(found := alone(PHOTO).to_dict().values()) and list(found) == list(run(PHOTO).to_dict().values())
    assert str(tmp_path.parent).encode() not in published(kind).read_bytes()


def test_the_commands_take_the_file(tmp_path, monkeypatch, trained, published, data, capsys):
    monkeypatch.chdir(tmp_path)
    model, run, (_, folder) = published('classifier'), trained('classifier')[0].parent, data['classifier']
    assert mmgvt('predict', model, folder / 'val/dark') == 0 and len(list(tmp_path.glob('predictions/*.json'))) == 2
    for command in 'test', 'train':
        assert mmgvt(command, model) == 2 and 'Give a folder with --data' in capsys.readouterr().err
    assert mmgvt('test', model, '--data', folder) == 0 and mmgvt('test', run, '--work-dir', 'run') == 0
    assert metrics('work_dirs/classifier') == metrics('run')
    frozen = '--cfg-options', 'optim_wrapper.optimizer.lr=0'
    assert mmgvt('train', model, '--data', folder, '--iters', 1, '--work-dir', 'tuned', *frozen) == 0
    assert torch.equal(weights('tuned')['head.fc.weight'], weights(model)['head.fc.weight'])
    assert mmgvt('publish', model, 'again.safetensors') == 0
    assert read_checkpoint('again.safetensors')['meta'] == read_checkpoint(model)['meta']


@pytest.mark.parametrize(
    'name', ['cascade-mask-rcnn_gvt-stvit-s', 'mask-rcnn_swin-t', '_slide', 'upernet_gvt-nat-pico']
)
def test_a_shipped_config_is_stored_whole(name):
    cfg = load_config(next(path for path in shipped_configs() if name in path.name))
    found = config_from(json.loads(json.dumps(stored_config(cfg))), 'model.py')
    if 'init_cfg' in cfg.model.backbone:
        cfg.model.backbone.init_cfg = None
    for key in 'model', 'optim_wrapper', 'param_scheduler', 'train_cfg', 'tta_pipeline':
        assert found[key] == cfg[key]  # which tells a tuple from a list
    for loader in 'train_dataloader', 'test_dataloader':
        assert pipeline_of(found[loader]) == pipeline_of(cfg[loader])


def test_no_path_or_secret_is_stored_and_the_fitting_can_be_undone(tmp_path, trained):
    private = '/home/alice/SECRET'
    before = load_config(trained('detector')[0])
    before.model.backbone.init_cfg = dict(type='Inherit', donor=f'{private}.pth')
    before.model.neck.init_cfg = [dict(type='Pretrained', checkpoint='https://alice:SECRET@example.com/a.pth')]
    before.update(load_from=private, api_key='SECRET', custom_hooks=[dict(type='Upload', token='SECRET')])
    before.default_hooks.teacher = dict(type='TeacherHook', model=before.model, checkpoint=private)
    before.default_hooks.checkpoint.out_dir = before.test_evaluator.outfile_prefix = private
    before.data_reading = dict(images='alice', ignore_label='my void')
    before.visualizer.vis_backends.append(dict(type='WandbVisBackend', init_kwargs=dict(entity='alice')))
    pipeline_of(before.test_dataloader)[0]['backend_args'] = dict(backend='petrel', path_mapping={'a': private})
    before.pop('unfitted')
    cfg = load_config(before)
    cfg.train_dataloader.dataset = dict(type='RepeatDataset', times=3, dataset=cfg.train_dataloader.dataset)
    cfg.model.test_cfg.rcnn.max_per_img = 300
    record_changes(before, cfg)
    assert str(tmp_path.parent) in str(cfg.unfitted)
    text = json.dumps(stored := stored_config(cfg))
    assert not re.search(f'alice|SECRET|{re.escape(str(tmp_path.parent))}|{re.escape(str(ROOT))}', text)
    found = config_from(stored, 'model.py')
    assert (found.train_dataloader.dataset.times, found.data_reading) == (3, dict(ignore_label='my void'))
    assert unfit(found).model.test_cfg == before.model.test_cfg and 'times' not in unfit(found).train_dataloader.dataset


@pytest.mark.parametrize(
    ('key', 'value', 'reason'),
    [
        ('custom_imports', dict(imports=['planted']), 'custom_imports'),
        ('default_hooks.checkpoint.out_dir', 'elsewhere', 'default_hooks.checkpoint.out_dir'),
        ('default_scope', 'planted', "scope 'planted'"),
        ('model.neck._scope_', 'planted', "scope 'planted'"),
        ('model.neck.type', 'planted.Neck', 'would be imported'),
        ('model.neck.type', 'mmdet.utils.collect_env', 'would be imported'),
        ('model.neck.type', 'planted', 'not a registered component'),
        ('model.detector', 'planted.Detector', 'would be imported'),
        ('optim_wrapper.constructor', 'planted', 'not a registered component'),
        ('model.test_cfg.rcnn.nms.type', '__import__("planted")', 'not a registered component'),
        ('test_dataloader.dataset.pipeline.1.dtype', 'nn,__import__("planted")', 'not a plain word'),
        ('model.neck', {"a': __import__('planted'), 'b": 1}, 'not a plain word'),  # for the config that a run saves
        ('model.neck._module_', 'planted', 'not a plain word'),
        ('model.type', 'KnowledgeDistillationSingleStageDetector', 'can open files'),
        ('model.type', 'LAD', 'can open files'),
        ('model.type', 'GVTDistiller', 'can open files'),
        ('model.backbone.type', 'mmpretrain.TIMMBackbone', 'can open files'),
        ('model.neck.init_cfg', dict(type='Pretrained'), 'can open files'),
        ('model.backbone.pretrained', 'weights', 'names a file'),
        ('model.rpn_head.loss_bbox.class_weight', 'pkl', 'names a file'),
        ('test_dataloader.dataset.type', 'mmpretrain.CIFAR10', 'not a registered component'),
        ('test_dataloader.dataset.pipeline.0.backend_args', dict(backend='http'), 'where files are read from'),
        ('test_evaluator', dict(type='DumpResults'), 'not a registered component'),
    ],
)
def test_a_file_that_could_run_something_is_refused(tmp_path, monkeypatch, rewritten, key, value, reason):
    (tmp_path / 'planted.py').touch()
    monkeypatch.syspath_prepend(tmp_path)
    for part in 'fitted', 'unfitted':
        with pytest.raises(InputError, match=f'was refused.*{reason}'):
            load_config(rewritten({key: value}, part))
    assert 'planted' not in sys.modules


def test_a_plain_word_that_reaches_a_registry_is_not_imported(tmp_path, monkeypatch, rewritten):
    from mmcv.cnn import ConvModule

    (tmp_path / 'planted.py').touch()
    monkeypatch.syspath_prepend(tmp_path)
    cfg = load_config(rewritten({'model.neck.padding_mode': 'planted'}))
    with pytest.raises(KeyError, match='registry'):
        ConvModule(1, 1, 3, padding_mode=cfg.model.neck.padding_mode)
    assert 'planted' not in sys.modules


# Each of these modules was read. What it opens or evaluates comes from the data, or from a setting that is refused.
REVIEWED = re.compile(
    r'mmcv\.(cnn\.vgg|transforms\.loading)|mmengine\.model\.weight_init|mmgvt\.|'
    r'mm(det|seg)\.models\.backbones\.(swin|pvt|detectors_resnet|beit|mae|pidnet|vit)$|'
    r'mmseg\.(models\.decode_heads\.san_head|datasets\.transforms\.loading)|mmpretrain\.datasets\.transforms\.processing'
)
RISKY_CALL = re.compile(
    r'eval|exec|open|load|save|dump|import_module|fromfile|from_pretrained|_?load_checkpoint\w*|download\w*|'
    r'create_model|get_model|list_from_file|load_url|load_state_dict_from_url|imwrite|system|Popen'
)


def test_no_component_that_opens_files_has_been_overlooked():
    modules = set()
    for scope in (*TOOLBOXES, 'mmengine'):
        registries = vars(import_module(f'{scope}.registry'))
        for registry in filter(None.__ne__, map(registries.get, untrusted._REGISTRIES)):
            registry.import_from_location()
            allowed = [each for each in registry.module_dict.values() if not untrusted.is_unsafe(each)]
            modules |= {base.__module__ for each in allowed for base in getattr(each, '__mro__', [each])}
    risky = set()
    for name in (name for name in modules if name.startswith('mm')):
        source = Path(inspect.getfile(sys.modules[name])).read_text('utf-8')
        nodes = ast.walk(ast.parse(source)) if re.search(rf'\b({RISKY_CALL.pattern})\(', source) else ()
        called = [node.func for node in nodes if isinstance(node, ast.Call) and (node.args or node.keywords)]
        if any(RISKY_CALL.fullmatch(getattr(each, 'attr', getattr(each, 'id', ''))) for each in called):
            risky.add(name)
    assert 'mmdet.models.backbones.swin' in risky and not {name for name in risky if not REVIEWED.match(name)}


def test_what_cannot_be_stored_is_named_and_the_weights_still_load(tmp_path, trained, data, capsys, monkeypatch):
    config, checkpoint = trained('classifier')
    monkeypatch.setitem(TRANSFORMS.module_dict, 'MyStep', lambda **_: lambda results: results)
    cfg = load_config(config)
    pipeline_of(cfg.train_dataloader).insert(1, dict(type='MyStep', access_token='SECRET'))
    save_config(cfg, tmp_path / 'training.py')
    model = api.publish(checkpoint, tmp_path / 'predicts.safetensors', config=tmp_path / 'training.py')
    assert 'access_token could be a secret' in capsys.readouterr().err and b'SECRET' not in model.read_bytes()
    assert Predictor(model).classes == ['dark', 'light']
    assert mmgvt('train', model, *data['classifier']) == 2 and 'without its train_dataloader' in capsys.readouterr().err

    pipeline_of(cfg.test_dataloader).insert(1, dict(type='MyStep', table='/home/alice/table.npy'))
    saved = read_checkpoint(checkpoint)
    torch.save(dict(saved, meta=dict(saved['meta'], cfg=cfg.pretty_text)), tmp_path / 'mine.pth')
    model = api.publish(tmp_path / 'mine.pth')
    assert 'pipeline.1.table is not a plain word' in capsys.readouterr().err and b'alice' not in model.read_bytes()
    assert read_checkpoint(model)['meta'].keys() == {'dataset_meta'}  # as every file of an earlier release
    with pytest.raises(InputError, match=r'holds weights and no published config.*predict CONFIG mine.safetensors'):
        Predictor(model)
    assert Predictor(config, model).classes == ['dark', 'light']
    with pytest.raises(InputError, match='cannot be published with'):
        api.publish(checkpoint, tmp_path / 'never.safetensors', config=trained('segmentor')[0])
    assert not (tmp_path / 'never.safetensors').exists()
