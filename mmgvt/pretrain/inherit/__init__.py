"""Fits a GVT to a donor by least squares, layer by layer. It needs only torch. docs/pretraining.md has the method."""

from .walk import Crops, crops_needed, fit_to_donor, read_outs_of

__all__ = ['Crops', 'crops_needed', 'fit_to_donor', 'read_outs_of']
