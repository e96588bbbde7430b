"""A training step never waits for work that could have been done earlier, or skipped."""

import multiprocessing
import shutil
from types import SimpleNamespace

import pytest
import torch
from helpers import SMALL
from mmengine.dataset import RepeatDataset
from mmengine.registry import DATASETS, init_default_scope
from PIL import Image
from toolbox import SHIPPED, forget_managers, mmgvt, small_config
from torch.utils._python_dispatch import TorchDispatchMode

from mmgvt import GVT
from mmgvt.data.io import rle
from mmgvt.errors import InputError
from mmgvt.mm.config import load_config
from mmgvt.mm.tiles.transforms import RandomTile
from mmgvt.pretrain import warm_start
from mmgvt.pretrain.crops import folder_crops
from mmgvt.pretrain.datasets import dataset_crops, without_masks
from mmgvt.pretrain.distiller import GVTDistiller
from mmgvt.pretrain.muon import Muon
from mmgvt.weights import read_checkpoint

pytestmark = pytest.mark.integration
DISTILL = 'distill_gvt-nat-t_20k_own-images'


def training_set(config, **settings):
    forget_managers()
    cfg = load_config(config)
    init_default_scope(cfg.default_scope)
    return DATASETS.build({**cfg.train_dataloader.dataset, **settings})


def coco(shapes):
    classes = dict(classes=('disc', 'box', 'triangle'))
    return training_set(SHIPPED['detector'], data_root=str(shapes[0]), metainfo=classes)


def draw(dataset, workers=0):
    return dataset_crops(SimpleNamespace(dataset=dataset, num_workers=workers), 32, reverse_channels=True)


@pytest.mark.parametrize('workers', [1, 2])
@pytest.mark.slow
def test_the_next_steps_crops_are_loaded_unasked(workers):
    loaded = multiprocessing.Semaphore(0)

    class Images:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            loaded.release()
            return dict(inputs=torch.zeros(3, 32, 32, dtype=torch.uint8))

    crops = draw(Images(), workers)
    crops(warm_start.BATCH_SIZE)
    assert all(loaded.acquire(timeout=60) for _ in range(2 * warm_start.BATCH_SIZE))


@pytest.mark.parametrize('with_data', [False, True])
def test_a_segmentors_crops_read_no_label_map(shapes, trained, tmp_path, with_data):
    root = shutil.copytree(shapes[1], tmp_path / 'ade')
    dataset = training_set(trained('segmentor')[0] if with_data else SHIPPED['segmentor'], data_root=str(root))
    shutil.rmtree(root / 'annotations')
    assert draw(dataset)(4).shape == (4, 3, 32, 32)
    with pytest.raises(OSError):  # the run's own dataset still reads them
        dataset[0]


def test_a_detectors_crops_draw_no_mask(shapes):
    dataset = coco(shapes)
    view = without_masks(RepeatDataset(dataset, 2))
    assert not any('masks' in view[index]['data_samples'].gt_instances for index in range(len(view)))
    assert 'masks' in dataset[0]['data_samples'].gt_instances


def test_a_tile_decodes_no_mask(shapes, monkeypatch):
    dataset = coco(shapes)
    dataset.pipeline.transforms.insert(0, RandomTile(64))
    record = dataset.get_data_info(0)
    record['instances'][0]['mask'] = dict(size=[record['height'], record['width']], counts='not to be decoded')
    monkeypatch.setattr(rle, 'runs_of', None)
    assert without_masks(dataset).pipeline(record)['inputs'].any()


def test_a_users_own_step_keeps_its_masks(shapes):
    dataset, seen = coco(shapes), []
    dataset.pipeline.transforms[3].transforms[0].transforms.append(lambda results: results)  # inside RandomChoice
    dataset.pipeline.transforms.insert(2, lambda results: seen.append(results['gt_masks']) or results)
    draw(dataset)(1)
    del dataset.pipeline.transforms[2]
    assert seen and without_masks(dataset) is dataset


