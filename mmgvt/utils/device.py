"""Finds out what a machine's GPUs can do, and why torch cannot use them."""

from __future__ import annotations

import os
from pathlib import Path

import torch

DEVICE_FILES = Path('/dev')  # the driver has a file here for each GPU that this machine, or this container, was given
_NO_GPU = ('', '-1')
_OLDEST_DRIVERS = {'11': 450, '12': 525, '13': 580}  # by CUDA's major version
_FIRST_WITH_BFLOAT16 = (8, 0)  # compute capability


def has_bfloat16(device: torch.device) -> bool:
    """Returns whether `device` is a GPU with native bfloat16. torch's own test also counts emulation."""
    return device.type == 'cuda' and torch.cuda.get_device_capability(device) >= _FIRST_WITH_BFLOAT16


def unusable_gpu_reason() -> str | None:
    """Returns why torch cannot use this machine's GPUs, and what to do. Returns None if it can, or none is visible."""
    count = len(list(DEVICE_FILES.glob('nvidia[0-9]*')))
    if not count or torch.cuda.is_available() or os.environ.get('CUDA_VISIBLE_DEVICES') in _NO_GPU:
        return None
    if torch.version.cuda is None:
        cause = f'torch {torch.__version__} is a CPU build. Install a CUDA build, such as the one in requirements.txt'
    else:
        series = _OLDEST_DRIVERS.get(torch.version.cuda.partition('.')[0])
        driver = f'a driver of the {series} series or later' if series else 'a driver for that version'
        cause = (
            f'torch cannot use them. It was built for CUDA {torch.version.cuda}, which needs {driver}, and '
            'nvidia-smi shows yours. Update the driver, or install the builds of torch and torchvision that '
            "PyTorch's install page gives for an older CUDA"
        )
    return f'This machine has {count} NVIDIA GPU(s), but {cause}. To run on the CPU, set CUDA_VISIBLE_DEVICES=-1.'
