"""Tells the OpenMMLab toolboxes of the pretended GPUs."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from unittest import mock


def on_cuda() -> AbstractContextManager:
    """Sets the device that mmengine chose when it was imported. A later import finds the pretended GPUs by itself."""
    devices = sys.modules.get('mmengine.device.utils')
    return mock.patch.object(devices, 'DEVICE', 'cuda') if devices else nullcontext()
