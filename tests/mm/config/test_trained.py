"""`mmgvt train --from`. The zoo's models are the toolboxes' own classes with random weights, served on loopback."""

import functools
import http.server
import shutil
import threading

import probes
import pytest
import torch
import yaml
from helpers import assert_close, shaken
from toolbox import mmgvt, small_config, weights

from mmgvt import api
from mmgvt.errors import InputError
from mmgvt.mm import zoo
from mmgvt.mm.config import load_config, save_config
from mmgvt.mm.config.resolve import RunRequest, resolve
from mmgvt.mm.config_nodes import dicts_in
from mmgvt.mm.model import build_model, unwrap
from mmgvt.mm.tasks import metainfo_from_config
from mmgvt.weights import read_checkpoint

pytestmark = pytest.mark.integration
SHAPE = dict(embed_dims=32, depths=(1, 1, 1, 1), num_heads=(1, 1, 2, 2), mlp_ratio=2)
OUR_SWIN = dict(arch=dict(SHAPE, stem='patch'), block='swin', groups=1, rescale=False, window_size=3)
STUDENT = dict(arch=dict(embed_dims=64, depths=(1, 1, 1, 1), num_heads=(1, 1, 1, 1), mlp_ratio=2))


@pytest.fixture
def in_zoo(tmp_path, monkeypatch):
    """A function that puts a toolbox's Swin model into a model index under the name 'swin', and returns the model."""
    (folder := tmp_path / 'zoo/configs/swin').mkdir(parents=True)
    monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'zoo/cache'))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    monkeypatch.setattr(zoo, 'index_folder', lambda _: tmp_path / 'zoo')

    def add(kind, classes):
        cfg = load_config(small_config(kind, folder))
        start = dict(type='Pretrained', checkpoint=str(tmp_path / 'gone.pth'))
        cfg.model.backbone = dict(type='SwinTransformer', window_size=3, init_cfg=start, **SHAPE)
        for node in dicts_in(cfg.model):
            node.update({'num_classes': len(classes)} if 'num_classes' in node else {})
        save_config(cfg, folder / 'swin.py')
        model = shaken(build_model(cfg))
        torch.save(dict(state_dict=model.state_dict(), meta=dict(CLASSES=classes)), folder / 'swin.pth')
        entry = dict(
            Name='swin', Config='configs/swin/swin.py', Weights=f'http://127.0.0.1:{server.server_port}/swin.pth'
        )
        (folder / 'metafile.yml').write_text(yaml.safe_dump(dict(Models=[entry])))
        return model

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=str(folder))
    with http.server.HTTPServer(('127.0.0.1', 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield add
        server.shutdown()


def classes_of(data, kind):
    return api.check(data[kind][1], ignore_label=0 if kind == 'segmentor' else None).classes


@pytest.mark.slow
@pytest.mark.parametrize('kind', ['detector', 'segmentor'])
def test_a_zoo_model_starts_a_run_that_resumes_without_it(kind, in_zoo, data, tmp_path, monkeypatch, capsys):
    first, *others = classes_of(data, kind)
    source, images, seen = in_zoo(kind, ['kite', 'oven', first.upper()]), torch.randn(1, 3, 64, 64), []

    @torch.no_grad()
    def scores(model):
        maps = model.eval().extract_feat(images)
        return model.decode_head(maps) if kind == 'segmentor' else model.roi_head.bbox_head(maps[0][..., :7, :7])[0]

    monkeypatch.setattr(probes.At, 'action', lambda runner: seen.append(scores(unwrap(runner.model))))
    config = small_config(kind, tmp_path, model__backbone=OUR_SWIN, custom_hooks=[dict(type='At', step=1)])
    command = 'train', config, *data[kind], '--from', 'swin', '--iters', 2, '--work-dir', tmp_path / 'run', '--resume'
    assert mmgvt(*command) == 0
    assert_close(seen[0][:, 0], scores(source)[:, 2])
    assert f'keep their trained rows: {first!r}. {len(others)} start fresh' in capsys.readouterr().out
    last = weights(tmp_path / 'run/iter_2.pth')
    (tmp_path / 'run/iter_2.pth').unlink()
    shutil.rmtree(tmp_path / 'zoo')
    assert mmgvt(*command) == 0 and len(seen) == 1
    assert weights(tmp_path / 'run/iter_2.pth').keys() == last.keys()


def test_a_run_its_checkpoint_and_its_published_file_are_sources(trained, tmp_path):
    config, checkpoint = trained('classifier')
    api.publish(config.parent, out=tmp_path / 'model.safetensors')
    for source in config.parent, checkpoint, tmp_path / 'model.safetensors':
        cfg = resolve(RunRequest(load_config(config), source=str(source), work_dir=tmp_path / 'new')).config
        assert cfg.from_model == dict(checkpoint=cfg.load_from, classes=['dark', 'light'])
        assert cfg.load_from.startswith(str(source))


@pytest.mark.slow
def test_a_swin_is_converted_for_a_gvt_and_the_run_resumes_without_it(in_zoo, data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr('mmgvt.pretrain.inherit.fit.TOKENS_PER_STAGE', (64, 16, 4, 1))
    monkeypatch.setattr('mmgvt.pretrain.inherit.fit._MIN_CROPS', 4)
    monkeypatch.setattr('mmgvt.pretrain.convert.fit._MAX_BATCHES', 2)
    source = in_zoo('segmentor', ['kite', 'oven', classes_of(data, 'segmentor')[0]])
    heads = dict(model__decode_head__in_channels=[64, 128, 256, 512], model__auxiliary_head__in_channels=256)
    config = small_config('segmentor', tmp_path, model__backbone=STUDENT, **heads)
    command = 'train', config, *data['segmentor'], '--from', 'swin', '--iters', 2, '--work-dir', tmp_path / 'run'
    assert mmgvt(*command, '--resume') == 0 and 'classes keep their trained rows' in capsys.readouterr().out
    row = weights(tmp_path / 'run/iter_2.pth')['decode_head.conv_seg.weight'][0].flatten()
    assert torch.cosine_similarity(row, source.decode_head.conv_seg.weight[2].flatten(), 0) > 0.9
    (tmp_path / 'run/iter_2.pth').unlink()
    shutil.rmtree(tmp_path / 'zoo')
    assert mmgvt(*command, '--resume') == 0
    request = RunRequest(load_config(tmp_path / 'run'), pretrained='none', work_dir=tmp_path / 'new')
    assert 'teacher' not in resolve(request).config.default_hooks


def test_what_does_not_fit_is_refused_by_name(trained, data, tmp_path, capsys):
    run, checkpoint = trained('classifier')[0].parent, read_checkpoint(trained('classifier')[1])
    torch.save(dict(state_dict=checkpoint['state_dict']), tmp_path / 'bare.pth')
    head = f"head=dict(type='os.mkdir', path='{tmp_path}/ran')"
    meta = dict(checkpoint['meta'], cfg=f"model = dict(type='ImageClassifier', {head})")
    torch.save(dict(state_dict=checkpoint['state_dict'], meta=meta), tmp_path / 'code.pth')
    for kind, source, settings, message in [
        ('segmentor', run, {}, 'is a model of mmpretrain'),
        ('classifier', run, dict(model__backbone=STUDENT), 'Only a model on an ungrouped Swin or NAT'),
        ('classifier', run, dict(data_preprocessor__to_rgb=False), 'takes RGB with mean'),
        ('classifier', run, dict(model__head=dict(_delete_=True, type='ClsHead')), 'Unexpected: head.fc.weight'),
        ('classifier', tmp_path / 'bare.pth', {}, 'does not name its classes'),
        ('classifier', tmp_path / 'bare.pth', dict(model__backbone=STUDENT), 'records no config'),
        ('classifier', tmp_path / 'code.pth', dict(model__backbone=STUDENT), 'nothing in it was run'),
    ]:
        flags = *data[kind], '--from', source, '--work-dir', tmp_path / 'new'
        assert mmgvt('train', small_config(kind, tmp_path, **settings), *flags) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / 'ran').exists() and not list(tmp_path.glob('new/*.pth'))
    for flags in dict(pretrained='none'), dict(cfg_options=dict(load_from='other.pth')):
        with pytest.raises(InputError, match='--from'):
            resolve(RunRequest(load_config(run), source=str(run), **flags))


def test_the_installed_indexes_have_their_swin_models():
    for toolbox, name, first_class in [
        ('mmdet', 'mask-rcnn_swin-t-p4-w7_fpn_1x_coco', 'person'),
        ('mmseg', 'swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512', 'wall'),
    ]:
        config, url = zoo.find_in_zoo(name, toolbox)
        assert (cfg := load_config(config)).model.backbone.type == 'SwinTransformer' and url.endswith('.pth')
        assert metainfo_from_config(cfg)['classes'][0] == first_class
        with pytest.raises(InputError, match=f'Did you mean {name}'):
            zoo.find_in_zoo(name[:-1], toolbox)
