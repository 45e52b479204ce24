"""Ranges, encodings and error correction."""
