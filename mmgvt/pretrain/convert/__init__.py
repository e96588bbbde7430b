"""Converts a trained Swin or NAT model to the same model on a GVT. docs/convert.md has the method."""
