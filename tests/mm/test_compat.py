"""The private names of other packages that we rely on are used in one file, and still mean what we assume."""

import ast
import subprocess
import sys

import pytest
import torch
from helpers import ROOT
from mmengine.logging import MessageHub
from mmengine.optim import OptimWrapper
from mmengine.registry import RUNNERS

from mmgvt.mm import compat
from mmgvt.mm.config import load_config

pytestmark = pytest.mark.integration


def test_no_other_file_of_the_openmmlab_layer_reads_a_private_attribute_that_it_does_not_define():
    found = []
    for path in (path for part in ('mm', 'api', 'pretrain') for path in (ROOT / 'mmgvt' / part).rglob('*.py')):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        defined = {getattr(node, 'name', None) or getattr(node, 'id', None) for node in nodes}
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        defined |= {x.attr for x in attributes if isinstance(x.ctx, ast.Store) and getattr(x.value, 'id', '') == 'self'}
        used = {node.attr for node in attributes if node.attr.startswith('_') and not node.attr.startswith('__')}
        public = {'_asdict', '_replace', '_fields', '_metadata', '_exit'}  # of named tuples, state dicts and os
        used = {
            name for name in used if not name.startswith(('_foreach_', '_is_mkldnn', '_forward_', '_register_'))
        }  # torch's
        found += [(path.name, name) for name in used - defined - public if path.name != 'compat.py']
    assert found == []


def test_the_runners_private_state(trained, tmp_path):
    cfg = load_config(trained('classifier')[0], {'work_dir': str(tmp_path), 'train_cfg.dynamic_intervals': [(3, 2)]})
    runner = RUNNERS.build(cfg)
    assert compat.start_of(runner) == (False, None) and compat.train_batch_size(runner) == 2
    compat.reseed(runner, 7)
    assert runner.seed == 7 == runner.train_dataloader.batch_sampler.sampler.seed
    compat.set_progress(runner.train_loop, 1, 3)
    assert (runner.epoch, runner.iter, compat.current_val_interval(runner.train_loop)) == (1, 3, 2)
    runner.message_hub.update_info('mine', 1, resumed=False)
    compat.restore_runtime_info(runner, dict(mine=2))
    assert runner.message_hub.get_info('mine') == 2
    compat.forget_instances(runner.owns_name)
    assert not MessageHub.check_instance_created(runner.experiment_name)


def test_accumulation():
    assert compat.accumulated_iterations(OptimWrapper(torch.optim.SGD([torch.ones(1)], 1), 3)) == 3


@pytest.mark.slow
def test_importing_mmgvt_patches_only_the_lookup_of_base_configs():
    code = """
import logging, os, sys, warnings, mmengine.runner, timm, torch
from mmengine.config import Config

def snapshot():
    classes = [Config, mmengine.runner.Runner, mmengine.registry.Registry, torch.nn.Module]
    settings = dict(os.environ), torch.get_num_threads(), sys.stdout, logging.root.handlers[:]
    return {**{name: value for kind in classes for name, value in vars(kind).items()}, 'settings': settings}

before = snapshot()
import mmgvt
print([name for name, value in snapshot().items() if value != before.get(name)])
"""
    printed = subprocess.run([sys.executable, '-c', code], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines()[-1] == "['_get_cfg_path']"
