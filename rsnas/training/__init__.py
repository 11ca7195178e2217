"""One training loop for every task, and the export to ONNX."""
