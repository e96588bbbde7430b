"""ONNX export with standard operators and dynamic sizes, verified in onnxruntime.

torch's exporter records the model. Where it would be slow or could not follow, a placeholder stands in, and ONNX nodes
that we write ourselves take its place afterwards.
"""

from .dense import DEFAULT_SIZE, Comparison, export_onnx

__all__ = ['DEFAULT_SIZE', 'Comparison', 'export_onnx']
