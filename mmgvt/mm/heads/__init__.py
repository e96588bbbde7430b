"""Faster necks and heads on a CPU, by replacing methods of the toolboxes' modules."""
