"""Prints this machine's GPUs and versions as one line of JSON."""

from __future__ import annotations

import json
import os
import platform
import shutil
import subprocess
from importlib import metadata

import torch

DISTRIBUTIONS = (
    *('mmgvt', 'mmgvt-mmcv-stand-in', 'torch', 'torchvision', 'triton', 'numpy', 'timm', 'opencv-python-headless'),
    *('onedl-mmengine', 'onedl-mmcv', 'onedl-mmdetection', 'onedl-mmsegmentation'),
)
_QUERY = ['nvidia-smi', '--format=csv', '--query-gpu=name,driver_version,memory.total,compute_mode,compute_cap']


def version_of(name: str) -> str | None:
    """Returns a distribution's version, or None if it is not installed."""
    return next((found.version for found in metadata.distributions(name=name)), None)


def main() -> None:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    driver = subprocess.run(_QUERY, capture_output=True, text=True).stdout if shutil.which(_QUERY[0]) else ''
    facts = dict(
        gpus=[torch.cuda.get_device_name(index) for index in range(count)],
        nvidia_smi=driver.splitlines(),
        cuda=torch.version.cuda,
        cores=len(os.sched_getaffinity(0)),
        platform=platform.platform(),
        python=platform.python_version(),
        versions={name: version_of(name) for name in DISTRIBUTIONS},
    )
    print(json.dumps(facts))


if __name__ == '__main__':
    main()
