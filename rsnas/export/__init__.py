"""Trained nets as ONNX models, for rsnas and for other tools."""
