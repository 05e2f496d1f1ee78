"""Conversion of a trained model to a TorchScript or ONNX file."""
