"""Measures a network: its cost, the diversity of its features, and its speed. It needs only torch."""
