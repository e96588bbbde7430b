"""GVTRunner keeps the contracts of mmengine's Runner."""

import inspect

import pytest
import torch
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from toolbox import forget_managers, scalars, weights

from mmgvt import api
from mmgvt.errors import CheckpointError, InputError
from mmgvt.mm.config import load_config
from mmgvt.mm.engine.runner import GVTRunner
from mmgvt.weights import read_checkpoint

pytestmark = pytest.mark.integration


@pytest.fixture(scope='module')
def halfway(trained, tmp_path_factory):
    """A config of four steps, and its checkpoint after two."""
    cfg = load_config(trained('segmentor')[0], {'default_hooks.checkpoint.interval': 2, 'train_cfg.val_interval': 4})
    forget_managers()
    run = api.train(cfg, work_dir=tmp_path_factory.mktemp('whole'))
    assert run.checkpoint == run.work_dir / 'iter_4.pth'
    return cfg, run.work_dir / 'iter_2.pth'


@pytest.fixture
def runner(halfway, tmp_path):
    forget_managers()
    return GVTRunner.from_cfg(load_config(halfway[0], {'work_dir': str(tmp_path / 'run')}))


@pytest.mark.parametrize('method', ['resume', 'load_checkpoint', 'build_dataloader'])
def test_the_signatures_are_mmengines(method):
    ours, theirs = (inspect.signature(getattr(kind, method)).parameters for kind in (GVTRunner, Runner))
    assert list(ours) == list(theirs)


def test_build_dataloader_needs_no_runner(halfway):
    init_default_scope('mmseg')
    loader = GVTRunner.build_dataloader({**halfway[0].val_dataloader, 'persistent_workers': True})
    assert len(list(loader)) == 3


@pytest.mark.parametrize('loop_is_built', [False, True])
def test_resume_takes_effect_at_once_and_train_goes_on_from_there(runner, halfway, tmp_path, loop_is_built):
    cfg, checkpoint = halfway
    assert not loop_is_built or runner.train_loop.iter == 0
    runner.resume(str(checkpoint))
    assert runner.iter == 2
    assert all(map(torch.equal, runner.model.state_dict().values(), weights(checkpoint).values()))
    assert {int(state['step']) for state in runner.optim_wrapper.optimizer.state.values()} == {2}

    seen = []
    runner.model.register_forward_pre_hook(lambda model, _: seen.append(model.decode_head.conv_seg.weight.clone()))
    runner.train()
    assert torch.equal(seen[0], weights(checkpoint)['decode_head.conv_seg.weight'])
    whole = scalars(checkpoint.parent, 'lr')
    assert scalars(tmp_path / 'run', 'lr') == {3: whole[3], 4: whole[4]}
    assert runner.train_dataloader.batch_sampler.start == 2


def test_resuming_a_built_loop_gives_the_saved_runs_batches(halfway, tmp_path):
    """Its worker has begun to read by then, in the order of another seed."""
    options = {'work_dir': str(tmp_path), 'train_dataloader.num_workers': 1, 'randomness.seed': 5}
    runner = GVTRunner.from_cfg(load_config(halfway[0], options))
    assert runner.train_loop.iter == 0
    runner.resume(str(halfway[1]))
    runner.train()
    assert runner.iter == 4 and runner.train_dataloader.batch_sampler.sampler.seed == 0


def test_resume_without_the_optimiser_and_the_schedule(runner, halfway, tmp_path):
    checkpoint = read_checkpoint(halfway[1])
    del checkpoint['optimizer'], checkpoint['param_schedulers']
    torch.save(checkpoint, tmp_path / 'light.pth')
    with pytest.raises(CheckpointError, match='no training state'):
        runner.resume(str(tmp_path / 'light.pth'))
    runner.resume(str(tmp_path / 'light.pth'), resume_optimizer=False, resume_param_scheduler=False)
    assert runner.iter == 2 and not runner.optim_wrapper.optimizer.state


def test_load_checkpoint_obeys_strict_and_revise_keys(runner, halfway, tmp_path):
    state = {f'student.{key}': tensor for key, tensor in weights(halfway[1]).items() if 'auxiliary' not in key}
    torch.save(dict(state_dict=state, mine=7), tmp_path / 'part.pth')
    path, revise = str(tmp_path / 'part.pth'), [(r'^student\.', '')]
    with pytest.raises(InputError, match='no checkpoint to evaluate'):
        runner.test()
    with pytest.raises(CheckpointError, match='Missing: auxiliary_head'):
        runner.load_checkpoint(path, strict=True, revise_keys=revise)
    assert runner.load_checkpoint(path, revise_keys=revise)['mine'] == 7
    with pytest.raises(CheckpointError, match='Missing: auxiliary_head'):
        runner.test()  # part of a model is never scored

    seen = []
    runner.model.register_forward_pre_hook(lambda model, _: seen.append(model.decode_head.conv_seg.weight.clone()))
    runner.train()
    assert torch.equal(seen[0], state['student.decode_head.conv_seg.weight'])
    assert 'mIoU' in runner.test()


def test_the_functions_give_what_the_commands_print(halfway, shapes, tmp_path):
    cfg, checkpoint = halfway
    forget_managers()
    metrics = api.test(cfg, checkpoint.with_name('iter_4.pth'), work_dir=tmp_path)
    assert metrics['aAcc'] == scalars(checkpoint.parent, 'aAcc')[4]
    written, failed = api.predict(cfg, checkpoint, shapes[1] / 'images/validation', out=tmp_path / 'out')
    assert (sorted(written), failed) == (sorted(tmp_path.glob('out/[!.]*')), {}) and len(written) == 9
    assert api.check(shapes[1], ignore_label=0).classes == ['background', 'disc', 'box', 'triangle']
    assert all(callable(getattr(api, name)) for name in api.__all__)
