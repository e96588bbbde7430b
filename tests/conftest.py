import os

os.environ.setdefault('TRITON_INTERPRET', '1')  # before Triton is imported
os.environ['CUDA_VISIBLE_DEVICES'] = ''  # benchmarks/gpu_check.py is the test for GPUs

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    'quick', max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile('quick')


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope='session')
def shapes(tmp_path_factory):
    """A COCO-style and an ADE20K-style folder, each with 8 training and 3 validation pictures."""
    from mmgvt.mm.shapes import generate

    return generate(tmp_path_factory.mktemp('shapes'), train=8, val=3, side=64)
