"""Two ranks over gloo, through tools/dist_train.sh and dist_test.sh."""

import pytest
import torch
from helpers import SMALL, assert_close, small
from toolbox import metrics, mmgvt, small_config, tool, weights

pytestmark = [pytest.mark.integration, pytest.mark.slow]


@pytest.mark.parametrize(
    ('kind', 'backbone'),
    [
        ('cascade', dict(frozen_stages=1, with_cp=True)),
        pytest.param('segmentor', dict(block='stvit'), marks=pytest.mark.one_stack),
    ],
)
def test_ranks_end_equal_and_score_as_one_process(tmp_path, data, kind, backbone):
    settings = {f'model__backbone__{name}': value for name, value in backbone.items()}
    settings.update(custom_imports__imports=['mmgvt', 'probes'], custom_hooks=[dict(type='SaveEachRank')])
    config, work = small_config(kind, tmp_path, **settings), tmp_path / 'run'
    tool('dist_train.sh', config, 2, *data[kind], '--iters', 3, '--work-dir', work)
    first, second, saved = (weights(work / name) for name in ('rank_0.pth', 'rank_1.pth', 'iter_3.pth'))
    assert all(torch.equal(first[key], second[key]) and torch.equal(first[key], saved[key]) for key in saved)
    assert saved['backbone.stages.3.blocks.0.gate.weight'].any()
    assert saved['backbone.stages.0.blocks.0.gate.weight'].any() == ('frozen_stages' not in backbone)

    model = work / config.name, work / 'iter_3.pth'
    outs = [tmp_path / f'{count}{".pkl" if kind == "cascade" else ""}' for count in (1, 2)]
    tool('dist_test.sh', *model, 2, '--work-dir', tmp_path / 'two', '--out', outs[1])
    assert mmgvt('test', *model, '--work-dir', tmp_path / 'one', '--out', outs[0]) == 0
    assert metrics(tmp_path / 'two') == metrics(tmp_path / 'one')
    if kind == 'cascade':  # three steps leave every AP near 0, so compare the detections too
        from mmengine import load

        assert_close(*([sample['pred_instances']['scores'] for sample in load(out)] for out in outs))


def _rank(rank, store):
    torch.distributed.init_process_group('gloo', f'file://{store}', rank=rank, world_size=2)
    images = torch.randn(2, 2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    for frozen, with_cp, unused in [(frozen, cp, cp and frozen % 2 == 0) for frozen in range(-1, 4) for cp in (0, 1)]:
        networks = []
        for checkpointed in bool(with_cp), False:
            torch.manual_seed(0)
            networks.append(
                small(arch=dict(SMALL, depths=(1,) * 4), frozen_stages=frozen, with_cp=checkpointed).train()
            )
        shared = torch.nn.parallel.DistributedDataParallel(networks[0], find_unused_parameters=bool(unused))
        for _ in range(3):  # DDP finds an unused parameter only in the step after
            sum(x.sin().mean() for x in shared(images[rank])).backward()
            sum(x.sin().mean() for x in networks[1](images.flatten(0, 1))).backward()
        assert_close(*([p.grad for p in network.parameters() if p.requires_grad] for network in networks))


@pytest.mark.one_stack
def test_every_frozen_stage_and_with_cp_give_the_one_process_gradients(tmp_path):
    torch.multiprocessing.spawn(_rank, (tmp_path / 'store',), nprocs=2)
