"""What a machine's cards can do. Those that torch cannot use would make a run quietly take the CPU."""

from __future__ import annotations

import os
from pathlib import Path

import torch

CARDS = Path('/dev')  # the driver has a file here for each card that this machine, or this container, was given
_NO_CARD = ('', '-1')
_FIRST_WITH_BFLOAT16 = (8, 0)  # compute capability


def has_bfloat16(device: torch.device) -> bool:
    """Whether it is a GPU that computes in bfloat16. torch's own test also counts the cards that emulate it."""
    return device.type == 'cuda' and torch.cuda.get_device_capability(device) >= _FIRST_WITH_BFLOAT16


def unusable_cards() -> str | None:
    """What is wrong, with its remedy. None if there are no cards, if torch can use them, or if the user hid them."""
    count = len(list(CARDS.glob('nvidia[0-9]*')))
    if not count or torch.cuda.is_available() or os.environ.get('CUDA_VISIBLE_DEVICES') in _NO_CARD:
        return None
    if torch.version.cuda is None:
        cause = f'torch {torch.__version__} is a CPU build. Install a CUDA one, as `make env STACK=cuda` does'
    else:
        cause = f'torch, built for CUDA {torch.version.cuda}, cannot use them. Check the driver with nvidia-smi'
    return f'This machine has {count} NVIDIA card(s), but {cause}. To run on the CPU, set CUDA_VISIBLE_DEVICES=-1.'
