"""Simulating a quantized model, and measuring its error."""
