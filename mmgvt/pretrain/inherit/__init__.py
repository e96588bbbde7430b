"""Fits a GVT to a donor by least squares, layer by layer. It needs only torch. docs/pretraining.md has the method."""

from .fit import crops_needed, fit_readouts, fit_to_donor

__all__ = ['crops_needed', 'fit_to_donor', 'fit_readouts']
