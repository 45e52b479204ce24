"""On the PYTHONPATH of observed tasks."""
