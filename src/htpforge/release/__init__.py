"""The manifest, the bundle and the report."""
