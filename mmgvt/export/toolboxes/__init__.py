"""Exports the whole models of mmdet, mmseg and mmpretrain."""
