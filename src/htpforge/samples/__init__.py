"""Calibration and held-out data."""
