"""Encodings in QDQ models and in AIMET's files."""
