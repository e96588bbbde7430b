"""Exports models as ONNX with standard operators and dynamic sizes, and verifies them in onnxruntime.

torch's exporter records the model. Where it would be slow or could not follow, it records a placeholder, which is then
replaced with ONNX nodes that mmgvt writes. Its modules need onnx and onnxruntime.
"""
