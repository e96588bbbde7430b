"""What the tests add to a config, to watch or disturb a run."""

import os
import signal
from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, TRANSFORMS
from mmengine.structures import InstanceData


@HOOKS.register_module()
class SaveEachRank(Hook):
    def after_train(self, runner):
        torch.save(dict(state_dict=runner.model.module.state_dict()), Path(runner.work_dir, f'rank_{runner.rank}.pth'))


@HOOKS.register_module()
class KillDuringSave(Hook):
    """Dies at `step`, with half of that step's checkpoint on the disk."""

    def __init__(self, step):
        self.step = step

    def before_train_iter(self, runner, **_):
        if runner.iter + 1 == self.step:
            from mmengine.fileio import LocalBackend

            def put(backend, content, path):
                Path(path).write_bytes(content[: len(content) // 2])
                os.kill(os.getpid(), signal.SIGKILL)

            LocalBackend.put = put


@HOOKS.register_module()
class At(Hook):
    """Calls `At.action(runner)` before the iteration `step`."""

    action = None

    def __init__(self, step):
        self.step = step

    def before_train_iter(self, runner, **_):
        if runner.iter + 1 == self.step:
            At.action(runner)


@HOOKS.register_module()
class ScriptedScores(Hook):
    """Replaces the top-1 that later hooks see."""

    def __init__(self, by_iteration):
        self.by_iteration = by_iteration

    def after_val_epoch(self, runner, metrics):
        metrics['accuracy/top1'] = self.by_iteration[runner.iter]


@HOOKS.register_module()
class GuessFromTheLabels(Hook):
    """Stands in for training: the detector finds each object of a COCO file, the worse the later its class."""

    def __init__(self, path):
        from pycocotools.coco import COCO

        self.truth = COCO(path)

    def before_test(self, runner):
        classes = list(runner.test_dataloader.dataset.metainfo['classes'])

        def guess(sample):
            image = next(x for x in self.truth.imgs.values() if sample.img_path.endswith(x['file_name']))
            objects = self.truth.imgToAnns[image['id']]
            labels = torch.tensor([classes.index(self.truth.cats[x['category_id']]['name']) for x in objects])
            x, y, width, height = torch.tensor([x['bbox'] for x in objects]).float().t()
            boxes = torch.stack([x, y, x + width * (1 + 0.25 * labels), y + height], 1)
            masks = torch.stack([torch.tensor(self.truth.annToMask(x)).roll(1, 0).bool() for x in objects])
            sample.pred_instances = InstanceData(bboxes=boxes, labels=labels, scores=width / 100, masks=masks)
            return sample

        runner.model.test_step = lambda batch: list(map(guess, batch['data_samples']))


@HOOKS.register_module()
class FindTheLabels(Hook):
    """Stands in for training. After step 1 the detector finds every object, and later only one, with a lower score."""

    def before_val(self, runner):
        dataset = runner.val_dataloader.dataset
        records = {record['img_path']: record for record in map(dataset.get_data_info, range(len(dataset)))}
        count, right, wrong = (None, 0.905, 0.495) if runner.iter == 1 else (1, 0.305, 0.095)

        def guess(sample):
            objects = records[sample.img_path]['instances'][:count]
            sample.pred_instances = InstanceData(
                bboxes=torch.tensor([*(each['bbox'] for each in objects), [0, 0, 1, 1]]).float(),
                labels=torch.tensor([*(each['bbox_label'] for each in objects), 0]),
                scores=torch.tensor([right] * len(objects) + [wrong]),
                masks=torch.ones(len(objects) + 1, *sample.ori_shape, dtype=torch.bool),
            )
            return sample

        runner.model.val_step = lambda batch: list(map(guess, batch['data_samples']))


@TRANSFORMS.register_module()
class LogReads:
    def __init__(self, path):
        self.path = path

    def __call__(self, results):
        with open(self.path, 'a') as file:
            print(results['img_path'], file=file)
        return results
