"""Presents a pipeline to doit, and foresees a build."""
