"""Undoes a setting of OpenCV's that can hang CPU training."""

import ctypes

import cv2  # noqa: F401
import torch


def disable_omp_dynamic() -> None:
    """conda's OpenCV lets OpenMP use fewer threads on a busy machine. oneDNN then waits forever for the rest."""
    set_dynamic = getattr(ctypes.CDLL(torch._C.__file__), 'omp_set_dynamic', None)
    if set_dynamic is not None:
        set_dynamic(0)
