"""`mmgvt convert`, from small Swin models through the real toolboxes."""

import shutil

import pytest
from mmengine.config import Config
from toolbox import SHIPPED, mmgvt, scalars, small_config, tool, weights

from mmgvt import api
from mmgvt.errors import InputError
from mmgvt.mm.config import load_config
from mmgvt.mm.model import build_model
from mmgvt.weights.manifest import read_meta

pytestmark = pytest.mark.integration
SWIN = dict(embed_dims=32, depths=(1, 1, 1, 1), num_heads=(1, 1, 2, 2), mlp_ratio=2, stem='patch')
STUDENT = '--set', 'arch={"embed_dims": 48, "depths": (1, 1, 1, 1), "num_heads": (1, 1, 1, 1), "mlp_ratio": 2}'


@pytest.fixture(scope='module')
def teacher(tmp_path_factory, data):
    """A function from a kind of model to the work folder of a short run of it, on a small Swin."""
    runs = {}

    def teacher(kind):
        if kind not in runs:
            folder = tmp_path_factory.mktemp(f'swin_{kind}')
            backbone = dict(arch=SWIN, block='swin', groups=1, rescale=False, window_size=3)
            config = small_config(kind, folder, model__backbone=backbone)
            assert mmgvt('train', config, *data[kind], '--iters', 2, '--work-dir', folder / 'run') == 0
            runs[kind] = folder / 'run'
        return runs[kind]

    return teacher


@pytest.fixture(autouse=True)
def few_crops(monkeypatch):
    """The fit's own tests are in test_inherit.py."""
    monkeypatch.setattr('mmgvt.pretrain.inherit.fit.TOKENS_PER_STAGE', (512,) * 4)
    monkeypatch.setattr('mmgvt.pretrain.convert.fit._MAX_BATCHES', 4)


@pytest.mark.slow
@pytest.mark.one_stack
@pytest.mark.parametrize('kind', SHIPPED)
def test_a_converted_run_is_an_ordinary_one(tmp_path, teacher, data, capsys, kind):
    run = tmp_path / 'run'
    command = 'convert', teacher(kind), *STUDENT, '--data', data[kind][1], '--iters', 4, '--work-dir', run
    assert mmgvt(*command) == 0
    assert 'Teacher' in capsys.readouterr().out and 'Teacher' in (run / 'report.html').read_text()
    assert min(scalars(run, 'loss_teacher_outputs').values()) > 0
    assert list(weights(run / 'iter_4.pth')) == list(build_model(load_config(run)).state_dict())  # no extra layer
    last = weights(run / 'iter_4.pth')
    (run / 'iter_4.pth').unlink()
    assert mmgvt(*command, '--resume') == 0
    assert weights(run / 'iter_4.pth').keys() == last.keys() and 'iteration 3' in capsys.readouterr().out
    assert mmgvt('test', run) == 0


@pytest.mark.parametrize('kind', ['detector', 'segmentor'])
def test_a_toolboxs_own_swin_converts(tmp_path, data, kind):
    swin = dict(_delete_=True, type='SwinTransformer', embed_dims=32, depths=(1, 1, 1, 1), num_heads=(1, 1, 2, 2))
    config = small_config(kind, tmp_path, model__backbone=swin)
    assert mmgvt('train', config, *data[kind], '--iters', 1, '--work-dir', tmp_path / 'swin') == 0
    model = tmp_path / f'swin/{kind}.py', tmp_path / 'swin/iter_1.pth'
    assert mmgvt('convert', *model, *STUDENT, '--iters', 1, '--work-dir', tmp_path / 'run') == 0
    assert load_config(tmp_path / 'run').model.backbone.type == 'GVTBackbone'
    assert scalars(tmp_path / 'run', 'loss_teacher_features')[1] > 0


def test_no_step_gives_the_fit_which_then_needs_no_teacher(tmp_path, teacher, data):
    source = shutil.copytree(teacher('classifier'), tmp_path / 'teacher')
    assert mmgvt('convert', source, *STUDENT, '--iters', 0, '--work-dir', tmp_path / 'run') == 0
    assert read_meta(tmp_path / 'run/best.pth')['iter'] == 0
    shutil.rmtree(source)
    flags = *data['classifier'], '--iters', 2, '--work-dir', tmp_path / 'tuned'
    assert mmgvt('train', tmp_path / 'run', *flags) == 0
    assert scalars(tmp_path / 'tuned', 'loss') and not scalars(tmp_path / 'tuned', 'loss_teacher_outputs')


@pytest.mark.slow
@pytest.mark.one_stack
def test_two_ranks_convert(tmp_path, teacher, capsys):
    command = 'convert', teacher('classifier'), *STUDENT, '--iters', 2, '--print-config'
    capsys.readouterr()
    assert mmgvt(*command) == 0
    (tmp_path / 'convert.py').write_text(capsys.readouterr().out)
    assert 'Student' in tool('dist_train.sh', tmp_path / 'convert.py', 2, '--work-dir', tmp_path / 'run')


@pytest.mark.parametrize(
    ('changes', 'message'),
    [({'model.backbone.type': 'ResNet'}, 'Swin or NAT backbone'), ({'model.decode_head.type': 'PSPHead'}, 'UPerHead')],
)
def test_a_model_that_cannot_be_converted_is_refused_at_once(tmp_path, changes, message):
    cfg = Config(load_config(SHIPPED['segmentor'], changes).to_dict())
    with pytest.raises(InputError, match=message):
        api.convert(cfg, 'weights.pth', work_dir=tmp_path / 'run')
    assert not (tmp_path / 'run').exists()
