"""Changes to weights and ranges that lower the error."""
