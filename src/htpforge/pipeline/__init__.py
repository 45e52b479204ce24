"""From pipeline.yaml to a checked, expanded plan."""
