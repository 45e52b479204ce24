"""What `htpforge init` writes, and how it learns that from a model."""
