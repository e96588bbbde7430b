"""Drawings, videos and the report of a run."""
