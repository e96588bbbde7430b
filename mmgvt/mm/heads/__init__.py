"""Faster necks and heads on a CPU, by replacing the `forward` of the toolboxes' modules."""
