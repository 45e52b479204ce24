"""Paddle inference models to ONNX, without Paddle."""