def distil(donor, tmp_path, crops, steps):
    backbone = dict(type='GVTBackbone', arch=dict(SMALL, depths=(1, 1, 1, 1)), backend='torch')
    model = GVTDistiller(backbone, dict(weights=donor, size=32), mean=[0, 0, 0], std=[1, 1, 1])
    model.inherit = lambda crops: None
    warm_start.run_warm_start(model, crops, steps, tmp_path / 'progress.pth', lambda line: None)


def test_only_a_step_that_is_logged_reads_a_result_back(donor, tmp_path, monkeypatch):
    reads = []

    class CountReads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), named=None):
            if reads and operator is torch.ops.aten._local_scalar_dense.default:
                reads[-1] += 1
            return operator(*arguments, **(named or {}))

    monkeypatch.setattr(warm_start, '_LOG_LINES', 1)
    monkeypatch.setattr(warm_start, 'SECONDS_BETWEEN_SAVES', float('inf'))
    monkeypatch.setattr(Muon, '_adamw_step', lambda *_: None)  # it reads its counters, which no GPU holds
    with CountReads():
        distil(donor, tmp_path, lambda count: reads.append(0) or torch.randn(1, 3, 32, 32), 3)
    assert reads[1] == 0 < reads[2]


def test_a_step_that_diverged_is_named_and_never_saved(donor, tmp_path, monkeypatch):
    monkeypatch.setattr(warm_start, '_LOG_LINES', 1)
    monkeypatch.setattr(warm_start, 'SECONDS_BETWEEN_SAVES', -1)
    factors = iter([1, float('nan'), 1, 1])
    with pytest.raises(InputError, match='diverged at step 2'):
        distil(donor, tmp_path, lambda count: next(factors) * torch.randn(1, 3, 32, 32), 4)
    assert read_checkpoint(tmp_path / 'progress.pth')['step'] == 1


@pytest.mark.parametrize(('kind', 'tunes'), [('segmentor', True), ('classifier', True), ('detector', False)])
def test_cudnn_is_tuned_only_in_training_steps_of_one_size(tmp_path, data, monkeypatch, kind, tunes):
    seen, forward = {}, GVT.forward

    def noting(network, images):
        seen.setdefault((network.training, torch.backends.cudnn.benchmark), set()).add(images.shape[2:])
        return forward(network, images)

    monkeypatch.setattr(GVT, 'forward', noting)
    monkeypatch.setattr(torch.backends.cudnn, 'benchmark', False)  # mmengine's plain runner leaves it on
    assert mmgvt('train', small_config(kind, tmp_path), *data[kind], '--iters', 3, '--work-dir', tmp_path / 'run') == 0
    assert set(seen) == {(True, tunes), (False, False)} and not torch.backends.cudnn.benchmark
    assert not tunes or len(seen[True, True]) == 1


def test_the_shipped_loaders():
    detector, segmentor, classifier, distiller = map(
        load_config, (SHIPPED['detector'], SHIPPED['segmentor'], SHIPPED['classifier'], DISTILL)
    )
    assert segmentor.train_dataloader.num_workers == 4 and distiller.env_cfg.cudnn_benchmark
    assert all(cfg.val_dataloader.persistent_workers for cfg in (detector, segmentor, classifier))
    assert classifier.train_dataloader.pin_memory and distiller.train_dataloader.pin_memory


def test_a_folders_crops_take_every_file_in_turn_whatever_the_threads(tmp_path, monkeypatch):
    paths = [tmp_path / f'{level}.png' for level in range(101)]  # enough that no crop is recoloured
    for level, path in enumerate(paths):
        Image.new('L', (8, 8), level).save(path)
    orders = []
    for threads in 1, 8:
        monkeypatch.setattr(torch, 'get_num_threads', lambda threads=threads: threads)
        torch.manual_seed(0)
        crops = folder_crops(paths, 4)
        orders.append(torch.cat([crops(60), crops(142)])[:, 0, 0, 0].tolist())
    assert sorted(orders[0][:101]) == sorted(orders[0][101:]) == list(range(101)) and orders[0] == orders[1]
