"""Run an ONNX segmenter or classifier over imagery, without torch."""
