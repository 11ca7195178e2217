"""Run an ONNX model over a scene, window by window, without torch."""
